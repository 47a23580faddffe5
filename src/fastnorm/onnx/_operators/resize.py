"""Resize and Upsample, one axis at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnorm._graph import composites, moves, ratios
from fastnorm._graph.ir import FLOAT32, FLOAT64, INT64, Node, require
from fastnorm._graph.sizes import normal_axis
from fastnorm.onnx._operators.site import Site, Table

# From the result's positions, the scale, and the sizes before and after.
_PLACES: dict[str, Callable[[Node, Node, Node, Node], Node]] = {
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, old, new: (old - new / scale) / 2 + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: composites.where(new > 1, (i + 0.5) / scale - 0.5, 0),
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + 0.5) / scale,
    "align_corners": lambda i, scale, old, new: composites.where(new > 1, i * (old - 1) / (new - 1), 0),
    "asymmetric": lambda i, scale, old, new: i / scale,
}
_ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "round_prefer_floor": lambda place: (place - 0.5).apply("ceil"),
    "round_prefer_ceil": lambda place: (place + 0.5).apply("floor"),
    "floor": lambda place: place.apply("floor"),
    "ceil": lambda place: place.apply("ceil"),
}


def _scaled_size(at: Site, size: int, scale: float) -> int:
    """As in float32. A scale with few binary digits makes that exact, and then the size stays symbolic."""
    if not 0 < scale < math.inf:
        raise ValueError(f"a scale is {scale}, expected a positive number")
    return at.number(ratios.cast(at.graph.scalar(size, FLOAT32) * scale, INT64))


def _along(at: Site, x: Node, axis: int, count: int, scale: Any) -> Node:
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    old, new = (at.graph.scalar(size, dtype) for size in (x.shape[axis], count))
    transform = at.choice("coordinate_transformation_mode", _PLACES, "asymmetric")
    if scale is not None and at.get("coordinate_transformation_mode") == "align_corners":
        require(at["mode"] == "nearest" or float(scale).is_integer(), "implementations disagree on its corners")
    factor = new / old if scale is None else at.graph.scalar(scale, dtype)
    places = transform(moves.iota(at.graph, count).cast(dtype), factor, old, new)
    if at["mode"] == "nearest":
        default = "ceil" if scale is not None and scale < 1 else "floor"  # of opset 10
        return composites.nearest(x, axis, at.choice("nearest_mode", _ROUNDINGS, default)(places))
    require(x.is_float and not at.get("antialias") and not at.get("exclude_outside"), "it filters, or blends integers")
    cubic = functools.partial(composites.cubic_taps, a=at.get("cubic_coeff_a"))
    taps = at.choice("mode", {"linear": composites.linear_taps, "bilinear": composites.linear_taps, "cubic": cubic})
    return composites.interpolate(x, axis, places, taps)


def _resize(at: Site, x: Node, *given: Node | None) -> Node:
    inputs = [*([None] if at.opset < 11 or at.step.op == "Upsample" else []), *given, None, None, None][1:3]
    scales, sizes = at.values(*(each if each and each.size else None for each in inputs))
    scales, axes = scales or at.get("scales"), [normal_axis(axis, x.ndim) for axis in at.get("axes") or range(x.ndim)]
    if len(sizes or scales or ()) != len(axes):
        raise ValueError(f"scales is {scales} and sizes {sizes}, expected {len(axes)} numbers in one of them")
    require(not sizes or at.get("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio")
    require(at.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    scales = [None] * len(axes) if sizes else [float(np.float32(each)) for each in scales]
    sizes = sizes or [_scaled_size(at, x.shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    for axis, count, scale in reversed(list(zip(axes, sizes, scales, strict=True))):
        if scale != 1 and (scale is not None or count != x.shape[axis]):
            x = _along(at, x, axis, count, scale)
    return x


OPERATORS: Table = {"Resize": _resize, "Upsample": _resize}
