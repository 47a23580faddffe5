"""Checking a convolution's options against its arrays, and the shape that follows."""

import math
from typing import Any, NamedTuple

from fastnorm._ops.conv.slab_plan import Window
from fastnorm._plan.arguments import flat, integer, integers
from fastnorm._plan.operand import Operand, Shape
from fastnorm._plan.size import smaller

MOST_TAPS = 1 << 24  # a call keeps a few words for each


class Options(NamedTuple):
    transposed: bool
    stride: Any
    padding: Any
    output_padding: Any
    dilation: Any
    groups: int

    @classmethod
    def of(
        cls, transposed: bool, stride: Any, padding: Any, output_padding: Any, dilation: Any, groups: Any
    ) -> "Options":
        return cls(
            transposed,
            integers("stride", stride),
            padding if isinstance(padding, str) else integers("padding", padding),
            integers("output_padding", output_padding),
            integers("dilation", dilation),
            integer("groups", groups),
        )


def _three(name: str, value: Any, least: int) -> Shape:
    numbers = (value,) * 3 if type(value) is int else flat(name, value)
    if len(numbers) != 3 or min(numbers) < least:
        raise ValueError(f"{name} is {value}, expected an int or three ints of at least {least}")
    return numbers


def _padding(options: Options, reaches: Shape, strides: Shape) -> list[Shape]:
    """Before and after, for each axis."""
    padding = options.padding
    if isinstance(padding, str):
        if options.transposed or padding not in ("same", "valid"):
            raise ValueError(
                f"padding is {padding!r}, expected numbers" + ", 'same' or 'valid'" * (not options.transposed)
            )
        if padding == "same" and strides != (1, 1, 1):
            raise ValueError(f"padding is 'same' with stride {strides}, expected stride 1")
        return [(reach // 2, reach - reach // 2) if padding == "same" else (0, 0) for reach in reaches]
    items = (padding,) * 3 if type(padding) is int or padding is None else padding
    pairs = [(item, item) if type(item) is int else flat("padding", item) for item in items]
    if len(pairs) != 3 or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ValueError(f"padding is {padding}, expected an int, three ints or three pairs, none negative")
    return pairs


def _out_channels(x: Operand, weight: Operand, options: Options) -> int:
    channels, groups = x.shape[-4], options.groups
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
    """The window of each axis, and the result's shape."""
    if x.ndim not in (4, 5) or 0 in x.shape[-3:]:
        raise ValueError(
            f"x has shape {x.shape}, expected (N, C, D, H, W) or (C, D, H, W), with a volume that is not empty"
        )
    if weight.ndim != 5 or 0 in weight.shape[2:]:
        raise ValueError(f"weight has shape {weight.shape}, expected 5 axes and a kernel that is not empty")
    if math.prod(weight.shape[2:]) > MOST_TAPS:
        raise ValueError(f"weight has a kernel of {weight.shape[2:]}, expected at most {MOST_TAPS} taps")
    strides, dilations = _three("stride", options.stride, 1), _three("dilation", options.dilation, 1)
    extras = _three("output_padding", options.output_padding, 0)
    if any(extra >= max(limits) for extra, *limits in zip(extras, strides, dilations, strict=True)):
        raise ValueError(f"output_padding is {extras}, expected less than stride {strides} or dilation {dilations}")
    reaches = tuple((size - 1) * dilation for size, dilation in zip(weight.shape[2:], dilations, strict=True))
    pads, channels = _padding(options, reaches, strides), _out_channels(x, weight, options)
    sizes = tuple(
        (size - 1) * stride + reach + extra + 1 - sum(pad)
        if options.transposed
        else (size + sum(pad) - reach - 1) // stride + 1
        for size, stride, reach, extra, pad in zip(x.shape[-3:], strides, reaches, extras, pads, strict=True)
    )
    if smaller(*sizes) < 1:
        raise ValueError(
            f"the output would have size {sizes}, expected at least 1 on each axis: x has size {x.shape[-3:]} and "
            f"weight a kernel of {weight.shape[2:]}, with padding {options.padding}, "
            f"stride {strides} and dilation {dilations}"
        )
    windows = list(map(Window, weight.shape[2:], strides, dilations, (before for before, _ in pads)))
    return windows, (*x.shape[:-4], channels, *sizes)
