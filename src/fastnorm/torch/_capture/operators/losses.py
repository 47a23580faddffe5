"""Losses, which a model computes when it is given labels."""

from collections.abc import Callable

from fastnorm._graph import composites, layers, moves
from fastnorm._graph.composites import where, widened
from fastnorm._graph.ir import Node, require
from fastnorm.torch._capture.operators.call import Call, Table

_NONE, _MEAN = 0, 1  # PyTorch's codes of a reduction; the third is a sum


def _reduced(losses: Node, reduction: int) -> Node:
    how = "mean" if reduction == _MEAN else "add"
    return losses if reduction == _NONE else layers.reduce(losses, how, range(losses.ndim), keepdims=False)


def _log_likelihood(
    at: Call, x: Node, target: Node, weight: Node | None, reduction: int, ignore_index: int, smoothing: float = 0.0
) -> Node:
    require(not target.is_float and not smoothing, "its targets are probabilities")
    axis = min(x.ndim - 1, 1)
    if target.shape != moves.with_size(x.shape, axis):
        raise ValueError("the targets do not fit")
    is_ignored = target.apply("eq", ignore_index)
    classes = where(is_ignored, 0, target)
    picked = moves.gather(widened(x), moves.indices_along(moves.unsqueeze(classes, axis), axis), wraps=False)
    shares = widened(moves.gather(weight, [classes], wraps=False)) if weight else at.node(1, picked.dtype)
    losses = where(is_ignored, 0, -moves.squeeze(picked, [axis]) * shares)
    if reduction != _MEAN:
        return _reduced(losses, reduction)
    total, count = (
        layers.reduce(each, "add", range(each.ndim), False) for each in (losses, where(is_ignored, 0, shares))
    )
    return total / count


def _distance(of_error: Callable[[Node], Node]) -> Callable[..., Node]:
    def translate(at: Call, x: Node, target: Node, reduction: int) -> Node:
        return _reduced(of_error(widened(at.node(x)) - widened(at.node(target))), reduction)

    return translate


def _logistic(at: Call, x: Node, target: Node, weight: Node | None, pos_weight: Node | None, reduction: int) -> Node:
    x, target = widened(at.node(x)), widened(at.node(target))
    surprise = (-x).apply("softplus")
    if pos_weight:
        surprise = surprise * ((pos_weight.cast(x.dtype) - 1) * target + 1)
    return _reduced(composites.affine((1 - target) * x + surprise, weight, None), reduction)


OPERATORS: Table = {
    "nll_loss_nd": _log_likelihood,
    "cross_entropy_loss": lambda at, x, *rest: _log_likelihood(
        at, composites.log_softmax(x, [min(x.ndim - 1, 1)]), *rest
    ),
    "mse_loss": _distance(lambda error: error * error),
    "l1_loss": _distance(abs),
    "binary_cross_entropy_with_logits": _logistic,
}
