"""Attention that is spelled as two products around a softmax, with any scales and masks between them."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import Node
from fastnorm._graph.rules.patterns import Rule, op, var
from fastnorm._graph.sizes import is_one
from fastnorm._plan.operand import Shape

_ABSORBING = -1e30  # adding a score to this or less changes nothing, so putting it in a score's place is adding it
_DEEPEST = 8  # steps between the product and the softmax


class _Scores(NamedTuple):
    """scale * q @ k.T + mask, of the shape `batch` and then (queries, keys)."""

    q: Node
    k: Node
    batch: Shape
    scale: float = 1.0
    mask: Node | None = None

    def regrouped(self, batch: Shape) -> "_Scores | None":
        if batch == self.batch:
            return self
        if self.mask or self.q.shape[:-2] != self.batch or self.k.shape[:-2] != self.batch:
            return None
        q, k = (moves.view_as(each, (*batch, *each.shape[-2:])) for each in (self.q, self.k))
        return _Scores(q, k, batch, self.scale)


def _factor(node: Node) -> tuple[Node, float] | None:
    """If the node is another times a positive constant."""
    for x, constant in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "mul")] if node.op in ("mul", "div") else ():
        if constant.constant and constant.is_scalar and 1e-30 < constant.number < 1e30 and x.ndim == node.ndim:
            return x, constant.number if node.op == "mul" else 1 / constant.number
    return None


def _unscaled(node: Node) -> tuple[Node, float]:
    return _factor(node) or (node, 1.0)


def _masked(node: Node, side: Node, depth: int, mask: Callable[[Node | None], Node]) -> _Scores | None:
    scores = _scores(side, depth + 1)
    scores = (scores and side.shape == node.shape and scores.regrouped(node.shape[:-2])) or None
    return scores and scores._replace(mask=mask(scores.mask))


def _scores(node: Node, depth: int = 0) -> _Scores | None:
    if depth > _DEEPEST or node.uses > 1 or not node.is_float:
        return None
    if node.op == "matmul":
        (q, q_scale), (turned, k_scale) = map(_unscaled, node.inputs)
        k, scale = _unscaled(moves.swap_last(turned))
        return _Scores(q, k, node.shape[:-2], q_scale * k_scale * scale)
    if found := _factor(node):
        scores = _scores(found[0], depth + 1)
        return scores and scores._replace(scale=scores.scale * found[1], mask=scores.mask and scores.mask * found[1])
    if node.op == "reshape" and node.inputs[0].shape[-2:] == node.shape[-2:]:
        return _scores(node.inputs[0], depth + 1)
    if node.op == "cast" and node.dtype.itemsize > node.inputs[0].dtype.itemsize:
        scores = _scores(node.inputs[0], depth + 1)
        return scores and scores._replace(mask=scores.mask and scores.mask.cast(node.dtype))
    if node.op == "add":
        for side, term in node.inputs, node.inputs[::-1]:
            if scores := _masked(node, side, depth, lambda mask: mask + term if mask else term.cast(node.dtype)):
                return scores
    if node.op == "where":
        condition, *choices = node.inputs
        for kept in 0, 1:
            if choices[1 - kept].constant and choices[1 - kept].is_scalar and choices[1 - kept].number <= _ABSORBING:

                def replaced(mask: Node | None) -> Node:
                    pair = mask or node.graph.scalar(0, node.dtype), choices[1 - kept].cast(node.dtype)
                    return condition.apply("where", *(pair[::-1] if kept else pair))

                return _masked(node, choices[kept], depth, replaced)
    return None


def _attention(y: Node, softmax: Node, v: Node, blind: float = math.nan, peak: Node | None = None) -> Node | None:
    """`peak` is what the model takes for the largest of each row of the mask."""
    scores = _scores(softmax.inputs[0]) if softmax.attrs["axes"] == (softmax.ndim - 1,) else None
    if scores is None or not scores.batch or v.ndim < 3 or scores.q.dtype != v.dtype or softmax.shape[-1] == 0:
        return None
    weights = y.inputs[0].shape
    if weights[-2:] != softmax.shape[-2:] or (y.inputs[0].op == "where" and weights != softmax.shape):
        return None
    if peak and (peak.inputs[0] is not scores.mask or peak.attrs["axes"] != (peak.ndim - 1,)):
        return None
    if scores.batch != weights[:-2]:
        if v.shape[:-2] != weights[:-2]:
            return None
        v = moves.view_as(v, (*scores.batch, *v.shape[-2:]))
    q, k = (moves.with_rank(each, len(scores.batch) + 2) for each in (scores.q, scores.k))
    if q.shape[-3] != scores.batch[-1] or k.shape[-3] != v.shape[-3] or k.shape[-3] == 0:
        return None
    return moves.view_as(layers.attention(q, k, v, scores.mask, scores.scale, blind), y.shape)


def _unrepeated(x: Node) -> Node | None:
    """(..., heads, keys, width), if `x` holds each of its heads several times in a row."""
    if x.op != "reshape" or x.inputs[0].op != "expand" or x.inputs[0].ndim != x.ndim + 1:
        return None
    spread, source = x.inputs[0].shape, moves.with_rank(x.inputs[0].inputs[0], x.ndim + 1)
    shape = moves.with_size(spread, x.ndim - 2)
    is_repeat = is_one(source.shape[-3]) and moves.with_size(source.shape, x.ndim - 2) == shape
    return (
        moves.view_as(source, shape) if is_repeat and (shape[:-3], shape[-2:]) == (x.shape[:-3], x.shape[-2:]) else None
    )


def _grouped(y: Node) -> Node | None:
    q, k, v, mask = y.inputs
    k, v = _unrepeated(k), _unrepeated(v)
    return y.replace([q, k, v, mask]) if k and v and k.shape[-3] == v.shape[-3] else None


_softmax, v = op("softmax").named("softmax"), var("v")
_rounded = (_softmax.alone | op("cast", _softmax.alone).where(lambda node: node.is_float)).alone
_weights = _rounded | op("reshape", _rounded).alone
_is_blind = op("eq", op("reduce", how="max").named("peak"), -math.inf)
_zero_if_blind = op("where", _is_blind, 0, _rounded).alone
_is_nan = op("not", op("eq", _softmax, _softmax))
_zero_if_nan = op("where", _is_nan, 0, _softmax.where(lambda node: node.uses == 3)).alone

ATTENTION = (
    Rule("attention found", op("matmul", _weights, v).named("y"), _attention),
    Rule(
        "attention found",
        op("matmul", _zero_if_nan | _zero_if_blind, v).named("y"),
        lambda **found: _attention(**found, blind=0.0),
    ),
    Rule("repeated heads shared", op("attention").named("y"), _grouped),
)
