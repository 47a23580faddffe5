"""Operators that read, change or fill a shape."""

import math
import operator
from typing import Any

import numpy as np

from fastnorm._graph import composites, moves
from fastnorm._graph.ir import FLOAT32, FLOAT64, INT64, Node, require
from fastnorm._graph.sizes import is_static, normal_axis
from fastnorm.onnx._operators.site import Site, Table, known_values


def _reshape(at: Site, x: Node, shape: Node | None = None) -> Node:
    sizes = at.listed("shape", shape)
    if not at.get("allowzero"):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return moves.reshape(x, sizes)


def _flatten(at: Site, x: Node) -> Node:
    axis = x.ndim if at["axis"] == x.ndim else normal_axis(at["axis"], x.ndim)
    return moves.view_as(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def _squeeze(at: Site, x: Node, axes: Node | None = None) -> Node:
    chosen = at.axes(axes)
    return moves.squeeze(x, [axis for axis, size in enumerate(x.shape) if size == 1] if chosen is None else chosen)


def _slice(at: Site, x: Node, *bounds: Node | None) -> Node:
    attributes = [at.get(name) for name in ("starts", "ends", "axes", "steps")]
    starts, ends, axes, steps = at.values(*bounds, *[None] * (4 - len(bounds))) if bounds else attributes
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if step < 0 and start < 0 and max(start, -moves.ENDLESS) < -x.shape[normal_axis(axis, x.ndim)]:
            start = 0  # Python would take it for an empty slice
        x = moves.cut(x, operator.index(axis), start, end, step)
    return x


def _split(at: Site, x: Node, counts: Node | None = None) -> list[Node]:
    size, parts = x.shape[normal_axis(at["axis"], x.ndim)], len(at.step.outputs)
    each = (size + parts - 1) // parts
    return moves.split(x, at["axis"], at.listed("split", counts) or [each] * (parts - 1) + [size - each * (parts - 1)])


def _pad(at: Site, x: Node, pads: Node | None = None, value: Node | None = None, axes: Node | None = None) -> Node:
    sizes, chosen = at.listed("pads", pads), at.axes(axes) or range(x.ndim)
    if sizes is None or len(sizes) != 2 * len(chosen):
        raise ValueError(f"pads is {sizes}, expected {2 * len(chosen)} integers")
    margins = [(0, 0)] * x.ndim
    for index, axis in enumerate(chosen):
        margins[normal_axis(axis, x.ndim)] = sizes[index], sizes[index + len(chosen)]
    if at["mode"] == "constant":
        return moves.pad(x, margins, value if value and value.size else at.get("value", 0))
    return composites.pad_from_itself(
        x, margins, at.choice("mode", {name: name for name in ("reflect", "edge", "wrap")})
    )


def _constant_of_shape(at: Site, shape: Node) -> Node:
    value = at.get("value", np.zeros((), FLOAT32))
    return moves.expand(at.graph.constant(value.reshape(())), at.values(shape)[0])


def _whole(node: Node) -> Any:
    """An int or a `Size`, or None."""
    values = known_values(node)
    if not values or (isinstance(values[0], float) and not values[0].is_integer()):
        return None
    return int(values[0]) if is_static(values[0]) else values[0]


def _range(at: Site, *bounds: Node) -> Node:
    start, limit, delta = (moves.reshape(each, ()) for each in bounds)
    first, last, step = (
        at.values(start, limit, delta) if not start.is_float else [[_whole(x)] for x in (start, limit, delta)]
    )
    if any(each[0] is None for each in (first, last, step)):
        count = at.number(((limit.cast(FLOAT64) - start.cast(FLOAT64)) / delta.cast(FLOAT64)).apply("ceil").cast(INT64))
    elif step[0] == 0:
        raise ValueError("delta is 0")
    else:
        count = last[0] - first[0] if step[0] == 1 else -((first[0] - last[0]) // step[0])
    steps = moves.iota(at.graph, max(0, count)).cast(composites.widened(start).dtype)
    scaled = steps * composites.widened(delta)
    return (scaled if start.constant and start.number == 0 else scaled + composites.widened(start)).cast(start.dtype)


def _depth_to_space(at: Site, x: Node) -> Node:
    (batch, channels, height, width), block = x.shape, at["blocksize"]
    depth = channels // block**2
    inner, order = at.choice(
        "mode",
        {"DCR": ((block, block, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, block, block), (0, 1, 4, 2, 5, 3))},
        "DCR",
    )
    blocks = moves.transpose(moves.reshape(x, (batch, *inner, height, width)), order)
    return moves.view_as(blocks, (batch, depth, height * block, width * block))


def _space_to_depth(at: Site, x: Node) -> Node:
    (batch, channels, height, width), block = x.shape, at["blocksize"]
    blocks = moves.reshape(x, (batch, channels, height // block, block, width // block, block))
    order = at.choice("mode", {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, "DCR")
    return moves.view_as(moves.transpose(blocks, order), (batch, channels * block**2, height // block, width // block))


def _tile(at: Site, x: Node, repeats: Node, *old: Node) -> Node:
    require(not old, "its opset is below 7")
    return moves.tile(x, at.values(repeats)[0])


OPERATORS: Table = {
    "Shape": lambda at, x: at.graph.sizes(x.shape[at.get("start", 0) : at.get("end")]),
    "Size": lambda at, x: at.graph.sizes(x.size),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda at, x, axes=None: moves.unsqueeze(x, *at.axes(axes)),
    "Transpose": lambda at, x: moves.transpose(x, at.get("perm") or range(x.ndim)[::-1]),
    "Expand": lambda at, x, shape: moves.expand(x, at.values(shape)[0]),
    "Tile": _tile,
    "Concat": lambda at, *parts: moves.concat(parts, at["axis"]),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Trilu": lambda at, x, k=None: composites.triangle(x, moves.reshape(k, ()) if k else 0, at["upper"]),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
