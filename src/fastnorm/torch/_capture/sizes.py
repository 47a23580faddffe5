"""The sizes that a model's Python sees while it is recorded. Each look at one's value becomes a guard."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from fastnorm._graph.sizes import quotient, settled
from fastnorm._plan.size import Size


def shown(size: Any) -> Any:
    size = settled(size)
    return Int(size) if isinstance(size, Size) else size


def symbolic(number: Any) -> Any:
    return number.size if type(number) is Int else number


def _arithmetic(function: Callable[[Any, Any], Any], exact: Callable[[Any, Any], Any] | None = None) -> tuple[Any, Any]:
    """The method and its reflection. With anything but an integer, the size's value is fixed."""

    def compute(a: Any, b: Any) -> Any:
        if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
            return NotImplemented
        if exact and all(type(each) in (Int, int, bool) for each in (a, b)):
            return shown(exact(symbolic(a), symbolic(b)))
        return function(*(int(each) if type(each) is Int else each for each in (a, b)))

    return compute, lambda self, other: compute(other, self)


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def compare(self: Any, other: Any) -> Any:
        if type(other) in (Int, int, bool):
            return bool(function(0, 0) if self.size is symbolic(other) else function(self.size, symbolic(other)))
        return function(int(self), other) if isinstance(other, float) else NotImplemented

    return compare


def _floor_divide(a: Any, b: Any) -> Any:
    return quotient([a], [b]) if b > 0 else a // b


class Int(torch.SymInt):
    """PyTorch's functions take it for a `SymInt`, and `isinstance` for an `int` too."""

    def __init__(self, size: Size) -> None:
        self.size = size

    __class__: Any = int
    __add__, __radd__ = _arithmetic(operator.add, operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub, operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _arithmetic(operator.mod, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __neg__(self) -> Any:
        return shown(-self.size)

    def __abs__(self) -> Any:
        return shown(abs(self.size))

    def __pos__(self) -> Any:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __sym_max__(self, other: Any) -> Any:
        return max(self, other)

    def __sym_min__(self, other: Any) -> Any:
        return min(self, other)

    def __bool__(self) -> bool:
        return bool(self.size)

    def __index__(self) -> int:
        return operator.index(self.size)

    __int__ = __hash__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    __sym_float__ = __float__

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)
