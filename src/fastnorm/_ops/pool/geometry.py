"""Checking the options of pooling against a shape, and the windows that follow."""

import math
from typing import Any, NamedTuple

from fastnorm._ops.pool.windows import MOST_TAPS, Axis
from fastnorm._plan.arguments import flat, integers
from fastnorm._plan.operand import Shape
from fastnorm._plan.plan import planned
from fastnorm._plan.size import choose, flag, smaller

_BEYOND_ANY_AXIS = 1 << 60


class Options(NamedTuple):
    size: Any
    stride: Any
    padding: Any
    ceil_mode: bool
    count_include_pad: bool

    @classmethod
    def of(cls, size: Any, stride: Any, padding: Any, ceil_mode: Any, count_include_pad: Any = False) -> "Options":
        size = integers("size", size)
        stride = size if stride is None else integers("stride", stride)
        return cls(size, stride, integers("padding", padding), bool(ceil_mode), bool(count_include_pad))


def _for_each_axis(name: str, value: Any, rank: int, least: int) -> Shape:
    numbers = (value,) * rank if type(value) is int else flat(name, value)
    if len(numbers) != rank or min(numbers) < least:
        raise ValueError(f"{name} is {value}, expected an int of at least {least}, or one for each of {rank} axes")
    return numbers


def _axis(length: int, taps: int, stride: int, padding: int, options: Options) -> Axis:
    hop = min(stride, _BEYOND_ANY_AXIS)
    windows = (length + 2 * padding - taps + (hop - 1) * options.ceil_mode) // hop + 1
    if options.ceil_mode:  # no window starts beyond the input
        windows -= flag((windows - 1) * hop >= length + padding)
    return Axis(length, windows, taps, choose(windows > 1, hop, 1), padding, padding * options.count_include_pad)


def geometry(name: str, shape: Shape, options: Options) -> tuple[list[Axis], Shape]:
    """The windows along each spatial axis of an input of this shape, and the result's shape."""
    rank = len(shape) - 2
    if not 1 <= rank <= 3 or smaller(*shape[2:]) < 1:
        raise ValueError(f"{name} {shape}, expected (N, C) and 1 to 3 further axes that are not empty")
    sizes, strides = _for_each_axis("size", options.size, rank, 1), _for_each_axis("stride", options.stride, rank, 1)
    paddings = _for_each_axis("padding", options.padding, rank, 0)
    if math.prod(sizes) > MOST_TAPS:
        raise ValueError(f"size is {options.size}, expected a window of at most {MOST_TAPS} elements")
    if any(2 * padding > size for padding, size in zip(paddings, sizes, strict=True)):
        raise ValueError(f"padding is {options.padding}, expected at most half of size {options.size}")
    axes = [_axis(*numbers, options) for numbers in zip(shape[2:], sizes, strides, paddings, strict=True)]
    if smaller(*(axis.windows for axis in axes)) < 1:
        raise ValueError(f"size is {options.size}, expected a window that fits in {shape[2:]} with padding {paddings}")
    return axes, (*shape[:2], *(planned(axis.windows) for axis in axes))
