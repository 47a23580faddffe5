"""What a kernel borrows from PyTorch: its tensors' memory, their layouts and its threads."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from fastnorm._plan.operand import contiguous_strides
from fastnorm._runtime.openmp import runtime_of
from fastnorm._runtime.tensor_views import viewer
from fastnorm._runtime.threads import borrower

# Inductor's way to allocate, which goes round the dispatcher.
empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

FLOATS = {torch.float32, torch.float64, torch.float16, torch.bfloat16}
_NAMES = "float64", "float32", "float16", "int64", "int32", "uint8", "bool"
DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES} | {torch.bfloat16: np.dtype(ml_dtypes.bfloat16)}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes


def _openmp() -> int:
    return runtime_of(torch._C.__file__) if torch.backends.openmp.is_available() else 0


# PyTorch's workers spin after each of its operations, so ours would have to fight them for the cores.
on_torch_threads = borrower(_openmp, torch.get_num_threads)


def _first_views(*things: Any) -> Any:
    """Importing compiles nothing."""
    arrays.of = viewer(Tensor, torch.nn.Parameter, Tensor.is_neg)
    return arrays.of(*things)


arrays = SimpleNamespace(of=_first_views)  # `arrays.of(*things)` has a NumPy view in place of each tensor


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return contiguous_strides([max(size, 1) for size in shape])


def infer(
    shape: tuple[int, ...], dtype: torch.dtype, kernel: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Tensor:
    """Run an array function into a new tensor. Between kernels the caches are cold, so each step saved counts."""
    y: Tensor = empty_strided(shape, _strides(shape), dtype)
    on_torch_threads(kernel, *arguments, out=arrays.of(y)[0], **keywords)
    return y


def is_channels_last(x: Tensor) -> bool:
    strides = x.stride()
    if len(strides) not in CHANNELS_LAST or strides[1] != 1:
        return False
    return bool(strides[0] > 1 and strides[-2] >= strides[-1] >= x.shape[1])


def new_image(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    layout = CHANNELS_LAST[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def new_contiguous(like: Tensor) -> Tensor:
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def shape_only(x: Tensor) -> Tensor:
    """A stand-in for an input whose values no gradient needs, so that its memory is not kept."""
    return x.new_zeros(()).expand(x.shape)
