"""The cross-entropy and its gradient."""

import numpy as np

from fastnorm._ops.loss.plan import plan_cross_entropy, plan_cross_entropy_backward
from fastnorm._plan.arguments import ArrayLike, as_floats, as_indices, integer
from fastnorm._plan.operation import operation

_forward = operation(plan_cross_entropy)
_backward = operation(plan_cross_entropy_backward)


def _checked(logits: ArrayLike, targets: ArrayLike, ignore_index: int) -> tuple[tuple[int], np.ndarray, np.ndarray]:
    """The options and both arrays. The targets' values are checked here, since a planner sees no data."""
    logits, targets = as_floats("logits", logits), as_indices("targets", targets)
    ignored = integer("ignore_index", ignore_index)
    if logits.ndim == 0:
        raise ValueError("logits is a scalar, expected at least one axis")
    classes = logits.shape[-1]
    unsigned = targets.view(np.uint64)  # in which a negative target is too large
    if targets.size and unsigned.max() >= classes:
        strays = targets[(unsigned >= classes) & (targets != ignored)]
        if strays.size:
            raise ValueError(
                f"targets holds {strays[0]}, expected one of the {classes} classes of logits or {ignore_index=}"
            )
    return (ignored if 0 <= ignored < classes else -1,), logits, targets


def cross_entropy(
    logits: ArrayLike, targets: ArrayLike, *, ignore_index: int = -100, out: np.ndarray | None = None
) -> np.ndarray:
    """Return each row's ``-log(softmax(logits)[target])``, without storing the probabilities.

    A loss near 0 keeps its relative accuracy. A logit of -inf rules its class out, and a row of them gives NaN.

    Parameters
    ----------
    logits : array_like
        Of shape ``(..., classes)``.
    targets : array_like
        Of shape ``(...)`` and any integer type. Each is a class or `ignore_index`, or `ValueError` is raised.
    ignore_index : int
        A row with this target has a loss of 0, whatever its logits.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `targets`' shape and `logits`' type.

    Examples
    --------
    >>> fn.cross_entropy([[0.0, 0.0], [5.0, 1.0]], [1, -100]).round(4)
    array([0.6931, 0.    ])
    """
    return _forward(*_checked(logits, targets, ignore_index), out)


def cross_entropy_backward(
    dy: ArrayLike, logits: ArrayLike, targets: ArrayLike, *, ignore_index: int = -100, out: np.ndarray | None = None
) -> np.ndarray:
    """Return the gradient of `cross_entropy`: ``dy * (softmax(logits) - one_hot(targets))``, or 0 in an ignored row.

    Parameters
    ----------
    dy : array_like
        The losses' gradient, which broadcasts to them: ``1 / targets.size`` for their mean.
    logits, targets, ignore_index
        As in the forward call.
    out : ndarray, optional
        Receives the gradient. Passing `logits` needs no further memory.

    Returns
    -------
    ndarray
        Of `logits`' shape and type.

    Examples
    --------
    >>> fn.cross_entropy_backward(1.0, [[0.0, 0.0]], [1])
    array([[ 0.5, -0.5]])
    """
    options, logits, targets = _checked(logits, targets, ignore_index)
    return _backward(options, dy, logits, targets, out)
