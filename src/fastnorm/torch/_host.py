"""What a kernel borrows from PyTorch: its tensors' memory, their layouts and its threads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastnorm._runtime.openmp import runtime_of
from fastnorm._runtime.tensor_views import viewer
from fastnorm._runtime.threads import borrowed_team, on_team

_Result = TypeVar("_Result")

FLOATS = {torch.float32, torch.float64, torch.float16, torch.bfloat16}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes


@functools.cache
def _openmp() -> int:
    return runtime_of(torch._C.__file__) if torch.backends.openmp.is_available() else 0


@functools.cache
def _viewer() -> Callable[..., Any]:
    return viewer(Tensor, Tensor.is_neg, Tensor._is_zerotensor)  # the memory of these does not hold their values


def as_arrays(*things: Any) -> tuple[Any, ...]:
    """With a NumPy view in place of each tensor."""
    arrays: tuple[Any, ...] = _viewer()(*things)
    if arrays is False:
        raise NotImplementedError("fastnorm's kernels read only dense tensors on the CPU")
    return arrays


def on_torch_threads(function: Callable[..., _Result], /, *arguments: Any, **keywords: Any) -> _Result:
    """PyTorch's workers spin after each of its operations, so ours would have to fight them for the cores."""
    return on_team(borrowed_team(_openmp(), torch.get_num_threads()), function, *arguments, **keywords)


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
