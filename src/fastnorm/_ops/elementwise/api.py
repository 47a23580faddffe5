"""The elementwise activations."""

import numpy as np

from fastnorm._ops.elementwise.plan import plan_activation, plan_swiglu
from fastnorm._plan.arguments import ArrayLike
from fastnorm._plan.operation import operation
from fastnorm._simd import math

_activation = operation(plan_activation)
_swiglu = operation(plan_swiglu)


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
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}, expected 'none' or 'tanh'")
    return _activation((math.gelu if approximate == "none" else math.gelu_tanh,), x, out)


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
