"""Calls of the sums, the means and broadcasting, for warm-up, the demo and the tests."""

from collections.abc import Iterator

import numpy as np

from fastnorm._ops.common.example import Demo, Example, data


def _paths() -> Iterator[Example]:
    cases = {  # the shape and the axes
        "all": ((7, 67), (0, 1)),
        "rows": ((7, 67), (1,)),
        "tiny rows": ((67, 11), (1,)),
        "large tiny rows": ((40001, 3), (1,)),
        "columns": ((37, 67), (0,)),
        "short inner": ((5, 67, 3), (1,)),
        "outer and inner": ((5, 7, 19), (0, 2)),
        "large all": ((515, 517), (0, 1)),
        "large rows": ((515, 517), (1,)),
        "large columns": ((515, 517), (0,)),
        "large short inner": ((90001, 3), (0,)),
    }
    for name, (shape, axes) in cases.items():
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        yield Example("sum", name, data(*shape), axes)
        yield Example("mean", name, data(*shape), axes, keepdims=True)
        yield Example("sum_backward", name, data(*kept), shape, axes)
        yield Example("mean_backward", name, data(*kept), shape, axes)
        yield Example("broadcast_to_backward", name, data(*shape), kept)
    yield Example("broadcast_to", "rows", data(1, 67), (7, 67))


def _sum_backward(dy: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray:
    return np.broadcast_to(dy, shape).copy()


def _mean_backward(dy: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray:
    return _sum_backward(dy / shape[axis], shape, axis)


def _demos() -> Iterator[Demo]:
    x, down, along = data(1024, 768), "1024 x 768, down columns", "1024 x 768, along rows"
    yield Demo("sum", down, x, 0, numpy=np.sum)
    yield Demo("mean", along, x, 1, numpy=np.mean)
    yield Demo("sum_backward", down, data(768), x.shape, 0, numpy=_sum_backward)
    yield Demo("mean_backward", along, data(1024, 1), x.shape, 1, numpy=_mean_backward)
    yield Demo("broadcast_to_backward", "1024 x 768 to 768", x, (768,), numpy=lambda dy, shape: dy.sum(0))


EXAMPLES = [*_paths(), *_demos()]
