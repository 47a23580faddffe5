"""Interpolation, on a regular grid or on a given one."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from fastnorm._graph import composites, moves
from fastnorm._graph.composites import where, widened
from fastnorm._graph.ir import FLOAT32, FLOAT64, INT64, Node, require
from fastnorm.torch._capture.operators.call import Call, Table, listed

_BILINEAR, _NEAREST = 0, 1  # PyTorch's codes of a mode
_ZEROS, _BORDER = 0, 1  # and of a padding


def _resized(at: Call, x: Node, sizes: Any, scales: Any, along: Callable[[Node, int, Node, Node], Node]) -> Node:
    """`along` takes an axis, the new positions, and how far apart they lie among the old."""
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    for axis in reversed(range(2, x.ndim)):
        size, scale = x.shape[axis], scales and scales[axis - 2]
        if sizes:
            count = listed([sizes])[axis - 2]
        else:
            count = size * int(scale) if scale == int(scale) else math.floor(int(size) * scale)
        require(size > 0 and count > 0, "it has no elements")
        if count == size:
            require(scale in (None, 1), "its scale changes no size")  # PyTorch's kernels differ on what that means
            continue
        require(not scale or scale == 2 or count != 2 * size, "its scale is rounded to 2")  # and on this
        step = at.node(1 / scale, dtype) if scale else at.node(size, dtype) / at.node(count, dtype)
        x = along(x, axis, moves.iota(at.graph, count).cast(dtype), step)
    return x


def _nearest(shift: float) -> Callable[..., Node]:
    def along(x: Node, axis: int, positions: Node, step: Node) -> Node:
        return composites.nearest(x, axis, ((positions + shift) * step).apply("floor"))

    return lambda at, x, sizes, scales: _resized(at, x, sizes, scales, along)


def _smooth(taps: Callable[[Node], list[Node]]) -> Callable[..., Node]:
    def translate(at: Call, x: Node, sizes: Sequence[int] | None, align_corners: bool, scales: Any) -> Node:
        def along(x: Node, axis: int, positions: Node, step: Node) -> Node:
            if not align_corners:
                return composites.interpolate(x, axis, (positions + 0.5) * step - 0.5, taps)
            old, new = (at.node(size - 1, step.dtype) for size in (x.shape[axis], positions.size))
            return composites.interpolate(x, axis, positions * (old / new.apply("max", 1)), taps)

        require(x.is_float, "it interpolates integers")
        return _resized(at, widened(x), sizes, scales, along)

    return translate


def _grid_sample(at: Call, x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    require(mode in (_BILINEAR, _NEAREST) and padding in (_ZEROS, _BORDER), "it is bicubic, or reflects")
    if x.shape[0] != grid.shape[0] or grid.shape[-1] != x.ndim - 2:
        raise ValueError("the grid does not fit")
    pixels, grid = moves.move_axis(widened(x), 1, -1), widened(grid)

    def taps(axis: int) -> list[tuple[Node, Node, Node]]:
        """For each, its index, its weight and whether it lies within."""
        size, place = x.shape[2 + axis], moves.select(grid, -1, -1 - axis) + 1
        place = place * (size - 1) / 2 if align_corners else (place * size - 1) / 2
        place = composites.clip(place, 0, size - 1) if padding == _BORDER else place
        below = place.apply("floor" if mode == _BILINEAR else "rint")
        weights = composites.linear_taps(place - below) if mode == _BILINEAR else [at.node(1, place.dtype)]
        found = []
        for step, weight in enumerate(weights):
            is_in = (below + step >= 0) & (below + step < size)
            found.append((where(is_in, below + step, 0).cast(INT64), weight, is_in))
        return found

    terms, batch = [], moves.along(moves.iota(at.graph, x.shape[0]), 0, grid.ndim - 1)
    for corner in itertools.product(*map(taps, range(x.ndim - 2))):
        indices, weights, within = zip(*corner, strict=True)
        is_in, weight = functools.reduce(operator.and_, within), functools.reduce(operator.mul, weights)
        values = where(moves.unsqueeze(is_in, -1), moves.gather(pixels, [batch, *indices]), 0)
        terms.append(values * moves.unsqueeze(weight, -1))
    return moves.move_axis(functools.reduce(operator.add, terms), -1, 1)


OPERATORS: Table = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _nearest(0.0),
    "upsample_nearest_exact1d upsample_nearest_exact2d upsample_nearest_exact3d": _nearest(0.5),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _smooth(composites.linear_taps),
    "upsample_bicubic2d": _smooth(composites.cubic_taps),
    "grid_sampler": _grid_sample,
}
