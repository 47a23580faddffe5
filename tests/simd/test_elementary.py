"""The elementary functions against NumPy in higher precision, over the whole range of each type."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pytest
from support import cast, f32, f64

from fastnorm._plan import recipes
from fastnorm._plan.operation import operation
from fastnorm._plan.roles import Words
from fastnorm._runtime import target
from fastnorm._simd import elementary
from fastnorm._simd.control import loop
from fastnorm._simd.memory import spans

# Each function's twin, and the ulps that it may be off.
TWINS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))), 3),
    "softplus": (lambda x: np.logaddexp(0, x), 3),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "atan": (np.arctan, 3),
    **{name: (getattr(np, name), 0) for name in ("floor", "ceil", "trunc", "rint")},
}
pytestmark = pytest.mark.parametrize("dtype", [f32, f64])


class Apply(NamedTuple):
    names: tuple
    lanes: int | None
    x: object
    y: object
    count: int
    out: object


def apply_each(job, start, stop):
    for at in spans(job.count, job.x.element.lanes) if job.lanes else loop(job.count):
        for row, name in enumerate(job.names):
            arguments = (job.x[at], job.y[at]) if name == "power" else (job.x[at],)
            (job.out + row * job.count)[at] = getattr(elementary, name)(*arguments)


@operation
def applied(plan, x: Words, y: Words, *, names, in_vectors):
    out = plan.result("out", None, (len(names), x.size), x.element)
    plan.run(apply_each, Apply(names, in_vectors, x.data, y.data, x.size, out.data), 1, 1)
    return out


@pytest.fixture(params=[pytest.param("vectors", marks=pytest.mark.every_kernel), "scalars with no fma or rounding"])
def apply(request, monkeypatch):
    in_vectors = request.param == "vectors"
    if not in_vectors:
        monkeypatch.setattr(target, "current", dataclasses.replace(target.current, fma=False))
    yield lambda names, x, y: applied((tuple(names), in_vectors), x, y)
    recipes.forget()


def special_values(dtype):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 2.5, 3]
    sizes += [whole - 0.5, whole, whole + 1, 2 * whole, info.max, np.inf, np.nan]
    return cast([*sizes, *(-float(size) for size in sizes)], dtype)


def any_bits(rng, count, dtype):
    values = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return values[~np.isnan(values)]


def assert_ulps(got, twin, arguments, ulps, note):
    with np.errstate(all="ignore"):
        want = twin(*(each.astype(np.longdouble) for each in arguments))
        rounded = want.astype(got.dtype)
        slack = ulps and np.finfo(np.longdouble).eps >= np.finfo(got.dtype).eps  # the twin then rounds as well
        is_near = abs(got - want) <= (ulps + 2 * slack) * np.spacing(abs(rounded)).astype(np.longdouble)
    good = ((got == rounded) | is_near) & (np.signbit(got) == np.signbit(rounded)) | np.isnan(got) & np.isnan(want)
    assert good.all(), (note, [each[~good][:3] for each in (*arguments, got, rounded)])


def test_functions_of_one_argument(apply, rng, dtype):
    info = np.finfo(dtype)
    ends = np.log([float(info.max), float(info.tiny), float(info.smallest_subnormal)])
    samples = [
        special_values(dtype),
        any_bits(rng, 20_000, dtype),
        *(rng.uniform(-reach, reach, 10_000) for reach in (1, 4, 100, 800, 2e6)),
        *(end + rng.uniform(-1, 1, 500) for end in ends),
        np.arange(1, 700_000, 97) * (np.pi / 2),
        [6381956970095103 * 2.0**797, 16367173 * 2.0**72],  # of each type, the nearest to a multiple of pi / 2
    ]
    x = np.concatenate([cast(sample, dtype) for sample in samples])
    for got, (name, (twin, ulps)) in zip(apply(TWINS, x, x), TWINS.items(), strict=True):
        assert_ulps(got, twin, [x], ulps, name)


def test_power(apply, rng, dtype):
    bases = np.concatenate([abs(any_bits(rng, 10_000, dtype)), rng.uniform(0.5, 2, 20_000).astype(dtype)])
    reach = -np.log(float(np.finfo(dtype).smallest_subnormal))
    pairs = [
        np.transpose(list(itertools.product(special_values(dtype), repeat=2))),
        (bases, rng.uniform(-reach, reach, bases.size) / np.log(bases.astype(f64))),
        (rng.uniform(-9, 9, 5000), rng.integers(-30, 30, 5000)),
    ]
    x, y = (cast(np.concatenate(side), dtype) for side in zip(*pairs, strict=True))
    assert_ulps(apply(["power"], x, y)[0], np.power, [x, y], 1.5, "power")


def test_powers_that_are_integers_are_exact(apply, dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= limit]
    x, y, want = np.array([*cases, *((x * x, 0.5, x) for x in range(2000))], dtype).T.copy()
    np.testing.assert_array_equal(apply(["power"], x, y)[0], want)
