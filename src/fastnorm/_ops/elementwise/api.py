"""The elementwise activations, their gradients, and the error function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnorm._ops.elementwise import formulas
from fastnorm._ops.elementwise.plan import plan_activation, plan_activation_backward, plan_swiglu, plan_swiglu_backward
from fastnorm._plan.arguments import ArrayLike, Outs, needs_of, outs_of
from fastnorm._plan.operation import operation
from fastnorm._simd import math

_activation = operation(plan_activation)
_activation_backward = operation(plan_activation_backward)
_swiglu = operation(plan_swiglu)
_swiglu_backward = operation(plan_swiglu_backward)

_BOTH = (True, True)


def _is_exact(approximate: str) -> bool:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}, expected 'none' or 'tanh'")
    return approximate == "none"


def erf(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return the error function, to a few ulp, near zero too.

    Parameters
    ----------
    x : array_like
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s shape and type.

    Examples
    --------
    >>> fn.erf([0.5, -np.inf]).round(4)
    array([ 0.5205, -1.    ])
    """
    return _activation((math.erf,), x, out)


def gelu(x: ArrayLike, *, approximate: str = "none", out: np.ndarray | None = None) -> np.ndarray:
    """Return ``x * Phi(x)``, where ``Phi`` is the normal distribution function.

    Parameters
    ----------
    x : array_like
    approximate : {"none", "tanh"}
        "tanh" asks for the approximation that GPT-2 was trained with.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s shape and type.

    Examples
    --------
    >>> fn.gelu([-1.0, 1.0]).round(4)
    array([-0.1587,  0.8413])
    """
    return _activation((math.gelu if _is_exact(approximate) else math.gelu_tanh,), x, out)


def gelu_backward(
    dy: ArrayLike, x: ArrayLike, *, approximate: str = "none", out: np.ndarray | None = None
) -> np.ndarray:
    """Return the gradient of `gelu`. The slope is 0 at -inf and 1 at inf.

    Parameters
    ----------
    dy : array_like
        The result's gradient.
    x, approximate
        As in the forward call.
    out : ndarray, optional
        Receives the gradient.

    Returns
    -------
    ndarray
        Of `x`'s shape and type.

    Examples
    --------
    >>> fn.gelu_backward([2.0, 2.0], [0.0, 1.0]).round(4)
    array([1.    , 2.1666])
    """
    formula = formulas.gelu_backward if _is_exact(approximate) else formulas.gelu_tanh_backward
    return _activation_backward((formula,), dy, x, out)


def silu(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return ``x * sigmoid(x)``.

    Parameters
    ----------
    x : array_like
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s shape and type.

    Examples
    --------
    >>> fn.silu([-1.0, 1.0]).round(4)
    array([-0.2689,  0.7311])
    """
    return _activation((math.silu,), x, out)


def silu_backward(dy: ArrayLike, x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return the gradient of `silu`. The slope is 0 at -inf and 1 at inf.

    Parameters
    ----------
    dy : array_like
        The result's gradient.
    x : array_like
        As in the forward call.
    out : ndarray, optional
        Receives the gradient.

    Returns
    -------
    ndarray
        Of `x`'s shape and type.

    Examples
    --------
    >>> fn.silu_backward([2.0, 2.0], [0.0, 1.0]).round(4)
    array([1.    , 1.8553])
    """
    return _activation_backward((formulas.silu_backward,), dy, x, out)


def swiglu(gate: ArrayLike, up: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return ``silu(gate) * up``.

    Parameters
    ----------
    gate, up : array_like
        Of one shape; often the two halves of one `linear`.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `gate`'s shape and type.

    Examples
    --------
    >>> fn.swiglu([0.0, 1.0], [5.0, 2.0]).round(4)
    array([0.    , 1.4621])
    """
    return _swiglu((), gate, up, out)


def swiglu_backward(
    dy: ArrayLike, gate: ArrayLike, up: ArrayLike, *, needs: Sequence[bool] = _BOTH, out: Outs = None
) -> tuple[Any, Any]:
    """Return the gradients of `swiglu`, in one pass.

    Parameters
    ----------
    dy : array_like
        The result's gradient.
    gate, up : array_like
        As in the forward call.
    needs : sequence of bool
        Which gradients to compute; the other is None.
    out : tuple of ndarray or None, optional
        Receive the gradients; None means "allocate".

    Returns
    -------
    dgate, dup : ndarray
        Each of its input's shape and type.

    Examples
    --------
    >>> fn.swiglu_backward([1.0], [0.0], [5.0])
    (array([2.5]), array([0.]))
    """
    return _swiglu_backward((needs if needs is _BOTH else needs_of(needs, 2),), dy, gate, up, *outs_of(out, 2))
