"""Functions that make a tensor, or convert one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastnorm._graph import moves
from fastnorm._graph.ir import FLOAT64, INT64, Node, require
from fastnorm._graph.sizes import is_static
from fastnorm.torch._capture.operators.call import Call, Table, integer, listed
from fastnorm.torch._capture.weights import view_of


def filled(at: Call, shape: Any, value: Any) -> Node:
    return moves.expand(moves.view_as(at.node(value), ()), shape)


def _sized(value: float) -> Callable[..., Node]:
    return lambda at, *sizes, size=None, **_: filled(at, listed(sizes, size), value)


def _new(value: float) -> Callable[..., Node]:
    return lambda at, x, *sizes, size=None, **_: filled(at, listed(sizes, size), value)


def _arange(at: Call, *bounds: Any, start: Any = 0, end: Any = None, step: Any = 1, **_: Any) -> Node:
    given = bounds if len(bounds) + (end is not None) > 1 else (start, *bounds)
    start, end, step = map(integer, (*given, *(start, end, step)[len(given) :]))
    working: np.dtype
    if any(isinstance(each, float) for each in (start, end, step)):
        count, working = math.ceil((float(end) - float(start)) / float(step)), FLOAT64
    else:
        count, working = end - start if step == 1 else -((start - end) // step), INT64
    if count < 0:
        raise ValueError("the range runs backwards")
    return moves.iota(at.graph, count).cast(working) * step + start


def _tensor(at: Call, data: Any, *_: Any, **__: Any) -> Node:
    if isinstance(data, Node):
        return data
    if isinstance(data, (list, tuple)) and any(not isinstance(each, (int, float)) for each in data):
        return moves.stack([at.node(_tensor(at, each)) for each in data], 0)
    return at.graph.constant(np.array(data, at.dtype)) if is_static(data) else at.graph.sizes(data)


def _as_it_is(at: Call, *args: Any, **kwargs: Any) -> Node:
    """For a function of plain numbers."""
    for each in (*args, *kwargs.values()):
        require(not isinstance(each, Node), "it depends on data")
        is_static(each) or int(each)
    return at.graph.constant(view_of(at.real).copy())


def _to(at: Call, x: Node, *given: Any, copy: bool = False, memory_format: Any = None, **_: Any) -> Node:
    is_plain = memory_format in (None, torch.preserve_format)
    at.is_view = not is_plain and not copy and x.dtype == at.dtype
    return x


OPERATORS: Table = {
    "zeros empty": _sized(0),
    "ones": _sized(1),
    "new_zeros new_empty": _new(0),
    "new_ones": _new(1),
    "full": lambda at, size, fill_value, **_: filled(at, listed([size]), fill_value),
    "new_full": lambda at, x, size, fill_value, **_: filled(at, listed([size]), fill_value),
    "zeros_like empty_like zero": lambda at, x, **_: filled(at, x.shape, 0),
    "ones_like": lambda at, x, **_: filled(at, x.shape, 1),
    "full_like fill": lambda at, x, fill_value, **_: filled(at, x.shape, fill_value),
    "arange": _arange,
    "tensor scalar_tensor": _tensor,
    "as_tensor": lambda at, data, *args, **kwargs: _tensor(at, data),
    "new_tensor": lambda at, x, data, **_: _tensor(at, data),
    "linspace eye hann_window": _as_it_is,
    "to": _to,
    "type type_as float double half bfloat16 long int bool byte cpu clone": lambda at, x, *_, **__: x,
    "copy": lambda at, x, source, non_blocking=False: moves.expand(at.node(source), x.shape),
}
