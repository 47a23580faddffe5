"""The cross-entropy and its gradient: right to a few ulp of each value, for a loss near 0 too."""

import numpy as np
import pytest
from numpy import inf, nan
from support import EVERY_TAIL, assert_close, assert_exact, cast, compute_type, each_dtype, f32, f64, limits, normal

import fastnorm as fn
from fastnorm import reference as ref


def check(logits, targets, dy=1.5, **options):
    eps, tiny, _ = limits(compute_type(logits.dtype))
    for name, arguments in ("cross_entropy", (logits, targets)), ("cross_entropy_backward", (dy, logits, targets)):
        want = getattr(ref, name)(*arguments, **options)
        # Subtracting the maximum rounds, and the exponential magnifies that by the size of the difference.
        size = np.abs(want) * (1 - np.log(np.abs(want).clip(tiny, 1)) / 8) + tiny / eps
        got = getattr(fn, name)(*arguments, **options)
        assert_close(got, want, logits.dtype, size=size, note=(name, logits.shape))
    overwritten = logits.copy()
    assert_exact(fn.cross_entropy_backward(dy, overwritten, targets, out=overwritten, **options), got, logits.dtype)


@pytest.mark.every_kernel
@each_dtype
def test_every_length(rng, dtype):
    for classes in [*EVERY_TAIL, 257, 1025, 9001]:
        rows = 1 + classes % 9
        targets = rng.choice([0, classes - 1, rng.integers(classes), -100], rows)
        check(cast(4 * rng.standard_normal((rows, classes)), dtype), targets, normal(rng, rows, dtype))


@pytest.mark.parametrize("classes", [70, 300])
def test_every_target(rng, classes):
    check(normal(rng, (classes, classes)), np.arange(classes))


@each_dtype
@pytest.mark.parametrize("classes", [2, 37, 1100])
def test_an_almost_certain_target(rng, dtype, classes):
    logits, targets = rng.standard_normal((160, classes)), rng.integers(classes, size=160)
    logits[np.arange(160), targets] = np.arange(160) / 2
    check(cast(logits, dtype), targets)


@each_dtype
@pytest.mark.parametrize("classes", [3, 37, 1100])
def test_hard_rows(rng, dtype, classes):
    x = rng.standard_normal((14, classes))
    x[0] += 10_000
    x[1] -= 10_000
    x[2] *= 100
    x[3] = limits(dtype)[2] / 2 * rng.uniform(-1, 1, classes)
    x[4] = 7
    x[5:8] = -inf
    x[6, 1], x[7, 0], x[8, 1], x[9, ::2] = 5, 5, -inf, -inf
    x[10, 0], x[11, 1], x[12, 0], x[13, 1] = nan, nan, inf, inf
    x = cast(x, dtype)
    check(x, np.ones(14, int))
    assert_exact(fn.cross_entropy(x, np.ones(14, int))[5:9], [nan, 0, inf, inf], dtype)


@pytest.mark.parametrize("classes", [5, 300])
@pytest.mark.parametrize("ignored", [-100, 0, 3, 2**40])
def test_an_ignored_row_gives_zeros_whatever_it_holds(rng, classes, ignored):
    logits, dy = normal(rng, (11, classes)), normal(rng, 11)
    targets = np.array([1, ignored, 2, 4, *[ignored] * 4, 4, 1, ignored])
    logits[targets == ignored], dy[targets == ignored] = nan, inf
    check(logits, targets, dy, ignore_index=ignored)
    assert not fn.cross_entropy_backward(dy, logits, targets, ignore_index=ignored)[targets == ignored].any()


@pytest.mark.parametrize("dtype", np.typecodes["AllInteger"])
def test_targets_of_any_integer_type(rng, dtype):
    check(normal(rng, (2, 3, 130)), rng.integers(128, size=(3, 2)).astype(dtype).T, normal(rng, (2, 1), f64))


@pytest.mark.parametrize(
    ("shape", "targets"), [((5,), 3), ((0, 5), []), ((2, 0), [-100, -100]), ((3, 1, 1), [[0]] * 3)]
)
def test_odd_shapes(rng, shape, targets):
    check(normal(rng, shape), targets)


def test_a_gradient_that_is_stored_past_the_caches_has_the_same_bits(rng):
    logits, targets = normal(rng, (3, 1001)), np.array([1000, -100, 17])
    large = fn.cross_entropy_backward(f32(2), np.tile(logits, (1500, 1)), np.tile(targets, 1500))
    assert (large.reshape(-1, 3, 1001) == fn.cross_entropy_backward(f32(2), logits, targets)).all()


@pytest.mark.parametrize("classes", [5, 300])
def test_the_twins_agree_with_pytorch(rng, classes):
    torch = pytest.importorskip("torch")
    logits, dy, targets = normal(rng, (4, classes), f64), normal(rng, 4, f64), np.array([0, 4, -100, 2])
    tensor = torch.from_numpy(logits).requires_grad_()
    loss = torch.nn.functional.cross_entropy(tensor, torch.from_numpy(targets), reduction="none")
    loss.backward(torch.from_numpy(dy))
    assert_close(ref.cross_entropy(logits, targets), loss.detach().numpy(), f64)
    assert_close(ref.cross_entropy_backward(dy, logits, targets), tensor.grad.numpy(), f64)
