"""Convolutions and pooling."""

import functools
import math
from collections.abc import Callable
from typing import Any

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import Node, require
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


def _adaptive_pool(how: str, x: Node, output_size: Any) -> Node:
    counts = _each(output_size, x.ndim - 2)
    require(all(size > 0 for size in (*counts, *x.shape[2:])), "it has no elements")
    if all(count == 1 for count in counts):
        return layers.reduce(x, how, range(2, x.ndim))
    for axis, count in enumerate(counts, 2):
        size = x.shape[axis]
        if size % count == 0:
            bins = moves.view_as(x, moves.with_size(x.shape, axis, count, size // count))
            x = layers.reduce(bins, how, [axis + 1], keepdims=False)
        else:
            bounds = [(at * size // count, ((at + 1) * size + count - 1) // count) for at in range(count)]
            x = moves.concat([layers.reduce(moves.cut(x, axis, *each), how, [axis]) for each in bounds], axis)
    return x


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    """PyTorch's function returns the indices too, which a layer drops as a rule."""
    values = _batched(rank, functools.partial(_adaptive_pool, "max"))
    return lambda *args: (values(*args), None)


def _columns(x: Node, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Node:
    x = moves.pad(x, [(0, 0), (0, 0), *((each, each) for each in _each(padding, 2))])
    for axis, taps, gap, step in zip(
        (3, 2), *(_each(each, 2)[::-1] for each in (kernel_size, dilation, stride)), strict=True
    ):
        count = (x.shape[axis] - gap * (taps - 1) - 1) // step + 1
        require(count > 0, "its window is too large")
        x = moves.take(x, moves.unsqueeze(moves.iota(x.graph, taps), 1) * gap + moves.iota(x.graph, count) * step, axis)
    x = moves.move_axis(x, 4, 3)
    return moves.view_as(x, (x.shape[0], math.prod(x.shape[1:4]), math.prod(x.shape[4:])))


OPERATORS: Table = {
    **{
        name.format(rank): _batched(rank, function)
        for rank in (1, 2, 3)
        for name, function in {
            "conv{}d": _conv,
            "conv_transpose{}d": _conv_transpose,
            "max_pool{}d": _max_pool,
            "avg_pool{}d": _avg_pool,
            "adaptive_avg_pool{}d": functools.partial(_adaptive_pool, "mean"),
        }.items()
    },
    **{f"adaptive_max_pool{rank}d": _adaptive_max_pool(rank) for rank in (1, 2, 3)},
    "im2col": _batched(2, _columns),
}
