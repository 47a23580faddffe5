"""Calls of the losses, for warm-up, the demo and the tests."""

from collections.abc import Iterator

import numpy as np

from fastnorm._ops.common.example import Demo, Drawn, Example, WarmUpOnly, data


def _targets(rows: int, classes: int) -> Drawn:
    return Drawn((rows,), np.dtype(np.int64), lambda rng, size, _: rng.integers(classes, size=size))


def _paths() -> Iterator[Example]:
    shapes = {"short": (9, 3), "tails": (7, 67), "long": (3, 9001), "large": (515, 517), "large row": (1, 70_001)}
    for name, (rows, classes) in shapes.items():
        arrays = data(rows, classes), _targets(rows, classes)
        yield Example("cross_entropy", name, *arrays, ignore_index=1, batch=[0, 1])
        yield Example("cross_entropy_backward", name, data(rows), *arrays, ignore_index=1, batch=[0, 1, 2])
    row = data(1, 70_001), _targets(1, 70_001)
    yield WarmUpOnly("cross_entropy", "one row", *row)
    yield WarmUpOnly("cross_entropy_backward", "one row", data(1), *row)


def _loss(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    chosen = shifted[np.arange(len(targets)), targets]
    return np.log(np.exp(shifted, out=shifted).sum(-1)) - chosen


def _gradient(dy: np.ndarray, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    dlogits = logits - logits.max(-1, keepdims=True)
    np.exp(dlogits, out=dlogits)
    dlogits *= (dy / dlogits.sum(-1))[:, None]
    dlogits[np.arange(len(targets)), targets] -= dy
    return dlogits


def _demos() -> Iterator[Demo]:
    title, arrays = "128 x 8192", (data(128, 8192), _targets(128, 8192))
    yield Demo("cross_entropy", title, *arrays, numpy=_loss)
    yield Demo("cross_entropy_backward", title, data(128), *arrays, numpy=_gradient)


EXAMPLES = [*_paths(), *_demos()]
