"""Rotary position embedding."""

import numpy as np

from fastnorm._kernels.rope import Rope, rotate
from fastnorm._ops.inputs import ArrayLike
from fastnorm._ops.operand import Operand
from fastnorm._ops.operation import operation
from fastnorm._ops.plan import Plan, memory_cycles
from fastnorm._ops.steps import gather_bytes

_CYCLES_PER_ROW = 40


def _plan(
    plan: Plan, x: Operand, cos: Operand, sin: Operand, out: Operand | None = None, *, interleaved: bool
) -> Operand:
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"x has shape {x.shape}, expected (..., T, E) with an even E")
    pairs = x.shape[-1] // 2
    angles = (*x.shape[:-1], pairs)
    for name, table in ("cos", cos), ("sin", sin):
        if not table.broadcasts_to(angles):
            raise ValueError(f"{name} has shape {table.shape}, expected one that broadcasts to {angles}")
    y = plan.result("out", out, x.shape, x.element)
    if x.size:
        dense = y if y.step(-1) == 1 and not y.is_contiguous else plan.dense(y, x)
        cosines, sines = (table.broadcast_to(angles).rows(-1) for table in (cos, sin))
        job = Rope(x.rows(-1), cosines, sines, pairs, int(interleaved), dense, dense.walk(0, -1))
        rows, scratch = x.size // x.shape[-1], gather_bytes([job.x], 2 * pairs) + gather_bytes([cosines, sines], pairs)
        plan.run(rotate, job, rows, memory_cycles(2 * x.nbytes) + rows * _CYCLES_PER_ROW, scratch)
    return y


_rope = operation(_plan)


def rope(
    x: ArrayLike, cos: ArrayLike, sin: ArrayLike, *, interleaved: bool = False, out: np.ndarray | None = None
) -> np.ndarray:
    """Rotate pairs of features: ``(a, b)`` becomes ``(a cos - b sin, b cos + a sin)``.

    Parameters
    ----------
    x : array_like
        Of shape ``(..., T, E)``, with an even ``E``.
    cos, sin : array_like
        Broadcast to ``(..., T, E / 2)``.
    interleaved : bool
        Pair neighbouring features, instead of the two halves.
    out : ndarray, optional
        Receives the result; it may be a slice of a key cache.

    Returns
    -------
    ndarray
        Of `x`'s shape and type.

    Examples
    --------
    >>> fn.rope([[1.0, 2.0]], [[0.0]], [[1.0]])
    array([[-2.,  1.]])
    """
    return _rope((bool(interleaved),), x, cos, sin, out)
