"""Convolutions and pooling."""

import math
from collections.abc import Sequence

from fastnorm._graph import composites, layers, moves
from fastnorm._graph.ir import FLOAT32, Node, require
from fastnorm.onnx._operators.axes import Axis, auto_padded, padded_to, spatial_axes
from fastnorm.onnx._operators.site import Site, Table


def _axes(at: Site, x: Node, weight: Node) -> list[Axis]:
    if x.ndim < 3 or weight.ndim != x.ndim:
        raise ValueError(f"X has shape {x.shape} and W {weight.shape}, expected as many axes in each, and at least 3")
    return spatial_axes(x.shape[2:], weight.shape[2:], at.step.attributes)


def conv(at: Site, x: Node, weight: Node, bias: Node | None = None) -> Node:
    _, _, stride, dilation, padding, _ = zip(
        *(auto_padded(axis, at["auto_pad"]) for axis in _axes(at, x, weight)), strict=True
    )
    return layers.conv(x, weight, bias, stride, padding, dilation, at["group"])


def _conv_transpose(at: Site, x: Node, weight: Node, bias: Node | None = None) -> Node:
    axes, auto_pad, sizes = _axes(at, x, weight), at["auto_pad"], at.get("output_shape")
    if sizes and len(sizes) not in (len(axes), x.ndim):  # some exporters include the batch and the channels
        raise ValueError(f"output_shape is {sizes}, expected {len(axes)} integers")
    if sizes or auto_pad.startswith("SAME"):
        sizes = sizes[-len(axes) :] if sizes else [axis.size * axis.stride for axis in axes]
        axes = [padded_to(axis, size, auto_pad) for axis, size in zip(axes, sizes, strict=True)]
    _, _, stride, dilation, given, extra = zip(*axes, strict=True)
    padding = [(max(before, 0), max(after, 0)) for before, after in given]
    unreached = [(max(-before, 0), max(-after, 0)) for before, after in given]  # by any tap: these hold the bias alone
    y = _transposed(x, weight, stride, padding, dilation, at["group"], extra)
    return composites.affine(moves.pad(y, [(0, 0), (0, 0), *unreached]), None, bias and moves.along(bias, 1, y.ndim))


def _transposed(
    x: Node,
    weight: Node,
    stride: Sequence[int],
    padding: Sequence[Sequence[int]],
    dilation: Sequence[int],
    groups: int,
    extra: Sequence[int],
) -> Node:
    """Beyond the kernels' three axes, it is a sum over the first axis's taps: ONNX's own code mixes up groups."""
    if x.ndim <= 5:
        return layers.conv(x, weight, None, stride, padding, dilation, groups, extra)
    (batch, _, size, *_), taps, terms = x.shape, weight.shape[2], []
    slices = moves.reshape(moves.move_axis(x, 2, 1), (batch * size, x.shape[1], *x.shape[3:]))
    for tap in range(taps):
        y = _transposed(slices, moves.select(weight, 2, tap), stride[1:], padding[1:], dilation[1:], groups, extra[1:])
        spaced = moves.pad(
            moves.view_as(y, (batch, size, 1, *y.shape[1:])),
            [(0, 0), (0, 0), (0, stride[0] - 1), *[(0, 0)] * (y.ndim - 1)],
        )
        line = moves.move_axis(moves.view_as(spaced, (batch, size * stride[0], *y.shape[1:])), 1, 2)
        margin = tap * dilation[0], (taps - 1 - tap) * dilation[0] + extra[0]
        line = moves.pad(
            moves.narrow(line, 2, 0, (size - 1) * stride[0] + 1), [(0, 0), (0, 0), margin, *[(0, 0)] * (x.ndim - 3)]
        )
        terms.append(moves.narrow(line, 2, padding[0][0], line.shape[2] - sum(padding[0])))
    return sum(terms[1:], terms[0])


def _pool_axes(at: Site, x: Node) -> list[Axis]:
    kernel, auto_pad = at["kernel_shape"], at.get("auto_pad", "NOTSET")
    require(x.is_float and x.size and 1 <= len(kernel) == x.ndim - 2 <= 3, "only floats on 1 to 3 axes have kernels")
    require(auto_pad == "NOTSET" or not at.get("ceil_mode"), "it has both ceil_mode and auto_pad")
    axes = [auto_padded(axis, auto_pad) for axis in spatial_axes(x.shape[2:], kernel, at.step.attributes)]
    for axis in axes:
        require(axis.dilation == 1 and min(axis.padding) >= 0, "it has dilations or negative pads")
        require(max(axis.padding) < axis.reach <= axis.size + sum(axis.padding), "a window holds none of the data")
    return axes


def _kernels_can_pad(axes: Sequence[Axis]) -> bool:
    return all(axis.padding[0] == axis.padding[1] <= axis.reach // 2 for axis in axes)


def _pool(at: Site, x: Node, axes: Sequence[Axis], average: bool, counts_padding: bool = False) -> Node:
    _, size, stride, _, padding, _ = zip(*axes, strict=True)
    ceil_mode = bool(at.get("ceil_mode"))
    if _kernels_can_pad(axes):
        return layers.pool(x, average, size, stride, [before for before, _ in padding], ceil_mode, counts_padding)
    padded = moves.pad(x, [(0, 0), (0, 0), *padding], 0 if average else -math.inf)
    y = layers.pool(padded, average, size, stride, [0] * len(axes), ceil_mode)
    for index, axis in enumerate(axes, 2):  # `ceil_mode` may have added a window that starts beyond x
        y = moves.cut(y, index, None, (axis.padding[0] + axis.size - 1) // axis.stride + 1)
    return y


def _max_pool(at: Site, x: Node) -> Node:
    """Floats hold a quantised file's bytes exactly."""
    floats = x.cast(FLOAT32) if x.dtype.itemsize == 1 else x
    return _pool(at, floats, _pool_axes(at, floats), False).cast(x.dtype)


def average_pool(at: Site, x: Node) -> Node:
    axes, counts_padding = _pool_axes(at, x), bool(at.get("count_include_pad"))
    y = _pool(at, x, axes, True, counts_padding)
    if counts_padding or _kernels_can_pad(axes):
        return y
    # The copy's zeros were counted, so divide by the share of each window that lies in x.
    return y / _pool(at, moves.full(at.graph, (1, 1, *x.shape[2:]), 1, x.dtype), axes, True)


OPERATORS: Table = {
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": average_pool,
}
