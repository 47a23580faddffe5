"""NumPy's calls. An operation that is not named here comes from `formulas`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..harness.timing import Call
from . import formulas


def __getattr__(op: str) -> Callable[..., Call]:
    return partial(partial, getattr(formulas, op), np)


def dropout(x: np.ndarray, p: float, rng: int) -> Call:
    generator = np.random.default_rng(rng)

    def call() -> tuple[np.ndarray, np.ndarray]:
        keep = generator.random(x.shape, np.float32) >= p
        return formulas.dropout_backward(np, x, keep, 1 / (1 - p)), keep

    return call


def matmul(a: np.ndarray, b: np.ndarray) -> Call:
    if a.itemsize > 2:
        return partial(np.matmul, a, b)
    # BLAS has no 16-bit product, and NumPy's own loop is far slower than two casts.
    return lambda: (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, **options: Any) -> Call:
    return partial(formulas.linear, np, x, weight.astype(x.dtype), bias, **options)


def linear_in_place(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, residual: np.ndarray) -> Call:
    product, total = linear(x, weight, bias), residual.copy()
    return lambda: np.add(total, product(), out=total)
