"""The group and batch norms and their gradients, with channels first and last."""

import itertools

import numpy as np
import pytest
from calls import same_bits
from norm_checks import each_kind, hard_rows
from numpy.testing import assert_array_equal
from support import assert_all_exact, assert_close, cast, compute_type, each_dtype, f32, f64, normal

import fastnorm as fn
from fastnorm import reference as ref
from fastnorm._ops.norm.channel_steps import MAP
from fastnorm._plan import recipes
from fastnorm._plan.plan import Plan


def channels_first(x):
    return np.ascontiguousarray(x)


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


each_layout = pytest.mark.parametrize("layout", [channels_first, channels_last])


def both(module, groups):
    """The forward and the backward function of a group norm, or without `groups` of a batch norm."""
    if groups is None:
        return module.batch_norm, module.batch_norm_backward
    return (
        lambda x, *rest, **options: module.group_norm(x, groups, *rest, **options),
        lambda dy, x, *rest, **options: module.group_norm_backward(dy, x, groups, *rest, **options),
    )


def over_group(reduce, values, groups):
    """The reduction of each element's group, in its place."""
    if groups is None:
        return np.broadcast_to(reduce(values, (0, *range(2, values.ndim)), keepdims=True), values.shape)
    rows = values.reshape(len(values), groups, -1)
    return np.broadcast_to(reduce(rows, 2, keepdims=True), rows.shape).reshape(values.shape)


def check(rng, x, groups, layout, eps=1e-5):
    """Each element's tolerance follows the size of its own group's terms."""
    dtype, others = x.dtype, (0, *range(2, x.ndim))
    (forward, backward), (twin, twin_backward) = both(fn, groups), both(ref, groups)
    x, dy, (w, b) = layout(x), layout(normal(rng, x.shape, dtype)), normal(rng, (2, x.shape[1]), dtype)
    w_size, b_size = (np.expand_dims(np.abs(cast(p, f64)), others) for p in (w, b))

    def compare(what, got, want, result_type, size):
        note = f"{what} of {x.shape} in {groups} groups"
        assert_close(got, want, result_type, size=size, ulps=16, compute=compute_type(dtype), note=note)

    h, mean, spread = twin(x, eps=eps, return_stats=True)
    if groups is None:
        rstd = ref.layer_norm(x, axis=others, eps=eps, return_stats=True)[2]
    else:
        rstd = np.repeat(spread, x.size // spread.size, 1).reshape(x.shape)
    h_size = np.abs(h) + over_group(np.max, np.abs(h), groups).clip(max=1)
    y, *stats = forward(x, w, b, eps=eps, return_stats=True, order="K")
    assert y.strides == x.strides or 1 in x.shape
    compare("y", y, twin(x, w, b, eps=eps), dtype, h_size * w_size + b_size)
    compare("mean", stats[0], mean, f64, 1 / (spread if groups else rstd.ravel()))
    compare("spread", stats[1], spread, f64, spread if groups else 2 * (spread + eps))

    dy_size = np.abs(cast(dy, f64))
    dx_size = rstd * over_group(np.max, dy_size * w_size, groups) * (1 + np.abs(h))
    sizes = dx_size, (dy_size * h_size).sum(others), dy_size.sum(others)
    is_usable = groups or (np.isfinite(spread) & (spread + eps > 0)).all()  # a variance may be beyond float64
    for given in [{}, {"mean": stats[0], "rstd" if groups else "var": stats[1]}][: 1 + bool(is_usable)]:
        results = backward(dy, x, w, eps=eps, order="K", **given)
        assert results[0].strides == y.strides
        for got, want, size in zip(results, twin_backward(dy, x, w, eps=eps, **given), sizes, strict=True):
            compare(f"a gradient given {list(given)}", got, want, dtype, size)


@pytest.mark.every_kernel
@each_dtype
@each_layout
def test_against_the_twins(rng, dtype, layout):
    cases = [((2, 6, n), 3) for n in (2, 7, 16, 33, 67, 130)] + [((2, c, 37), c) for c in (1, 3, 16, 35, 67, 130)]
    cases += [((300, 12), 4), ((1, 4), 1), ((2, 6, 3, 5, 7), 1), ((1, 1030, 131), 10), ((3, 4, 41, 43), 2)]
    for shape, groups in [*cases, ((1, 2, 70_001), 1)]:
        for each in groups, None:
            check(rng, normal(rng, shape, dtype), each, layout)


@each_dtype
@each_layout
@each_kind
def test_hard_channels(rng, dtype, layout, kind):
    for width in 1, 6, 134, 2100:
        z, eps = hard_rows(rng, kind, width, dtype)
        halves = z.reshape(11, min(width, 2), -1)
        check(rng, halves.swapaxes(0, 1), None, layout, eps)
        check(rng, halves.reshape(1, -1, halves.shape[-1]), 11, layout, eps)


@each_layout
@pytest.mark.parametrize("offset", [0.3, 1.9, 2.1, 30])
def test_means_on_both_sides_of_a_second_look(rng, layout, offset):
    for groups in None, 5:
        check(rng, normal(rng, (2, 10, 999)) + f32(offset), groups, layout)


@each_dtype
@each_layout
@pytest.mark.parametrize("shape", [(1, 5), (3, 5, 1001)])
def test_constant_channel_gives_exactly_the_bias(rng, dtype, layout, shape):
    x, (w, b) = layout(np.full(shape, 777.7, dtype)), normal(rng, (2, 5), dtype)
    y, mean, var = fn.batch_norm(x, w, b, eps=1e-90, return_stats=True)
    assert_array_equal(np.moveaxis(y, 1, -1), np.broadcast_to(b, np.moveaxis(y, 1, -1).shape))
    assert_array_equal([mean, var], [[float(x.flat[0])] * 5, [0] * 5])
    dx, dweight, _ = fn.batch_norm_backward(normal(rng, shape, dtype), x, w)
    assert not dweight.any()
    assert dx.any() == (x.size > 5)


@each_dtype
@each_layout
def test_running_statistics(rng, dtype, layout):
    (dy, x), (w, b, mean) = map(layout, normal(rng, (2, 3, 21, 67), dtype)), normal(rng, (3, 21), dtype)
    known = {"mean": cast(mean, f64) + 1000.1, "var": rng.uniform(0, 2, 21).astype(f32)}
    x += dtype(1000)
    y, *stats = fn.batch_norm(x, w, b, **known, return_stats=True)
    assert_close(y, ref.batch_norm(x, w, b, **known), dtype)
    assert_all_exact(stats, known.values(), f64)
    results, expected = (m.batch_norm_backward(dy, x, w, **known, training=False) for m in (fn, ref))
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want, dtype, ulps=16)
    x[1, 2, 3] = np.nan
    assert np.isnan(cast(fn.batch_norm(x, **known), f64)).sum() == 1
    assert same_bits(fn.batch_norm_backward(dy, x, w, **known, training=False)[::2], results[::2])


@each_layout
@pytest.mark.parametrize("groups", [None, 3])
def test_statistics_are_trusted_together_or_alone(rng, layout, groups):
    dy, x = map(layout, normal(rng, (2, 2, 6, 37)))
    mean, spread = rng.uniform(0.5, 1.5, (2, 2, 3) if groups else (2, 6))
    for given in {"mean": mean}, (other := {"rstd" if groups else "var": spread}), {"mean": mean} | other:
        for got, want in zip(*(both(m, groups)[1](dy, x, **given) for m in (fn, ref)), strict=True):
            assert_close(got, want, f32, ulps=16, note=list(given))


@each_layout
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("groups", [None, 3])
def test_bad_value_stays_in_its_group(rng, layout, groups, bad):
    (dy, x), (forward, backward) = map(layout, normal(rng, (2, 2, 6, 137))), both(fn, groups)
    expected = np.stack([forward(x), backward(dy, x)[0]])
    x[1, 2, 136] = bad
    expected[:, over_group(np.any, ~np.isfinite(x), groups)] = np.nan
    assert_array_equal([forward(x), backward(dy, x)[0]], expected)


@each_layout
@pytest.mark.parametrize("groups", [None, 1, 6])
def test_a_team_shares_one_sample_and_keeps_the_bits(rng, monkeypatch, layout, groups):
    def spy(plan, kernel, job, units, *rest):
        if hasattr(job, "steps") and job.steps.first == MAP:
            shared.append(int(units))
        run(plan, kernel, job, units, *rest)

    shared, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", spy)
    recipes.forget()
    noise = rng.standard_normal((2, 1, 6, 70_003))
    x = layout(cast(noise[0] * [[1], [1], [1e30], [1e-30], [0], [1]] + [[0], [300], [1e33], [0], [7.7], [3]], f32))
    dy, (forward, backward) = layout(cast(noise[1], f32)), both(fn, groups)
    outcomes = []
    for threads in 1, 16:
        with fn.num_threads(threads):
            own = x.copy("K")
            outcomes.append([*forward(x, return_stats=True), *backward(dy, own, out=(own, None, None))])
        assert bool(shared) == (threads > 1)
    assert min(shared) >= 16
    assert same_bits(*outcomes)


@pytest.mark.parametrize("groups", [None, 2])
def test_any_mixture_of_layouts(rng, groups):
    def cut(x):
        return channels_last(np.concatenate([x, x], 1))[:, : x.shape[1]]

    (dy, x), (forward, backward) = normal(rng, (2, 3, 12, 9, 11)), both(fn, groups)
    y, dx = both(ref, groups)[0](x), both(ref, groups)[1](dy, x)[0]
    for one, other in itertools.product([channels_first, channels_last, cut, np.asfortranarray], repeat=2):
        assert forward(one(x)).flags.c_contiguous
        assert forward(one(x), order="K").strides == np.empty_like(one(x)).strides
        assert_close(forward(one(x), out=other(np.zeros_like(x))), y, f32)
        assert_close(backward(other(dy), one(x))[0], dx, f32)


def test_a_channels_last_sample_keeps_its_bits_in_any_batch(rng):
    x = channels_last(normal(rng, (3, 12, 6001)))
    assert same_bits([fn.group_norm(x[1:2], 4)], [fn.group_norm(x, 4)[1:2]])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(3, 4, 5), (70_000, 4)])
def test_needs(rng, shape, training):
    (dy, x), options = normal(rng, (2, *shape)), {"mean": np.ones(4), "var": np.ones(4), "training": training}
    expected = fn.batch_norm_backward(dy, x, **options)
    for needs in itertools.product([True, False], repeat=3):
        results = fn.batch_norm_backward(dy, x, needs=needs, **options)
        assert tuple(result is not None for result in results) == needs
        assert same_bits(*(itertools.compress(each, needs) for each in (results, expected)))


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (2, 0, 3)])
@pytest.mark.parametrize("groups", [None, 2])
def test_nothing(shape, groups):
    x, (forward, backward), (twin, twin_backward) = np.ones(shape), both(fn, groups), both(ref, groups)
    assert_all_exact(forward(x, return_stats=True), twin(x, return_stats=True), f64)
    assert_all_exact(backward(x, x), twin_backward(x, x), f64)
