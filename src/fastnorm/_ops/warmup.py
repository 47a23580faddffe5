"""Compiling ahead of time, by small calls that between them reach every kernel of an operation."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastnorm._ops.attention.api import attention, rope
from fastnorm._ops.common.copy_plan import copy, zero
from fastnorm._ops.common.split_plan import SplitSum
from fastnorm._ops.conv.api import conv3d, conv3d_backward, conv_transpose3d, conv_transpose3d_backward
from fastnorm._ops.dropout.api import dropout, dropout_backward
from fastnorm._ops.elementwise.api import gelu, silu, swiglu
from fastnorm._ops.gemm.api import linear, matmul, matmul_backward
from fastnorm._ops.gemm.packed_weight import pack_weight
from fastnorm._ops.norm.api import (
    add_layer_norm,
    add_rms_norm,
    deep_norm,
    deep_norm_backward,
    group_norm,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from fastnorm._ops.reduce.api import mean, sum
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._ops.softmax.api import softmax
from fastnorm._plan.operand import Operand
from fastnorm._plan.operation import operation
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input, Output
from fastnorm._simd.element import FLOAT64, FLOATS

Ones = Callable[..., np.ndarray]  # makes an array of one type from its sizes
Calls = Callable[[Ones, Ones], Any]  # given the data's type and the weights'

_LONG = 300  # of a row that is too long for a band
_STEPS_SHAPE = 512, 32  # whose columns, rows and whole each take another kernel to sum
# Rows, depth and columns for the small, the blocked and the dot-product path.
_PRODUCTS = (4, 4, 4), (16, _LONG, 20), (2, _LONG, 20)


def _norm(function: Callable[..., Any], arrays: int, **options: Any) -> Calls:
    """Over columns, a long row and a band."""
    layouts = ((2, 2), 0), ((2, _LONG), 1), ((2, 2), 1)
    return lambda x, w: [function(*[x(*shape)] * arrays, axis=axis, **options) for shape, axis in layouts]


def _norm_backward(function: Callable[..., Any], arrays: int, **options: Any) -> Calls:
    # With one statistic given, the forward kernel measures the other.
    return lambda x, w: [_norm(function, arrays, rstd=x(2), **options)(x, w)]


def _matmul(x: Ones, w: Ones) -> None:
    for rows, depth, columns in (*_PRODUCTS, (16, _LONG, 1), (2, 4, 1)):
        matmul(x(rows, depth), w(depth, columns))
        matmul(x(rows, depth), w(columns, depth).T)


def _matmul_backward(x: Ones, w: Ones) -> None:
    orders = {order for sizes in _PRODUCTS for order in itertools.permutations(sizes)}
    for (rows, depth, columns), a_transposed, b_transposed in itertools.product(orders, (False, True), (False, True)):
        a, b = (
            x(depth, rows) if a_transposed else x(rows, depth),
            w(columns, depth) if b_transposed else w(depth, columns),
        )
        options: dict[str, Any] = {"transpose_a": a_transposed, "transpose_b": b_transposed}
        dy = matmul(a, b, **options)
        for layout in dy, np.asfortranarray(dy):
            matmul_backward(layout, a, b, **options)


def _linear(x: Ones, w: Ones) -> None:
    for weight in w(2, _LONG), w(_LONG, 2).T, pack_weight(w(2, _LONG)):
        for rows in 2, 16:
            linear(x(rows, _LONG), weight)


def _attention(x: Ones, w: Ones) -> None:
    for queries, mask, keys in itertools.product((1, 8), (None, w(2)), (x(2, 2), w(2, 2))):
        attention(x(queries, 2), keys, keys, mask=mask)


def _dropout_backward(x: Ones, w: Ones) -> None:
    for mask in np.ones(16, np.bool_), np.ones(4, np.uint8)[::2]:
        dropout_backward(x(16), mask, 2)


def _convolution(function: Callable[..., Any], arrays: int) -> Calls:
    """Direct, and by Winograd's method."""
    return lambda x, w: [function(*[x(32, 8, 8, 8)] * arrays, w(32, 32, k, k, k), padding=k // 2) for k in (1, 3)]


def _nothing(x: Ones, w: Ones) -> None:
    """The shared steps are all that it runs, if anything."""


_CALLS: dict[str, Calls] = {
    "layer_norm": _norm(layer_norm, 1),
    "rms_norm": _norm(rms_norm, 1),
    "deep_norm": _norm(deep_norm, 2, alpha=1),
    "layer_norm_backward": _norm_backward(layer_norm_backward, 2),
    "rms_norm_backward": _norm_backward(rms_norm_backward, 2),
    "deep_norm_backward": _norm_backward(deep_norm_backward, 3, alpha=1),
    "add_layer_norm": lambda x, w: [add_layer_norm(x(size), w(size)) for size in (2, _LONG)],
    "add_rms_norm": lambda x, w: [add_rms_norm(x(size), w(size)) for size in (2, _LONG)],
    "group_norm": lambda x, w: group_norm(x(1, 2), 1),
    "matmul": _matmul,
    "matmul_backward": _matmul_backward,
    "linear": _linear,
    "conv_transpose3d": _convolution(conv_transpose3d, 1),
    "conv_transpose3d_backward": _convolution(conv_transpose3d_backward, 2),
    "conv3d": _convolution(conv3d, 1),
    "conv3d_backward": _convolution(conv3d_backward, 2),
    "dropout": lambda x, w: dropout(x(2)),
    "dropout_backward": _dropout_backward,
    "sum": lambda x, w: sum(x(2)),
    "mean": lambda x, w: mean(x(2)),
    "softmax": _norm(softmax, 1),
    "gelu": lambda x, w: [gelu(x(2), approximate=name) for name in ("none", "tanh")],
    "silu": lambda x, w: silu(x(2)),
    "swiglu": lambda x, w: swiglu(x(2), x(2)),
    "rope": lambda x, w: rope(x(2), w(1), w(1)),
    "attention": _attention,
    **dict.fromkeys(["sum_backward", "mean_backward", "broadcast_to", "broadcast_to_backward"], _nothing),
    **dict.fromkeys(["pack_mask", "unpack_mask", "pack_weight"], _nothing),
}


def _plan_shared_steps(plan: Plan, source: Input, out: Output, *, with_sums: bool) -> Operand:
    """Any operation may copy between types for an odd layout, and most gradients end in a sum."""
    assert out is not None
    copy(plan, source, out)
    copy(plan, source.view(source.shape[::-1]).swap_last(), out)
    for axes in ([0], [1], [0, 1]) if with_sums else ():
        sum_into(plan, source, axes, out)
    if with_sums and source.element is source.element.wide:
        split = SplitSum(plan, 2, 2)
        zero(plan, split.partials(out, source.element))
        split.merge()
    return out


_shared_steps = operation(_plan_shared_steps)


def _float_type(name: Any) -> np.dtype:
    try:
        if (dtype := np.dtype(name)) in FLOATS:
            return dtype
    except TypeError:
        pass
    raise ValueError(f"dtypes holds {name!r}, expected float32, float64, float16 or bfloat16")


def _ones(dtype: np.dtype) -> Ones:
    return lambda *shape: np.ones(shape, dtype)


def warmup(ops: str | Iterable[str] | None = None, dtypes: Any = ("float32",)) -> None:
    """Compile kernels, or load them from the disk cache, so that no later call of any shape or layout does.

    Parameters
    ----------
    ops : sequence of str, optional
        Names of functions; all by default.
    dtypes : sequence of str or numpy.dtype
        Each is prepared as the type of the data, with each as the type of the weights.

    Examples
    --------
    >>> fn.warmup(["silu"])
    """
    names = list(_CALLS) if ops is None else [ops] if isinstance(ops, str) else list(ops)
    if unknown := [name for name in names if name not in _CALLS]:
        raise ValueError(f"ops holds {unknown}, expected names among {sorted(_CALLS)}")
    types = [_float_type(name) for name in ([dtypes] if isinstance(dtypes, (str, type, np.dtype)) else dtypes)]
    for name, data, weights in itertools.product(names, types, types):
        _CALLS[name](_ones(data), _ones(weights))
    with_sums = any(name in ("sum", "mean", "matmul") or name.endswith("_backward") for name in names)
    passing = {*types, *(FLOATS[dtype].wide.dtype for dtype in types), FLOAT64.dtype} if names and types else ()
    for source, out in itertools.product(passing, repeat=2):
        _shared_steps((with_sums,), np.ones(_STEPS_SHAPE, source), np.empty(_STEPS_SHAPE, out))
