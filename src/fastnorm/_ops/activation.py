"""Softmax and the elementwise activations."""

from typing import Any

import numpy as np

from fastnorm._kernels import softmax as kernels
from fastnorm._ops.inputs import ArrayLike, Axes, axes_of, integers
from fastnorm._ops.lines import Layout
from fastnorm._ops.operand import Operand
from fastnorm._ops.operation import operation
from fastnorm._ops.plan import Plan
from fastnorm._ops.steps import check_like, map_elements
from fastnorm._runtime import target

_CYCLES = 1.5  # for each element


def _plan_softmax(plan: Plan, x: Operand, out: Operand | None = None, *, axis: Any) -> Operand:
    layout = Layout(plan, x, axes_of(axis, x.ndim))
    y = plan.result("out", out, x.shape, x.element)
    if x.size:
        source, dense = layout.input(x), layout.output(y, x)
        layout.prefetched_bytes = target.L2_BYTES  # the exponential leaves time to read from that cache
        job = kernels.Softmax(layout.grid, source, dense)
        plan.run(kernels.softmax, job, layout.units, layout.cycles(_CYCLES), layout.scratch)
    return y


def _plan_activation(plan: Plan, x: Operand, out: Operand | None = None, *, formula: str) -> Operand:
    y = plan.result("out", out, x.shape, x.element)
    map_elements(plan, formula, [x], y, _CYCLES)
    return y


def _plan_swiglu(plan: Plan, gate: Operand, up: Operand, out: Operand | None = None) -> Operand:
    check_like(gate, up=up)
    y = plan.result("out", out, gate.shape, gate.element)
    map_elements(plan, "swiglu", [gate, up], y, _CYCLES)
    return y


_softmax = operation(_plan_softmax)
_activation = operation(_plan_activation)
_swiglu = operation(_plan_swiglu)


def softmax(x: ArrayLike, axis: Axes = -1, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return ``exp(x) / sum(exp(x))`` along an axis, without overflow. A row that is all -inf gives zeros.

    Parameters
    ----------
    x : array_like
    axis : int or sequence of int
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s shape and type.

    Examples
    --------
    >>> fn.softmax([1000.0, 1000.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    return _softmax((integers("axis", axis),), x, out)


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
    return _activation(("gelu" if approximate == "none" else "gelu_tanh",), x, out)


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
    return _activation(("silu",), x, out)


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
