"""Checking a convolution's options against its arrays, and the shape that follows."""

import math
from typing import Any, NamedTuple

from fastnorm._ops.conv.taps_plan import Window
from fastnorm._plan.arguments import flat, integer, integers
from fastnorm._plan.operand import Operand, Shape
from fastnorm._plan.size import larger, smaller

MOST_TAPS = 1 << 24  # a call keeps a few words for each


class Options(NamedTuple):
    rank: int
    transposed: bool
    stride: Any
    padding: Any
    output_padding: Any
    dilation: Any
    groups: int
    order: str
    method: str

    @classmethod
    def of(cls, rank: int, transposed: bool, *given: Any) -> "Options":
        stride, padding, output_padding, dilation, groups, order, method = given
        return cls(
            rank,
            transposed,
            integers("stride", stride),
            padding if isinstance(padding, str) else integers("padding", padding),
            integers("output_padding", output_padding),
            integers("dilation", dilation),
            integer("groups", groups),
            order,
            method,
        )

    @property
    def may_transform(self) -> bool:
        if self.method not in ("auto", "direct"):
            raise ValueError(f"method is {self.method!r}, expected 'auto' or 'direct'")
        return self.method == "auto"

    def for_each_axis(self, name: str, least: int) -> Shape:
        value = getattr(self, name)
        numbers = (value,) * self.rank if type(value) is int else flat(name, value)
        if len(numbers) != self.rank or min(numbers) < least:
            raise ValueError(f"{name} is {value}, expected an int or {self.rank} of them, each at least {least}")
        return numbers


def _same_padding(size: int, stride: int, reach: int, transposed: bool) -> Shape:
    """An odd element goes last. A transposed convolution whose kernel is under its stride is lengthened there."""
    total = reach + 1 - stride if transposed else larger(0, reach - (size - 1) % stride)
    before = larger(0, total // 2)
    return before, total - before


def _padding(options: Options, sizes: Shape, strides: Shape, reaches: Shape) -> list[Shape]:
    """Before and after, for each axis."""
    padding = options.padding
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"padding is {padding!r}, expected numbers, 'same' or 'valid'")
        if padding == "same" and any(options.for_each_axis("output_padding", 0)):
            raise ValueError(f"output_padding is {options.output_padding}, expected 0 with padding 'same'")
        axes = zip(sizes, strides, reaches, strict=True)
        return [_same_padding(*axis, options.transposed) if padding == "same" else (0, 0) for axis in axes]
    items = (padding,) * options.rank if type(padding) is int or padding is None else padding
    pairs = [(item, item) if type(item) is int else flat("padding", item) for item in items]
    if len(pairs) != options.rank or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ValueError(f"padding is {padding}, expected an int, or {options.rank} ints or pairs, none negative")
    return pairs


def _out_channels(x: Operand, weight: Operand, options: Options) -> int:
    channels, groups = x.shape[-1 - options.rank], options.groups
    if groups < 1 or weight.shape[0] % groups or channels % groups:
        raise ValueError(
            f"groups is {groups}, expected a divisor of x's {channels} channels "
            f"and of weight's first axis, {weight.shape[0]}"
        )
    if channels != (weight.shape[0] if options.transposed else weight.shape[1] * groups):
        expected = f"({channels}, C_out / groups, ...)" if options.transposed else f"(C_out, {channels // groups}, ...)"
        raise ValueError(
            f"weight has shape {weight.shape}, expected {expected} for x of shape {x.shape} and groups={groups}"
        )
    return weight.shape[1] * groups if options.transposed else weight.shape[0]


def geometry(x: Operand, weight: Operand, options: Options) -> tuple[list[Window], Shape]:
    """The window of each of three axes, of which the first may be dummies, and the result's shape."""
    rank = options.rank
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank:]:
        axes = ("L", "H, W", "D, H, W")[rank - 1]
        raise ValueError(f"x has shape {x.shape}, expected (N, C, {axes}) or (C, {axes}), with no empty axis after C")
    if weight.ndim != rank + 2 or 0 in weight.shape[2:]:
        raise ValueError(f"weight has shape {weight.shape}, expected {rank + 2} axes and a kernel that is not empty")
    if math.prod(weight.shape[2:]) > MOST_TAPS:
        raise ValueError(f"weight has a kernel of {weight.shape[2:]}, expected at most {MOST_TAPS} taps")
    strides, dilations = options.for_each_axis("stride", 1), options.for_each_axis("dilation", 1)
    extras = options.for_each_axis("output_padding", 0)
    if any(extra >= max(limits) for extra, *limits in zip(extras, strides, dilations, strict=True)):
        raise ValueError(f"output_padding is {extras}, expected less than stride {strides} or dilation {dilations}")
    reaches = tuple((size - 1) * dilation for size, dilation in zip(weight.shape[2:], dilations, strict=True))
    pads, channels = _padding(options, x.shape[-rank:], strides, reaches), _out_channels(x, weight, options)
    sizes = tuple(
        (size - 1) * stride + reach + extra + 1 - sum(pad)
        if options.transposed
        else (size + sum(pad) - reach - 1) // stride + 1
        for size, stride, reach, extra, pad in zip(x.shape[-rank:], strides, reaches, extras, pads, strict=True)
    )
    if smaller(*sizes) < 1:
        raise ValueError(
            f"the output would have size {sizes}, expected at least 1 on each axis: x has size {x.shape[-rank:]} and "
            f"weight a kernel of {weight.shape[2:]}, with padding {options.padding}, "
            f"stride {strides} and dilation {dilations}"
        )
    windows = list(map(Window, weight.shape[2:], strides, dilations, (before for before, _ in pads)))
    return [Window(1, 1, 1, 0)] * (3 - rank) + windows, (*x.shape[: -1 - rank], channels, *sizes)
