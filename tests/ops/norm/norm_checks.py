"""One comparison of a norm with its twin: result, statistics and gradients."""

import numpy as np
import pytest
from support import assert_close, cast, compute_type, f64, normal

import fastnorm as fn
from fastnorm import reference as ref

each_norm = pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "deep_norm"])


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
