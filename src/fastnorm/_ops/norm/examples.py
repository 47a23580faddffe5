"""Calls of the norms, for warm-up, the demo and the tests."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fastnorm._ops.common.example import BFLOAT16, FLOAT32, Demo, Example, WarmUpOnly, data, statistics, weights


def _paths() -> Iterator[Example]:
    cases = {  # the shape of x, the axis, the shape of the weight
        "rows": ((7, 67), -1, (67,)),
        "short rows": ((37, 5), -1, (5,)),
        "long rows": ((3, 9001), -1, (9001,)),
        "two axes": ((5, 3, 11), (1, 2), (3, 11)),
        "channels": ((3, 13, 5, 7), 1, (13,)),
        "scattered axes": ((3, 5, 4, 7), (1, 3), (5, 7)),
        "large": ((515, 517), -1, (517,)),
        "large channels": ((3, 35, 51, 53), 1, (35,)),
    }
    for name, (shape, axis, size) in cases.items():
        x, w = data(*shape), weights(*size)
        warms = name in ("short rows", "long rows", "channels")  # a band, a row and columns
        options: dict[str, Any] = {"axis": axis, "warms": warms}
        yield Example("layer_norm", name, x, w, w, **options, return_stats=True, batch=[0])
        yield Example("rms_norm", name, x, w, **options, return_stats=True, batch=[0])
        yield Example("deep_norm", name, x, x, w, w, alpha=1.5, **options, batch=[0, 1])
        yield Example("layer_norm_backward", name, x, x, w, **options, batch=[0, 1])
        yield Example("rms_norm_backward", name, x, x, w, **options, batch=[0, 1])
        yield Example("deep_norm_backward", name, x, x, x, w, alpha=1.5, **options, batch=[0, 1, 2])
        if axis == -1:
            yield Example("add_layer_norm", name, x, weights(*shape), w, w, warms=warms, batch=[0, 1])
            yield Example("add_rms_norm", name, x, weights(*shape), w, w, warms=warms, batch=[0, 1])
            for op in "add_layer_norm_backward", "add_rms_norm_backward":
                yield Example(op, name, x, x, x, w, warms=warms, batch=[0, 1, 2])
                yield WarmUpOnly(op, f"{name}, no dsum", x, None, x, w, warms=warms)
    x, w = data(7, 67), weights(67)
    yield Example("layer_norm", "no weight", x, batch=[0])
    yield Example("layer_norm", "mixed types", x, w, w, dtypes=[BFLOAT16], weights_dtype=FLOAT32)
    yield Example("layer_norm_backward", "mixed types", x, x, w, dtypes=[BFLOAT16], weights_dtype=FLOAT32)
    yield Example("layer_norm_backward", "given statistics", x, x, mean=statistics(7, 1), rstd=statistics(7, 1))
    yield Example("rms_norm_backward", "given statistics", x, x, w, rstd=statistics(7, 1))
    yield Example("group_norm", "groups", data(3, 6, 5, 7), 2, weights(6), weights(6), batch=[0])
    yield Example("group_norm", "instances", data(2, 5, 19), 5, batch=[0])
    yield Example("group_norm", "no volume", data(4, 21), 3, weights(21), weights(21), batch=[0])
    yield Example("group_norm", "large", data(2, 12, 21, 23, 25), 4, weights(12), weights(12), batch=[0])
    yield Example("group_norm", "statistics", data(3, 6, 5, 7), 2, return_stats=True, batch=[0])


def _channel_paths() -> Iterator[Example]:
    cases = {  # the shape of x, and the groups; without a volume, channels come last
        "channels first": ((3, 6, 5, 7), 2),
        "channels last": ((13, 21), 3),
        "many channels last": ((5, 531), 9),
        "large": ((2, 6, 151, 153), 1),
        "large channels last": ((9001, 35), 5),
    }
    for name, (shape, groups) in cases.items():
        x, w, known = data(*shape), weights(shape[1]), statistics(shape[1])
        yield Example("group_norm_backward", name, x, x, groups, w, batch=[0, 1])
        yield Example("batch_norm", name, x, w, w, return_stats=True)
        yield Example("batch_norm", f"{name}, running", x, w, w, mean=w, var=known, batch=[0])
        yield Example("batch_norm_backward", name, x, x, w)
        yield Example("batch_norm_backward", f"{name}, running", x, x, w, mean=w, var=known, training=False)
    x, known = data(37, 21), statistics(21)
    yield Example("batch_norm", "joined rows", x, warms=False)
    yield Example("batch_norm_backward", "joined rows", x, x, mean=known, var=known, training=False, warms=False)
    x, known = data(3, 6, 19), statistics(3, 2)
    yield Example("group_norm_backward", "given statistics", x, x, 2, mean=known, rstd=known)


def _one_statistic_given() -> Iterator[Example]:
    """The forward kernel then measures the other, over columns, a long row or a band."""
    for x, axis in (data(2, 2), 0), (data(2, 300), 1), (data(2, 2), 1):
        yield WarmUpOnly("layer_norm_backward", "one statistic", x, x, axis=axis, rstd=data(2))
        yield WarmUpOnly("deep_norm_backward", "one statistic", x, x, x, alpha=1, axis=axis, rstd=data(2))


def _row_means(x: np.ndarray, factors: np.ndarray | None = None) -> np.ndarray:
    """Of `x`, or of its products with `factors`. A dot product is NumPy's quickest sum, and needs no temporary."""
    length = x.shape[-1]
    return np.asarray(np.vecdot(x, np.ones(length, x.dtype) if factors is None else factors)[..., None] / length)


def _standardise(x: np.ndarray, centre: bool = True, eps: float = 1e-5) -> tuple[np.ndarray, np.ndarray]:
    if centre:
        x = x - _row_means(x)
    rstd = 1 / np.sqrt(_row_means(x, x) + eps)
    return np.multiply(x, rstd, out=x if centre else None), rstd


def _norm(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None, centre: bool = True, eps: float = 1e-5
) -> np.ndarray:
    y, _ = _standardise(x, centre, eps)
    y *= weight
    if bias is not None:
        y += bias
    return y


def _norm_backward(
    dy: np.ndarray, x: np.ndarray, weight: np.ndarray, centre: bool = True, eps: float = 1e-5
) -> tuple[Any, ...]:
    h, rstd = _standardise(x, centre, eps)
    dx, dweight = dy * weight, np.einsum("ij,ij->j", dy, h)
    h *= _row_means(dx, h)
    dx -= h
    if centre:
        dx -= _row_means(dx)
    dx *= rstd
    return dx, dweight, dy.sum(0)


def _deep_norm_backward(dy: np.ndarray, x: np.ndarray, gx: np.ndarray, weight: np.ndarray) -> tuple[Any, ...]:
    dgx, dweight, dbias = _norm_backward(dy, 2 * x + gx, weight, eps=1e-6)
    return 2 * dgx, dgx, dweight, dbias


def _add_norm(
    x: np.ndarray, residual: np.ndarray, weight: np.ndarray, bias: np.ndarray, centre: bool = True
) -> tuple[Any, ...]:
    total = x + residual
    return _norm(total, weight, bias, centre), total


def _group_norm(x: np.ndarray, groups: int) -> np.ndarray:
    return _standardise(x.reshape(groups, -1))[0].reshape(x.shape)


def _add_norm_backward(
    dy: np.ndarray, dsum: np.ndarray, total: np.ndarray, weight: np.ndarray, centre: bool = True
) -> tuple[Any, ...]:
    dx, dweight, dbias = _norm_backward(dy, total, weight, centre)
    dx += dsum
    return dx, dweight, dbias


def _standardise_planes(x: np.ndarray, pool: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """`x` is (samples, channels, positions). `pool` turns the means of its planes into those that the norm uses."""
    h = x - pool(_row_means(x))
    rstd = 1 / np.sqrt(pool(_row_means(h, h)) + 1e-5)
    h *= rstd
    return h, rstd


def _over_samples(means: np.ndarray) -> np.ndarray:
    return np.asarray(means.mean(0))


def _channel_norm_backward(dy: np.ndarray, x: np.ndarray, pool: Callable[[np.ndarray], np.ndarray]) -> tuple[Any, ...]:
    planes = dy.reshape(*dy.shape[:2], -1)
    h, rstd = _standardise_planes(x.reshape(planes.shape), pool)
    slopes, means = _row_means(planes, h), _row_means(planes)
    h *= -pool(slopes)
    h += planes
    h -= pool(means)
    h *= rstd
    return h.reshape(x.shape), *(each.sum((0, 2)) * planes.shape[-1] for each in (slopes, means))


def _batch_norm(x: np.ndarray) -> np.ndarray:
    return _standardise_planes(x.reshape(*x.shape[:2], -1), _over_samples)[0].reshape(x.shape)


def _deep_norm(x: np.ndarray, gx: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return _norm(2 * x + gx, weight, bias, eps=1e-6)


def _demos() -> Iterator[Demo]:
    title, x, w = "1024 x 768", data(1024, 768), weights(768)  # activations of BERT-base
    yield Demo("layer_norm", title, x, w, w, numpy=_norm)
    yield Demo("layer_norm_backward", title, x, x, w, numpy=_norm_backward)
    yield Demo("rms_norm", title, x, w, numpy=partial(_norm, centre=False))
    yield Demo("rms_norm_backward", title, x, x, w, numpy=partial(_norm_backward, centre=False))
    yield Demo("deep_norm", title, x, x, w, w, alpha=2.0, numpy=_deep_norm)
    yield Demo("deep_norm_backward", title, x, x, x, w, alpha=2.0, numpy=_deep_norm_backward)
    yield Demo("add_layer_norm", title, x, x, w, w, numpy=_add_norm)
    yield Demo("add_rms_norm", title, x, x, w, w, numpy=partial(_add_norm, centre=False))
    yield Demo("group_norm", "32 x 24^3, 8 groups", data(1, 32, 24, 24, 24), 8, numpy=_group_norm)
    yield Demo("add_layer_norm_backward", title, x, x, x, w, numpy=_add_norm_backward)
    yield Demo("add_rms_norm_backward", title, x, x, x, w, numpy=partial(_add_norm_backward, centre=False))
    title, x = "8 x 64 x 28^2", data(8, 64, 28, 28)
    yield Demo(
        "group_norm_backward",
        title,
        x,
        x,
        64,
        numpy=lambda dy, x, _: _channel_norm_backward(dy, x, lambda means: means),
    )
    yield Demo("batch_norm", title, x, numpy=_batch_norm)
    yield Demo("batch_norm_backward", title, x, x, numpy=partial(_channel_norm_backward, pool=_over_samples))


def _split_rows() -> Iterator[Example]:
    """One row that a team shares."""
    x, w = data(1, 300_001), weights(300_001)
    for kind, name in (Example, "large row"), (WarmUpOnly, "one row"):
        yield kind("layer_norm", name, x, w, w, return_stats=True)
        yield kind("rms_norm", name, x, w)
        yield kind("deep_norm", name, x, x, w, w, alpha=1.5)
        yield kind("layer_norm_backward", name, x, x, w, rstd=statistics(1, 1))
        yield kind("rms_norm_backward", name, x, x, w)
        yield kind("deep_norm_backward", name, x, x, x, w, alpha=1.5, rstd=statistics(1, 1))
        yield kind("add_layer_norm", name, x, weights(1, 300_001), w, w)
        yield kind("add_rms_norm", name, x, weights(1, 300_001), w)
        for op in "add_layer_norm_backward", "add_rms_norm_backward":
            yield kind(op, name, x, x, x, w)
            yield WarmUpOnly(op, f"{name}, no dsum", x, None, x, w)
        yield kind("group_norm", name, data(1, 3, 100_001), 1, weights(3), weights(3))


EXAMPLES = [*_split_rows(), *_paths(), *_channel_paths(), *_one_statistic_given(), *_demos()]
