"""One comparison of a norm with its twin: result, statistics and gradients. And hard rows to make it on."""

import numpy as np
import pytest
from support import assert_close, cast, compute_type, f64, limits, normal

import fastnorm as fn
from fastnorm import reference as ref

each_norm = pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "deep_norm"])

KINDS = [
    "far from zero",
    "constant",
    "huge constant",
    "zero",
    "outlier first",
    "outlier last",
    "squares overflow",
    "sums overflow",
    "squares vanish",
    "smaller than eps",
]
each_kind = pytest.mark.parametrize("kind", KINDS)


def hard_rows(rng, kind, width, dtype):
    """Hard rows among ordinary ones, since kernels work on several rows at once; and the `eps` to use."""
    eps, tiny, largest = limits(dtype)
    rows = rng.standard_normal((11, width))
    hard = [0, 3, 4, 10]
    match kind:
        case "far from zero":
            rows[hard] = (1.5 / eps + rng.integers(8, size=(4, width))) * [[0.25], [-0.25], [1], [8]]
        case "constant":
            rows[hard] = [[777.7], [-0.1], [1 / 3], [12345.678]]
        case "huge constant":
            rows[hard] = largest * np.array([[0.9], [-0.3], [0.01], [1]])
        case "zero":
            rows[hard] = 0
        case "outlier first":
            rows[hard, 0] = 3e4
        case "outlier last":
            rows[hard, -1] = -3e4
        case "squares overflow":
            rows[hard] *= 4 * largest**0.5
        case "sums overflow":
            rows[hard] = largest * rng.uniform(-0.2, 0.7, (4, width))
        case "squares vanish" | "smaller than eps":
            rows[hard] *= tiny**0.8
    # A row of one element has no variance, so without eps it would be 0 / 0.
    return cast(rows, dtype), 0.0 if kind == "squares vanish" and width > 1 else 1e-5


def norm_inputs(name, z):
    """Arrays and options with which the norm `name` normalises `z`. The sum in `deep_norm` is exact."""
    if name != "deep_norm":
        return [z], {}
    return [cast(cast(z, f64) / share, z.dtype) for share in (4, 2)], {"alpha": 2.0}


def check_norm(rng, name, inputs, *, axis=-1, weight_type=None, **options):
    """Each element's tolerance follows the size of its own terms, so a large row cannot hide errors in a small one."""
    shape, dtype = inputs[0].shape, inputs[0].dtype
    axes = tuple(sorted(np.atleast_1d(axis) % len(shape)))
    rows = tuple(i for i in range(len(shape)) if i not in axes)
    dy, (w, b) = normal(rng, shape, dtype), normal(rng, (2, *(shape[i] for i in axes)), weight_type or dtype)
    options["axis"] = axis

    def compare(what, got, want, result_type, size):
        note = f"{what} of {name}, {shape}, {options}"
        assert_close(got, want, result_type, size=size, ulps=16, compute=compute_type(dtype), note=note)

    h, *true_stats = getattr(ref, name)(*inputs, return_stats=True, **options)
    rstd = true_stats[-1]
    peak = np.abs(h).max(axes, keepdims=True).clip(np.finfo(f64).tiny)  # keeps the squares from vanishing
    h_size = np.abs(h) + peak * np.sqrt(((h / peak) ** 2).mean(axes, keepdims=True))
    wide_w, wide_b = (np.expand_dims(cast(p, f64), rows) for p in (w, b))
    y, *stats = getattr(fn, name)(*inputs, w, b, return_stats=True, **options)
    compare("y", y, h * wide_w + wide_b, dtype, h_size * np.abs(wide_w) + np.abs(wide_b))
    compare("bare y", getattr(fn, name)(*inputs, **options), h, dtype, h_size)
    compare("rstd", stats[-1], rstd, f64, rstd)
    if name != "rms_norm":
        compare("mean", stats[0], true_stats[0], f64, 1 / rstd)

    dy_size = np.abs(cast(dy, f64))
    dx_size = rstd * (dy_size * np.abs(wide_w)).max(axes, keepdims=True) * (1 + np.abs(h))
    forms = [("dx", dtype, dx_size * options.get("alpha", 1)), ("dgx", dtype, dx_size)][: len(inputs)]
    forms += [("dweight", w.dtype, (dy_size * h_size).sum(rows)), ("dbias", w.dtype, dy_size.sum(rows))]
    for given in {}, dict(zip(["rstd", "mean"], stats[::-1], strict=False)):
        results, expected = (getattr(m, f"{name}_backward")(dy, *inputs, w, **given, **options) for m in (fn, ref))
        for got, want, (what, result_type, size) in zip(results, expected, forms, strict=True):
            compare(f"{what} given {list(given)}", got, want, result_type, size)
