"""What an entry of the table may ask about its call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fastnorm._graph.ir import Graph, Node, require
from fastnorm._plan.size import value_of
from fastnorm.torch._bridge.host import DTYPES
from fastnorm.torch._capture.sizes import Int
from fastnorm.torch._capture.weights import Constants

Table: TypeAlias = dict[str, Callable[..., Any]]  # by one name or several


def dtype_of(dtype: torch.dtype) -> np.dtype:
    require(dtype in DTYPES, f"no kernel takes {dtype}")
    return DTYPES[dtype]


class Call:
    def __init__(self, graph: Graph, constants: Constants, args: Sequence[Any], real: Any) -> None:
        self.graph, self.constants, self._args = graph, constants, args
        first = real if isinstance(real, Tensor) else real[0]
        self.dtype = dtype_of(first.dtype)  # of the real result
        self.is_view = True  # cleared by an entry that makes a view only for some arguments
        self.real: Any = real

    def forget_tensors(self) -> None:
        self.real = self._args = ()

    def common_type(self) -> np.dtype:
        """To which PyTorch promotes the first two operands."""
        return dtype_of(torch.result_type(*(value_of(x.size) if type(x) is Int else x for x in self._args[:2])))

    def operand(self, x: Any, dtype: np.dtype | None = None) -> Any:
        """In the result's type. A number stays one, and so keeps its digits."""
        return x.cast(dtype or self.dtype) if isinstance(x, Node) else x

    def node(self, x: Any, dtype: np.dtype | None = None) -> Node:
        return x.cast(dtype or self.dtype) if isinstance(x, Node) else self.graph.scalar(x, dtype or self.dtype)


def listed(given: Sequence[Any], keyword: Any = None) -> list[Any]:
    """Sizes that are given one by one, as one sequence, or by a keyword."""
    sizes = (
        keyword
        if keyword is not None
        else given[0]
        if len(given) == 1 and isinstance(given[0], (list, tuple))
        else given
    )
    return list(map(integer, sizes if isinstance(sizes, (list, tuple)) else [sizes]))


def integer(number: Any) -> Any:
    """PyTorch takes a tensor of one element for an int."""
    if isinstance(number, Node):
        require(number.number is not None, "a size depends on data")
        return number.number
    return number
