"""Products, norms and attention."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes

from fastnorm._graph import composites, layers, moves
from fastnorm._graph.einsum import einsum
from fastnorm._graph.ir import Node, require
from fastnorm._graph.sizes import broadcast, is_static
from fastnorm.torch._capture.operators.call import Call, Table


def _linear(at: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    whole = weight.inputs[0].constant if weight.op == "slice" else None
    if (
        whole
        and whole.packed
        and is_static(*weight.shape)
        and (weight.attrs["steps"], weight.shape[1:]) == ((1, 1), whole.shape[1:])
    ):
        start = weight.attrs["starts"][0]
        weight = at.graph.constant(at.constants.of_rows(whole, start, start + weight.shape[0]))
    y = layers.linear(x, weight) if weight.ndim == 2 else layers.matmul(x, weight)
    return y + bias if bias else y


def _grouped_mm(at: Call, x: Node, weight: Node, offs: Node, bias: None = None, out_dtype: None = None) -> Node:
    stack = at.graph.constant(weight.constant.sources[0]) if weight.constant and weight.constant.sources else weight
    require(weight is moves.swap_last(stack) and bias is out_dtype is None, "its weights are not packed for it")
    return layers.grouped_linear(x, stack, offs)


def _add_product(at: Call, x: Node, batch1: Node, batch2: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    y = layers.matmul(batch1, batch2) * alpha
    return y + x * beta if beta else y


def _trailing(x: Node, shape: Sequence[int] | int) -> range:
    sizes = tuple(shape) if isinstance(shape, (list, tuple)) else (shape,)
    if x.shape[x.ndim - len(sizes) :] != sizes:
        raise ValueError("the shape does not fit")
    return range(x.ndim - len(sizes), x.ndim)


def _layer_norm(
    at: Call, x: Node, shape: Any, weight: Node | None = None, bias: Node | None = None, eps: float = 1e-5, *_: Any
) -> Node:
    return composites.affine(layers.norm(x, _trailing(x, shape), eps, centred=True), weight, bias)


def _rms_norm(at: Call, x: Node, shape: Any, weight: Node | None = None, eps: float | None = None) -> Node:
    eps = float(ml_dtypes.finfo(composites.widened(x).dtype).eps) if eps is None else eps
    return composites.affine(layers.norm(x, _trailing(x, shape), eps, centred=False), weight, None)


def _batch_norm(
    at: Call, x: Node, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float, *_: Any
) -> Node:
    if not training:
        return composites.batch_norm(x, weight, bias, mean, var, eps)
    y = moves.move_axis(layers.norm(moves.move_axis(x, 1, 0), range(1, x.ndim), eps, centred=True), 0, 1)
    return composites.affine(y, *(each and moves.along(each, 1, x.ndim) for each in (weight, bias)))


def _instance_norm(
    at: Call, x: Node, weight: Any, bias: Any, mean: Any, var: Any, own: bool, momentum: float, eps: float, *_: Any
) -> Node:
    return (
        composites.group_norm(x, x.shape[1], weight, bias, eps)
        if own
        else composites.batch_norm(x, weight, bias, mean, var, eps)
    )


def _cosine_similarity(at: Call, x1: Node, x2: Node, dim: int = 1, eps: float = 1e-8) -> Node:
    def unit(x: Node) -> Node:
        x = moves.expand(composites.widened(at.node(x)), broadcast(x1.shape, x2.shape))
        return x / layers.reduce(x * x, "add", [dim]).apply("sqrt").apply("max", eps)

    return layers.reduce(unit(x1) * unit(x2), "add", [dim], keepdims=False)


def _weight_norm(at: Call, v: Node, g: Node, dim: int = 0) -> Node:
    kept = None if dim == -1 else dim % v.ndim
    return v * (g / layers.reduce(v * v, "add", [axis for axis in range(v.ndim) if axis != kept]).apply("sqrt"))


def _attention(
    at: Call,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    require(enable_gqa or query.ndim < 3 or key.shape[-3] in (1, query.shape[-3]), "its heads do not fit")
    if is_causal and key.shape[-2] != query.shape[-2]:  # PyTorch's first query sees one key, the kernel's last all
        require(key.shape[-2] > query.shape[-2] and not attn_mask, "it is causal, with fewer keys than queries")
        key, value = (moves.narrow(x, -2, 0, query.shape[-2]) for x in (key, value))
    q, k, v = (moves.with_rank(x, max(x.ndim, 3)) for x in (query, key, value))
    y = layers.attention(q, k, v, attn_mask, int(q.shape[-1]) ** -0.5 if scale is None else scale, 0.0, bool(is_causal))
    return y if query.ndim > 2 else moves.squeeze(y, [0])


OPERATORS: Table = {
    "linear": _linear,
    "matmul mm bmm mv dot": lambda at, x, other: layers.matmul(x, other),
    "grouped_mm": _grouped_mm,
    "addmm baddbmm": _add_product,
    "outer": lambda at, x, other: moves.unsqueeze(at.node(x), 1) * at.node(other),
    "einsum": lambda at, equation, *given: einsum(equation, given[0] if isinstance(given[0], (list, tuple)) else given),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": lambda at, x, groups, weight=None, bias=None, eps=1e-5, *_: composites.group_norm(
        x, groups, weight, bias, eps
    ),
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "cosine_similarity": _cosine_similarity,
    "weight_norm": _weight_norm,
    "scaled_dot_product_attention": _attention,
}
