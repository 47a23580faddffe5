"""Operators that let ONNX's ``ReferenceEvaluator`` run on fastnorm's kernels.

``OPERATORS`` holds LayerNormalization, RMSNormalization, MatMul, Softmax, Gelu, Conv and ConvTranspose. A node that
fastnorm does not cover, such as a 4-D convolution, runs on ONNX's own implementation. A Softmax row that is all
``-inf`` gives zeros, where ONNX gives NaN.

Examples
--------
>>> import numpy as np
>>> from onnx.parser import parse_model
>>> from onnx.reference import ReferenceEvaluator
>>> import fastnorm.onnx
>>> model = parse_model('<opset_import: ["": 20]> g (float[2] x) => (float[2] y) { y = Softmax(x) }')
>>> ReferenceEvaluator(model, new_ops=fastnorm.onnx.OPERATORS).run(None, {"x": np.ones(2, np.float32)})
[array([0.5, 0.5], dtype=float32)]
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto
from onnx.reference.op_run import OpRun
from onnx.reference.ops import (
    op_conv,
    op_conv_transpose,
    op_layer_normalization,
    op_matmul,
    op_rms_normalization,
    op_softmax,
)

import fastnorm

__all__ = ["OPERATORS"]

_Outputs = tuple[np.ndarray, ...]


def _norm_axes(x: np.ndarray, parameters: Sequence[np.ndarray | None], attributes: dict[str, Any]) -> tuple[int, ...]:
    """Return the axes to normalise, or none if fastnorm does not cover the node."""
    axis = attributes["axis"]
    if attributes["stash_type"] != TensorProto.FLOAT or not -x.ndim <= axis < x.ndim:
        return ()
    # ONNX also lets the scale broadcast, or vary from row to row.
    if any(p is not None and (p.shape != x.shape[axis:] or p.dtype != x.dtype) for p in parameters):
        return ()
    return tuple(range(axis % x.ndim, x.ndim))


class _Axis(NamedTuple):
    """One spatial axis of a convolution node."""

    size: int
    reach: int  # from the kernel's first tap to just past its last
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)
    output_padding: int = 0


def _spatial_axes(x: np.ndarray, weight: np.ndarray, attributes: dict[str, Any]) -> list[_Axis]:
    """Return the axes with the padding that the node spells out."""
    rank, auto_pad = x.ndim - 2, attributes["auto_pad"]
    if rank < 1 or weight.ndim != x.ndim:
        raise ValueError(f"X has shape {x.shape} and W {weight.shape}, expected as many axes in each, and at least 3")
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad is {auto_pad!r}, expected NOTSET, VALID, SAME_UPPER or SAME_LOWER")

    def listed(name: str, default: int, count: int = rank) -> list[int]:
        values = list(attributes.get(name) or [default] * count)
        if len(values) != count:
            raise ValueError(f"{name} is {values}, expected {count} integers")
        return values

    pads = listed("pads", 0, 2 * rank) if auto_pad == "NOTSET" else [0] * (2 * rank)
    dilations = listed("dilations", 1)
    reaches = [(taps - 1) * dilation + 1 for taps, dilation in zip(weight.shape[2:], dilations, strict=True)]
    pairs = zip(pads[:rank], pads[rank:], strict=True)
    return list(map(_Axis, x.shape[2:], reaches, listed("strides", 1), dilations, pairs, listed("output_padding", 0)))


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Split padding between the two ends. Only SAME_UPPER puts the larger half last."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _padded_same(axis: _Axis, auto_pad: str) -> _Axis:
    """Pad a Conv's axis so that it gives ``ceil(size / stride)`` positions."""
    last_start = (axis.size - 1) // axis.stride * axis.stride
    return axis._replace(padding=_halves(max(last_start + axis.reach - axis.size, 0), auto_pad))


def _padded_to(axis: _Axis, size: int, auto_pad: str) -> _Axis:
    """Pad a ConvTranspose's axis so that it gives `size` positions. Negative padding adds some."""
    total = (axis.size - 1) * axis.stride + axis.reach + axis.output_padding - size
    is_added_last = total < 0 and not auto_pad.startswith("SAME")  # as in ONNX's evaluator and ONNX Runtime
    return axis._replace(padding=(0, total) if is_added_last else _halves(total, auto_pad))


def _with_margins(y: np.ndarray, bias: np.ndarray | None, margins: list[tuple[int, int]]) -> np.ndarray:
    """Add positions that no tap reaches, and so hold the bias alone."""
    if not any(map(any, margins)):
        return y
    spans = [(before, before + size, after) for size, (before, after) in zip(y.shape[2:], margins, strict=True)]
    larger = np.empty((*y.shape[:2], *(stop + after for _, stop, after in spans)), y.dtype)
    larger[...] = 0 if bias is None else bias.reshape(-1, *[1] * len(spans))
    larger[:, :, *(slice(start, stop) for start, stop, _ in spans)] = y
    return larger


def _in_three_dimensions(
    convolve: Callable[..., np.ndarray], x: Any, weight: Any, bias: Any, axes: list[_Axis], groups: int
) -> np.ndarray:
    """Run a convolution of 1 to 3 spatial axes. Those that it lacks go first, so that vectors run along a real one."""
    added = tuple(range(2, 5 - len(axes)))
    _, _, stride, dilation, padding, extra = zip(*[_Axis(1, 1)] * len(added), *axes, strict=True)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if any(extra):
        options["output_padding"] = extra
    return convolve(np.expand_dims(x, added), np.expand_dims(weight, added), bias, **options).squeeze(added)


# The evaluator matches a class to a node by its name. Each class extends ONNX's own, in order to fall back on it.


class LayerNormalization(op_layer_normalization.LayerNormalization):
    def _run(self, x: Any, scale: Any, bias: Any = None, **attributes: Any) -> _Outputs:  # type: ignore[override]
        axes = _norm_axes(x, (scale, bias), attributes)
        if not axes:
            return super()._run(x, scale, bias, **attributes)
        y, mean, rstd = fastnorm.layer_norm(x, scale, bias, axis=axes, eps=attributes["epsilon"], return_stats=True)
        return y, mean.astype(np.float32), rstd.astype(np.float32)


class RMSNormalization(op_rms_normalization.RMSNormalization):
    def _run(self, x: Any, scale: Any, **attributes: Any) -> _Outputs:  # type: ignore[override]
        axes = _norm_axes(x, (scale,), attributes)
        if not axes:
            return super()._run(x, scale, **attributes)
        y: Any = fastnorm.rms_norm(x, scale, axis=axes, eps=attributes["epsilon"])
        return (y,)


class MatMul(op_matmul.MatMul):
    def _run(self, a: Any, b: Any) -> _Outputs:
        return (np.asarray(fastnorm.matmul(a, b)),)


class Softmax(op_softmax.Softmax):
    def _run(self, x: Any, axis: Any = None) -> _Outputs:
        axis = self.axis if axis is None else axis  # type: ignore[attr-defined]
        if self.run_params["opsets"][""] < 13:  # until then the default was 1, and all later axes took part
            is_given = any(attribute.name == "axis" for attribute in self.onnx_node.attribute)
            axis = range(normalize_axis_index(axis if is_given else 1, x.ndim), x.ndim)
        return (fastnorm.softmax(x, axis),)


class Gelu(OpRun):
    def _run(self, x: Any, approximate: Any = "none") -> _Outputs:
        return (fastnorm.gelu(x, approximate=approximate),)


class Conv(op_conv.Conv):
    def _run(self, x: Any, weight: Any, bias: Any = None, **attributes: Any) -> _Outputs:  # type: ignore[override]
        axes, auto_pad = _spatial_axes(x, weight, attributes), attributes["auto_pad"]
        if len(axes) > 3:
            return super()._run(x, weight, bias, **attributes)
        if auto_pad.startswith("SAME"):
            axes = [_padded_same(axis, auto_pad) for axis in axes]
        return (_in_three_dimensions(fastnorm.conv3d, x, weight, bias, axes, attributes["group"]),)


class ConvTranspose(op_conv_transpose.ConvTranspose):
    def _run(self, x: Any, weight: Any, bias: Any = None, **attributes: Any) -> _Outputs:  # type: ignore[override]
        axes, auto_pad, sizes = _spatial_axes(x, weight, attributes), attributes["auto_pad"], attributes["output_shape"]
        if sizes and len(sizes) not in (len(axes), x.ndim):  # some exporters include the batch and the channels
            raise ValueError(f"output_shape is {sizes}, expected {len(axes)} integers")
        if sizes or auto_pad.startswith("SAME"):
            sizes = sizes[-len(axes) :] if sizes else [axis.size * axis.stride for axis in axes]
            axes = [_padded_to(axis, size, auto_pad) for axis, size in zip(axes, sizes, strict=True)]
        margins = [(max(-axis.padding[0], 0), max(-axis.padding[1], 0)) for axis in axes]
        axes = [axis._replace(padding=(max(axis.padding[0], 0), max(axis.padding[1], 0))) for axis in axes]
        if len(axes) > 3:
            y = self._by_group(x, weight, bias, axes, attributes["group"])
        else:
            y = _in_three_dimensions(fastnorm.conv_transpose3d, x, weight, bias, axes, attributes["group"])
        return (_with_margins(y, bias, margins),)

    def _by_group(self, x: Any, weight: Any, bias: Any, axes: list[_Axis], groups: int) -> np.ndarray:
        """Fall back one group at a time: with several, ONNX's own code picks the wrong weights and biases."""
        _, _, strides, dilations, padding, extra = zip(*axes, strict=True)
        pads = [pair[end] for end in (0, 1) for pair in padding]
        options = {"strides": strides, "dilations": dilations, "pads": pads, "output_padding": extra, "group": 1}
        biases = [None] * groups if bias is None else np.split(bias, groups)
        parts = zip(np.split(x, groups, axis=1), np.split(weight, groups), biases, strict=True)
        run = super()._run
        return np.concatenate([run(*part, **options)[0] for part in parts], axis=1)


OPERATORS: list[type[OpRun]] = [LayerNormalization, RMSNormalization, MatMul, Softmax, Gelu, Conv, ConvTranspose]
"""The value for ``ReferenceEvaluator(model, new_ops=...)``."""
