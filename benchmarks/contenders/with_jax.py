"""JAX's calls, each compiled whole. An operation that is not named here comes from `formulas`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..harness.timing import Call
from . import formulas

jax.config.update("jax_enable_x64", True)


def _compiled(function: Callable[..., Any], *args: Any, **options: Any) -> Call:
    """Trace the array arguments, and make constants of the rest."""
    named = dict(enumerate(args)) | options
    arrays = {key: jax.device_put(value) for key, value in named.items() if isinstance(value, np.ndarray)}

    @jax.jit
    def traced(*tracers: jax.Array) -> Any:
        values = named | dict(zip(arrays, tracers, strict=True))
        return function(*(values[i] for i in range(len(args))), **{key: values[key] for key in options})

    inputs = tuple(arrays.values())
    return lambda: jax.block_until_ready(traced(*inputs))


def __getattr__(op: str) -> Callable[..., Call]:
    return partial(_compiled, partial(getattr(formulas, op), jnp))


def _gradients(formula: Callable[..., Any], dy: np.ndarray, *inputs: np.ndarray, **options: Any) -> Call:
    return _compiled(lambda g, *xs: jax.vjp(partial(formula, jnp, **options), *xs)[1](g), dy, *inputs)


def layer_norm_backward(dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> Call:
    return _gradients(formulas.layer_norm, dy, x, weight, np.zeros_like(weight))


def rms_norm_backward(dy: np.ndarray, x: np.ndarray, weight: np.ndarray, needs: tuple[bool, ...]) -> Call:
    return _gradients(formulas.rms_norm, dy, x, weight)


def deep_norm_backward(dy: np.ndarray, x: np.ndarray, gx: np.ndarray, weight: np.ndarray, **options: float) -> Call:
    return _gradients(formulas.deep_norm, dy, x, gx, weight, np.zeros_like(weight), **options)


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, **options: Any) -> Call:
    return _compiled(partial(formulas.linear, jnp), x, weight.astype(x.dtype), bias, **options)


gelu = partial(_compiled, partial(jax.nn.gelu, approximate=False))
