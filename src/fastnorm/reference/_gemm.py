"""Twins of the matrix products."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnorm.reference._common import Array, affine, quiet, transposed, wide
from fastnorm.reference._elementwise import gelu, silu
from fastnorm.reference._reduce import broadcast_to_backward

__all__ = ["linear", "linear_backward", "matmul", "matmul_backward"]


class _Packed(Protocol):
    def unpack(self) -> NDArray[Any]: ...


@quiet
def matmul(a: ArrayLike, b: ArrayLike, /, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """``a @ b``, after swapping the last two axes of the operands that ask for it."""
    return transposed(wide(a), transpose_a) @ transposed(wide(b), transpose_b)


@quiet
def matmul_backward(
    dy: ArrayLike, a: ArrayLike, b: ArrayLike, *, transpose_a: bool = False, transpose_b: bool = False
) -> tuple[Array, Array]:
    """``(da, db)``, each summed over the axes along which its operand was broadcast."""
    dy, left, right = wide(dy), transposed(wide(a), transpose_a), transposed(wide(b), transpose_b)
    if right.ndim == 1:
        right, dy = right[:, None], dy[..., None]
    if left.ndim == 1:
        left, dy = left[None], dy[..., None, :]
    da = transposed(broadcast_to_backward(dy @ transposed(right), left.shape), transpose_a)
    db = transposed(broadcast_to_backward(transposed(left) @ dy, right.shape), transpose_b)
    return da.reshape(np.shape(a)), db.reshape(np.shape(b))


@quiet
def linear(
    x: ArrayLike,
    weight: ArrayLike | _Packed,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    residual: ArrayLike | None = None,
) -> Array:
    """``activation(x @ weight.T + bias) + residual``."""
    y = matmul(x, weight.unpack() if hasattr(weight, "unpack") else weight, transpose_b=True)
    y = affine(y, None, bias, [y.ndim - 1])
    y = activated(y, activation)
    return y if residual is None else y + wide(residual)


@quiet
def linear_backward(dy: ArrayLike, x: ArrayLike, weight: ArrayLike) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)`` of ``x @ weight.T + bias``."""
    dy = wide(dy)
    rows = tuple(range(dy.ndim - 1))
    return dy @ wide(weight), np.tensordot(dy, wide(x), (rows, rows)), dy.sum(rows)


def activated(y: Array, activation: str | None) -> Array:
    functions: dict[str | None, Callable[[Array], Array]] = {
        None: lambda y: y,
        "relu": lambda y: np.maximum(y, 0),
        "relu6": lambda y: np.clip(y, 0, 6),
        "leaky_relu": lambda y: np.where(y < 0, 0.01 * y, y),
        "gelu": gelu,
        "gelu_tanh": lambda y: gelu(y, approximate="tanh"),
        "silu": silu,
    }
    return functions[activation](y)
