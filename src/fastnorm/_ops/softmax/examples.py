"""Calls of softmax and its gradient, for warm-up, the demo and the tests."""

from collections.abc import Iterator

import numpy as np

from fastnorm._ops.common.example import Demo, Example, WarmUpOnly, data


def plain_softmax(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    y: np.ndarray = np.subtract(x, x.max(-1, keepdims=True), out=out)
    np.exp(y, out=y)
    y *= 1 / y.sum(-1, keepdims=True)
    return y


def plain_softmax_backward(dy: np.ndarray, y: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    dx: np.ndarray = np.subtract(dy, np.vecdot(dy, y)[..., None], out=out)
    dx *= y
    return dx


def _gradients() -> Iterator[Example]:
    for name, shape in {"short": (9, 3), "tails": (7, 67), "long": (3, 9001), "large": (515, 517)}.items():
        yield Example("softmax_backward", name, data(*shape), data(*shape), batch=[0, 1])
    planes, row, scores = data(3, 13, 35), data(1, 150_001), data(12, 256, 256)
    yield Example("softmax_backward", "channels", planes, planes, 1, batch=[0, 1])
    yield Example("softmax_backward", "large row", row, row)
    yield WarmUpOnly("softmax_backward", "one row", row, row)
    yield Demo("softmax_backward", "12 x 256 x 256", scores, scores, numpy=plain_softmax_backward)


EXAMPLES = [
    Example("softmax", "short", data(9, 3), batch=[0]),
    Example("softmax", "tails", data(7, 67), batch=[0]),
    Example("softmax", "long", data(3, 9001), batch=[0]),
    Example("softmax", "channels", data(3, 13, 35), 1, batch=[0]),
    Example("softmax", "large", data(515, 517), batch=[0]),
    Example("softmax", "large row", data(1, 70_001)),
    WarmUpOnly("softmax", "one row", data(1, 70_001)),
    Demo("softmax", "12 x 256 x 256", data(12, 256, 256), numpy=plain_softmax),
    *_gradients(),
]
