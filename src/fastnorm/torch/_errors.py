"""Errors of calls that both libraries refuse. fastnorm's callers catch the first base, and PyTorch's the second."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastnorm._plan.arguments import UnsupportedTypeError
from fastnorm.torch._host import FLOATS


class InvalidCallError(ValueError, RuntimeError):
    """A wrong shape or option, or tensors on several devices."""


class InvalidTypeError(UnsupportedTypeError, NotImplementedError):
    """A kind of tensor that neither serves."""


def _is_unserved(x: Tensor) -> bool:
    return x.layout is not torch.strided or x.is_complex() or (x.is_floating_point() and x.dtype not in FLOATS)


def for_either_caller(complaint: Any, error: Exception, arguments: Sequence[Any]) -> Exception | None:
    """What to raise in place of PyTorch's `error`, if anything. `complaint` is the `args` of our ValueError, if any."""
    if complaint:
        return InvalidCallError(*complaint)
    if type(error) not in (RuntimeError, NotImplementedError):  # running out of memory keeps its class
        return None
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if len({each.device for each in tensors}) > 1:
        return InvalidCallError(*error.args)
    return InvalidTypeError(*error.args) if any(map(_is_unserved, tensors)) else None
