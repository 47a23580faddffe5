"""What ``torch.autocast`` does to the arguments of each registered operator: the same as to PyTorch's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastnorm.torch._bridge.host import FLOATS

_ELIGIBLE = FLOATS - {torch.float64}


def _cast(dtype: torch.dtype, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        [each.to(dtype) if isinstance(each, Tensor) and each.dtype in _ELIGIBLE else each for each in arguments]
    )


def lowered(*arguments: Any) -> tuple[Any, ...]:
    return _cast(torch.get_autocast_dtype("cpu"), arguments)


def _widened(*arguments: Any) -> tuple[Any, ...]:
    return _cast(torch.float32, arguments)


def _widened_in_3d(x: Tensor, size: list[int], *rest: Any) -> tuple[Any, ...]:
    return _widened(x, size, *rest) if len(size) == 3 else (x, size, *rest)


CASTS: dict[str, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys(["linear", "convolution", "attention"], lowered),
    **dict.fromkeys(["max_pool", "avg_pool"], _widened_in_3d),
    "cross_entropy": _widened,
}
