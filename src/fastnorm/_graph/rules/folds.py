"""Scales, shifts and pads that fold into the weights or the options of the layer beside them."""

import numpy as np

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import FLOAT32, FLOAT64, INT32, Node
from fastnorm._graph.rules.patterns import ANY, Rule, op, var
from fastnorm._graph.sizes import is_one, is_static


def _varying_axes(layer: Node) -> tuple[int, ...]:
    """Those along which its bias varies."""
    if layer.op == "norm":
        return layer.attrs["axes"]
    return (layer.ndim - 1,) if layer.op in layers.PRODUCTS else (1,)


def _parameter(layer: Node, operand: Node) -> Node | None:
    """The operand in the shape of the layer's bias, if it varies along no other axis."""
    axes = _varying_axes(layer)
    if operand.ndim > layer.ndim:
        return None
    own = moves.with_rank(operand, layer.ndim)
    if not all(is_one(size) or (axis in axes and size == layer.shape[axis]) for axis, size in enumerate(own.shape)):
        return None
    return moves.spread(
        moves.view_as(own, [own.shape[axis] for axis in axes]), tuple(layer.shape[axis] for axis in axes)
    )


def _bias_at(layer: Node) -> int:
    return 2 if layer.op in ("norm", "group_norm") else len(layer.inputs) - 2


def _with_inputs(layer: Node, changes: dict[int, Node | None]) -> Node:
    return layer.replace([changes.get(index, each) for index, each in enumerate(layer.inputs)])


def _shifted(layer: Node, shift: Node) -> Node | None:
    term, bias = _parameter(layer, shift), layer.inputs[_bias_at(layer)]
    return term and _with_inputs(layer, {_bias_at(layer): bias + term.cast(bias.dtype) if bias else term})


def _scaled_weight(layer: Node, factor: Node) -> Node:
    weight = layer.inputs[1]
    if layer.op == "linear" or not layer.attrs["options"].transposed:
        return weight * moves.along(factor, 0, weight.ndim)
    groups, spatial = layer.attrs["options"].groups, (1,) * (weight.ndim - 2)
    grouped = moves.reshape(weight, (groups, -1, *weight.shape[1:])) * moves.reshape(factor, (groups, 1, -1, *spatial))
    return moves.view_as(grouped, weight.shape)


def _is_moderate(factor: Node) -> bool:
    """So that no weight overflows or vanishes by it, and no sum of infinities becomes NaN."""
    if not factor.constant:
        return False
    sizes = np.abs(factor.constant.array().astype(np.float64).astype(np.float64))
    return bool(((sizes == 0) | ((sizes > 1e-12) & (sizes < 1e12))).all())


def _scaled(layer: Node, scale: Node) -> Node | None:
    weight, bias = layer.inputs[1], layer.inputs[_bias_at(layer)]
    if not _is_moderate(scale) and (layer.op in ("linear", "conv") or weight or bias):
        return None
    factor = _parameter(layer, scale)
    if factor is None or any(each and each.dtype not in (FLOAT32, FLOAT64) for each in (weight, bias)):
        return None  # in 16 bits, a weight could overflow or vanish
    if layer.op in ("norm", "group_norm"):
        weight = weight * factor.cast(weight.dtype) if weight else factor
    elif weight.constant and not (weight.constant.packed or weight.constant.quantize):
        weight = _scaled_weight(layer, factor.cast(weight.dtype))
    else:
        return None
    return _with_inputs(layer, {1: weight, _bias_at(layer): bias and bias * factor.cast(bias.dtype)})


def _padded(layer: Node, x: Node, pad: Node) -> Node | None:
    options, margins = layer.attrs["options"], pad.attrs["margins"]
    if options.transposed or not is_static(*sum(margins, ())) or any(sum(margins[:2], ())) or 0 in x.shape:
        return None
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(options.padding, margins[2:], strict=True))
    return layer.replace([x, *layer.inputs[1:]], options=options._replace(padding=padding))


def _with_rows_of(y: Node, layer: Node) -> Node | None:
    """A product keeps the axes of its rows, so that what follows the reshape can fold into it."""
    x = layer.inputs[0]
    if not y.ndim or y.shape[-1] != layer.shape[-1] or x.op != "reshape" or x.inputs[0].shape[:-1] != y.shape[:-1]:
        return None
    inputs = moves.view_as(x, (*y.shape[:-1], x.shape[-1])), *layer.inputs[1:]
    return y.graph.node(layer.op, inputs, y.shape, y.dtype, **layer.attrs)


def _as_floats(y: Node, sums: Node, scale: Node, x_scale: Node | None = None) -> Node | None:
    factor = _parameter(sums, scale)
    if y.dtype != FLOAT32 or not factor:
        return None
    inputs = *sums.inputs[:4], x_scale and moves.view_as(x_scale, ()), factor, None, None
    return y.graph.node(sums.op, inputs, sums.shape, FLOAT32, **sums.attrs)


def _rounding_itself(layer: Node, codes: Node) -> Node | None:
    """The kernel rounds its input to bytes as it reads it."""
    x, (_, scale, zero) = codes.inputs[0], layers.as_bytes(codes.inputs[0])
    is_own = layer.inputs[2] is zero and layer.inputs[4] is scale
    return _with_inputs(layer, {0: x, 2: zero.inputs[0]}) if is_own else None


def _regrouped_norm(y: Node, norm: Node, x: Node) -> Node | None:
    """Before ONNX had a group norm, it was an instance norm of the groups."""
    groups = norm.attrs["groups"]
    if x.ndim < 2 or x.shape != y.shape or norm.shape[:2] != (x.shape[0], groups) or x.shape[1] % groups:
        return None
    shape = groups, x.shape[1] // groups
    affine = (
        each and moves.view_as(moves.spread(moves.unsqueeze(each, 1), shape), x.shape[1:2]) for each in norm.inputs[1:]
    )
    return y.graph.node("group_norm", (x, *affine), x.shape, x.dtype, **norm.attrs)


def is_unfinished(layer: Node) -> bool:
    return layer.is_float and layer.inputs[-1] is None and layer.attrs["activation"] is None


_PRODUCTS = " ".join(layers.PRODUCTS)
_norm = op("norm group_norm")
_shiftable = (op(f"conv {_PRODUCTS}").where(is_unfinished) | _norm).alone.named("layer")
_scalable = (op("conv linear").where(is_unfinished) | _norm).alone.named("layer")
_constant = ANY.where(lambda node: node.constant)
_sums = op("cast", op("integer_linear").where(lambda node: node.dtype == INT32).alone.named("sums")).alone
_scale = _constant.named("scale")
x = var("x")

FOLDS = (
    Rule("bias folded", _shiftable + var("shift"), _shifted),
    Rule("bias folded", _shiftable - _constant.named("shift"), lambda layer, shift: _shifted(layer, -shift)),
    Rule("scale folded", _scalable * var("scale"), _scaled),
    Rule("scale folded", _scalable / _scale.where(_is_moderate), lambda layer, scale: _scaled(layer, 1 / scale)),
    Rule("pad folded", op("conv", op("pad", x, 0).named("pad")).named("layer"), _padded),
    Rule(
        "scale folded",
        (_sums * (_scale | _scale * ANY.where(lambda n: n.is_scalar).named("x_scale"))).named("y"),
        _as_floats,
    ),
    Rule("quantising fused", op("integer_linear", op("bytes").named("codes")).named("layer"), _rounding_itself),
    Rule("", op("reshape", op(_PRODUCTS).where(is_unfinished).alone.named("layer")).named("y"), _with_rows_of),
    Rule(
        "norm found", op("reshape", op("group_norm", op("reshape", x)).alone.named("norm")).named("y"), _regrouped_norm
    ),
)
