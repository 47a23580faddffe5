"""Convolutions, pooling and interpolation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fastnorm._graph import composites, layers, moves
from fastnorm._graph.ir import FLOAT32, FLOAT64, Node, require
from fastnorm.torch._capture.operators.call import Call, Table, listed


def _each(sizes: Any, rank: int) -> list[Any]:
    given = listed([sizes])
    return given * rank if len(given) == 1 else given


def _batched(rank: int, function: Any) -> Callable[..., Node]:
    def translate(at: Call, x: Node, *args: Any, **kwargs: Any) -> Node:
        y = function(moves.with_rank(x, rank + 2), *args, **kwargs)
        return y if x.ndim == rank + 2 else moves.squeeze(y, [0])

    return translate


def _conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    rank = x.ndim - 2
    if padding == "same":
        totals = [step * (taps - 1) for step, taps in zip(_each(dilation, rank), weight.shape[2:], strict=True)]
        margins = [(total // 2, total - total // 2) for total in totals]
    else:
        margins = [(each, each) for each in _each(0 if padding == "valid" else padding, rank)]
    return layers.conv(x, weight, bias, _each(stride, rank), margins, _each(dilation, rank), int(groups))


def _conv_transpose(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Node:
    strides, margins, extra, dilations = (
        _each(each, x.ndim - 2) for each in (stride, padding, output_padding, dilation)
    )
    return layers.conv(x, weight, bias, strides, [(each, each) for each in margins], dilations, int(groups), extra)


def _pool(x: Node, average: bool, size: Any, stride: Any, padding: Any, *options: bool) -> Node:
    sizes, strides, margins = (_each(each, x.ndim - 2) for each in (size, stride or size, padding))
    return layers.pool(x, average, sizes, strides, margins, *options)


def _max_pool(
    x: Node, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Node:
    require(max(listed([dilation])) == 1, "it has a dilation")
    return _pool(x, False, kernel_size, stride, padding, ceil_mode)


def _avg_pool(
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Node:
    require(divisor_override is None, "it has a divisor of its own")
    return _pool(x, True, kernel_size, stride, padding, ceil_mode, count_include_pad)


def _adaptive_avg_pool(x: Node, output_size: Any) -> Node:
    counts = _each(output_size, x.ndim - 2)
    if all(count == 1 for count in counts):
        return layers.reduce(x, "mean", range(2, x.ndim))
    for axis, count in enumerate(counts, 2):
        size = x.shape[axis]
        if size % count == 0:
            x = layers.reduce(
                moves.view_as(x, moves.with_size(x.shape, axis, count, size // count)), "mean", [axis + 1], False
            )
        else:
            bins = [
                moves.cut(x, axis, at * size // count, ((at + 1) * size + count - 1) // count) for at in range(count)
            ]
            x = moves.concat([layers.reduce(each, "mean", [axis]) for each in bins], axis)
    return x


def _upsample(taps: Any) -> Callable[..., Node]:
    """The arguments are the sizes, then whether the corners align unless it is nearest, and then the scales."""

    def translate(at: Call, x: Node, sizes: Sequence[int] | None, *rest: Any) -> Node:
        aligned, scales = taps and rest[0], rest[-1]
        dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
        for axis in reversed(range(2, x.ndim)):
            size, scale = x.shape[axis], scales and scales[axis - 2]
            count = (
                listed([sizes])[axis - 2]
                if sizes
                else size * int(scale)
                if scale == int(scale)
                else math.floor(int(size) * scale)
            )
            if count == size:
                continue
            old, new, steps = (
                at.graph.scalar(size, dtype),
                at.graph.scalar(count, dtype),
                moves.iota(at.graph, count).cast(dtype),
            )
            ratio = 1 / scale if scale and (taps or count != 2 * size) else old / new
            if not taps:
                x = composites.nearest(x, axis, (steps * ratio).apply("floor"))
            else:
                places = steps * ((old - 1) / (new - 1).apply("max", 1)) if aligned else (steps + 0.5) * ratio - 0.5
                x = composites.interpolate(x, axis, places, taps)
        return x

    return translate


OPERATORS: Table = {
    **{
        name.format(rank): _batched(rank, function)
        for rank in (1, 2, 3)
        for name, function in {
            "conv{}d": _conv,
            "conv_transpose{}d": _conv_transpose,
            "max_pool{}d": _max_pool,
            "avg_pool{}d": _avg_pool,
            "adaptive_avg_pool{}d": _adaptive_avg_pool,
        }.items()
    },
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _upsample(None),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _upsample(composites.linear_taps),
    "upsample_bicubic2d": _upsample(composites.cubic_taps),
}
