"""Calls of softmax, for warm-up, the demo and the tests."""

import numpy as np

from fastnorm._ops.common.example import Demo, Example, WarmUpOnly, data


def plain_softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


EXAMPLES = [
    Example("softmax", "short", data(9, 3), batch=[0]),
    Example("softmax", "tails", data(7, 67), batch=[0]),
    Example("softmax", "long", data(3, 9001), batch=[0]),
    Example("softmax", "channels", data(3, 13, 35), 1, batch=[0]),
    Example("softmax", "large", data(515, 517), batch=[0]),
    Example("softmax", "large row", data(1, 70_001)),
    WarmUpOnly("softmax", "one row", data(1, 70_001)),
    Demo("softmax", "12 x 256 x 256", data(12, 256, 256), numpy=plain_softmax),
]
