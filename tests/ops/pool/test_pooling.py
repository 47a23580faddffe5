"""Pooling: every path against the twin, the twin against PyTorch, hard values and errors."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_close, assert_exact, cast, each_dtype, f16, f32, f64, integers, normal

import fastnorm as fn
from fastnorm import reference as ref


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


each_layout = pytest.mark.parametrize("layout", [np.ascontiguousarray, channels_last])
# One for each path along the width: hops of 1 and 2, gathered taps, wide windows, and one window.
each_window = pytest.mark.parametrize("window", [(3, 1, 1), (3, 2, 1), (2, 2, 0), (3, 3, 1), (7, 5, 2), ((9, 41),)])


def random_case(rng):
    """A shape, and a window that fits in it."""
    rank = rng.integers(1, 4)
    lengths = np.array([*rng.integers(1, 6, rank - 1), rng.integers(1, rng.choice([10, 70]))])
    size = np.array([*rng.integers(1, 4, rank - 1), rng.integers(1, rng.choice([4, 4, 22]))])
    stride, padding = rng.choice([1, 1, 2, 2, 2, 3, 7], rank), rng.integers(0, size // 2 + 1)
    shape = (rng.integers(1, 3), rng.choice([1, 3, 6, 17, 83]), *np.maximum(lengths, size - 2 * padding))
    return tuple(map(int, shape)), (size.tolist(), stride.tolist(), padding.tolist())


def check_maximum(rng, x, *window, **options):
    y = fn.max_pool(x, *window, **options, order="K")
    assert_exact(y, ref.max_pool(x, *window, **options), x.dtype, (x.shape, window, options))
    dy = np.empty_like(y)
    dy[...] = integers(rng, y.shape)
    dx = fn.max_pool_backward(dy, x, *window, **options, order="K")
    assert_exact(dx, ref.max_pool_backward(dy, x, *window, **options), x.dtype, (x.shape, window, options))


def check_average(x, *window, **options):
    y, note = fn.avg_pool(x, *window, **options, order="K"), (x.shape, window, options)
    assert_close(y, ref.avg_pool(x, *window, **options), x.dtype, size=3, note=note)
    dx = fn.avg_pool_backward(y, x.shape, *window, **options, order="K")
    assert_close(dx, ref.avg_pool_backward(y, x.shape, *window, **options), x.dtype, size=3, note=note)


@pytest.mark.every_kernel
@each_dtype
@each_layout
def test_random_windows(rng, layout, dtype):
    for _ in range(150 if dtype == f32 else 40):
        (shape, window), (ceil_mode, counts) = random_case(rng), rng.random(2) < 0.5
        x = layout(integers(rng, shape, dtype))  # with many ties
        check_maximum(rng, x, *window, ceil_mode=ceil_mode)
        check_average(x, *window, ceil_mode=ceil_mode, count_include_pad=counts)


@each_layout
@pytest.mark.parametrize(
    ("shape", "window"),
    [((1, 5, 1301), (3, 2, 1)), ((1, 2, 777), (4, 1, 2)), ((2, 601, 3, 11), (2,)), ((2, 9, 5, 6, 7), ((5, 6, 7),))],
)
def test_several_blocks_and_global_windows(rng, layout, shape, window):
    x = layout(integers(rng, shape))
    check_maximum(rng, x, *window)
    check_average(x, *window)


def test_the_twins_agree_with_pytorch(rng):
    torch = pytest.importorskip("torch")
    for _ in range(40):
        (shape, window), (ceil_mode, counts) = random_case(rng), (rng.random(2) < 0.5).tolist()
        x = integers(rng, (*shape[:2], *np.maximum(shape[2:], window[0])), f64)  # PyTorch wants no less in 3-D
        for kind, saved, options in ("max", x, {}), ("avg", x.shape, {"count_include_pad": counts}):
            options["ceil_mode"], tensor = ceil_mode, torch.tensor(x, requires_grad=True)
            y = getattr(torch.nn.functional, f"{kind}_pool{x.ndim - 2}d")(tensor, *window, **options)
            dy = normal(rng, tuple(y.shape), f64)
            y.backward(torch.tensor(dy))
            assert_allclose(getattr(ref, f"{kind}_pool")(x, *window, **options), y.detach(), atol=1e-12)
            dx = getattr(ref, f"{kind}_pool_backward")(dy, saved, *window, **options)
            assert_allclose(dx, tensor.grad, atol=1e-12)


@each_dtype
@each_layout
@each_window
def test_nan_and_infinity_reach_only_their_windows(rng, window, layout, dtype):
    x = rng.choice([nan, inf, -inf, -1, 2], (2, 7, 9, 41), p=[0.003, 0.003, 0.003, 0.5, 0.491])
    x[0, 1], x[1, 2] = -inf, nan
    x = layout(cast(x, dtype))
    check_maximum(rng, x, *window)
    check_average(x, *window)
    dy = cast(rng.choice([inf, nan, 1], fn.max_pool(x, *window).shape, p=[0.1, 0.1, 0.8]), dtype)
    assert_exact(fn.max_pool_backward(dy, x, *window), ref.max_pool_backward(dy, x, *window), dtype)


@each_layout
def test_order_k_keeps_the_layout(rng, layout):
    x = layout(normal(rng, (2, 5, 6, 8)))
    y = fn.max_pool(x, 2, order="K")
    gradients = fn.max_pool_backward(y, x, 2, order="K"), fn.avg_pool_backward(y, x.shape, 2, order="K")
    for result in y, fn.avg_pool(x, 2, order="K"), *gradients:
        assert result.strides == layout(result).strides
    assert fn.max_pool(x, 2).flags.c_contiguous
    assert_array_equal(fn.max_pool(x, 2), y)


@each_layout
def test_a_slice_of_the_channels_is_read_and_written_where_it_lies(rng, layout):
    x, joined = layout(normal(rng, (3, 21, 9, 30)))[:, 2:13], layout(np.full((3, 20, 5, 15), 7, f32))
    fn.max_pool(x, 3, 2, 1, out=joined[:, 4:15])
    assert_exact(joined[:, 4:15], ref.max_pool(x, 3, 2, 1), f32)
    assert (np.delete(joined, np.s_[4:15], 1) == 7).all()


@each_layout
def test_a_global_average_of_many_elements_stays_accurate(layout):
    x = layout(np.full((1, 2, 1000, 1000), 0.1, f32))
    assert_close(fn.avg_pool(x, x.shape[2:]), x[..., :1, :1], f32)


def test_the_gradient_of_a_maximum_has_the_type_of_x(rng):
    x, dy = integers(rng, (2, 3, 8), f16), integers(rng, (2, 3, 4), f64)
    assert_exact(fn.max_pool_backward(dy, x, 2), ref.max_pool_backward(dy, x, 2), f16)


def test_an_empty_batch_and_a_huge_stride():
    x = np.arange(6.0).reshape(1, 1, 6)
    assert fn.max_pool(x[:0], 2).shape == fn.avg_pool(x[:0], 2).shape == (0, 1, 3)
    assert fn.max_pool_backward(x[:0, :, :3], x[:0], 2).shape == (0, 1, 6)
    assert fn.avg_pool_backward(x[:, :0, :3], (1, 0, 6), 2).shape == (1, 0, 6)
    assert fn.max_pool(x, 2, 10**30, ceil_mode=True).tolist() == [[[1]]]


X = np.zeros((1, 2, 4, 6), f32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fn.max_pool(X[0, 0], 2), ValueError, "x has shape"),
        (lambda: fn.max_pool(X[None, None], 2), ValueError, "x has shape"),
        (lambda: fn.avg_pool(X[..., :0], 2, padding=1), ValueError, "x has shape"),
        (lambda: fn.max_pool(X, 0), ValueError, "size is 0"),
        (lambda: fn.max_pool(X, 5), ValueError, "size is 5"),
        (lambda: fn.max_pool(X, (2, 2, 2)), ValueError, "size is"),
        (lambda: fn.max_pool(X, 1 << 20, padding=1 << 19), ValueError, "size is"),
        (lambda: fn.max_pool(X, 2.0), TypeError, "size is 2.0"),
        (lambda: fn.max_pool(X, None), TypeError, "size is None"),
        (lambda: fn.avg_pool(X, 2, 0), ValueError, "stride is 0"),
        (lambda: fn.avg_pool(X, 2, padding=-1), ValueError, "padding is -1"),
        (lambda: fn.avg_pool(X, 3, padding=2), ValueError, "padding is 2"),
        (lambda: fn.avg_pool(X, 3, padding="same"), TypeError, "padding is 'same'"),
        (lambda: fn.avg_pool(X, 2, order="F"), ValueError, "order is 'F'"),
        (lambda: fn.avg_pool(X, 2, out=X.copy()), ValueError, "out has shape"),
        (lambda: fn.max_pool_backward(X, X, 2), ValueError, "dy has shape"),
        (lambda: fn.avg_pool_backward(X, X.shape, 2), ValueError, "dy has shape"),
        (lambda: fn.avg_pool_backward(X, (4, 6), 2), ValueError, "shape is"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
