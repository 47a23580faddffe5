"""Shapes whose sizes are ints or `Size` objects. Comparing two different objects adds a guard."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from fastnorm._plan.operand import Shape
from fastnorm._plan.size import Size


def is_static(*sizes: Any) -> bool:
    return not any(isinstance(size, Size) for size in sizes)


def is_one(size: Any) -> bool:
    """For every call, and so without a guard."""
    return type(size) is int and size == 1


def settled(size: Any) -> int:
    """An int, if a guard has fixed the value."""
    if isinstance(size, Size):
        return size.value if size.is_known else size  # type: ignore[return-value]
    return int(size)


def key_of(thing: Any) -> Any:
    """Hashable, and equal for the same sizes, without a guard."""
    if type(thing) is tuple:
        return tuple([each if type(each) is int else key_of(each) for each in thing])
    if isinstance(thing, Size):
        return thing.value if thing.is_known else (Size, thing.register)
    return thing


def _joint(a: int, b: int) -> int | None:
    if a is b or is_one(b):
        return a
    if is_one(a):
        return b
    if a == b:
        return b if type(b) is int else a
    return b if a == 1 else a if b == 1 else None


def broadcast(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        spare = len(result) - len(shape)
        sizes = list(map(_joint, (1,) * -spare + result, (1,) * spare + shape))
        if any(size is None for size in sizes):
            raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result = tuple(sizes)  # type: ignore[arg-type]
    return result


def _factors(sizes: Iterable[Any]) -> tuple[int, list[Any]]:
    """Their product as an int, and the sizes that multiply it."""
    factors: list[Any] = [
        each for size in sizes for each in (size.trace.factors(size) if isinstance(size, Size) else [size])
    ]
    return math.prod(each for each in factors if is_static(each)), [each for each in factors if not is_static(each)]


def is_same(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two products are equal for every call, and so without a guard."""
    (a, own), (b, others) = _factors(first), _factors(second)
    return a == b and sorted(map(id, own)) == sorted(map(id, others))


def quotient(dividend: Sequence[int], divisor: Sequence[int]) -> int:
    """Of two products. Shared factors cancel, so that a head's width stays an int whatever the batch."""
    (above, kept), (below, others) = _factors(dividend), _factors(divisor)
    rest = []
    for factor in others:
        if (place := next((at for at, each in enumerate(kept) if each is factor), None)) is None:
            rest.append(factor)
        else:
            del kept[place]
    shared = math.gcd(above, below) or 1
    top, bottom = math.prod(kept, start=above // shared), math.prod(rest, start=below // shared)
    return top if is_one(bottom) else top // bottom


def normal_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {ndim} axes")
    return int(axis) % ndim


def normal_axes(axes: Iterable[int], ndim: int) -> Shape:
    found = tuple(sorted(normal_axis(axis, ndim) for axis in axes))
    if len(set(found)) < len(found):
        raise ValueError(f"the axes {found} repeat one")
    return found


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
