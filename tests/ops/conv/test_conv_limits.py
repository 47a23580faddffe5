"""Long filters and large strides cost what their arithmetic and their results do."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_all_exact, f32, integers

import fastnorm as fn
from fastnorm import reference as ref


def peak_bytes(call):
    """In a new thread, which has no workspace yet."""
    call()
    with ThreadPoolExecutor(1) as fresh:
        tracemalloc.start()
        try:
            fresh.submit(call).result()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def along_width(*arrays):
    return [array[:, :, None, None] for array in arrays]


@pytest.mark.parametrize("outputs", [1, 7, 500])
def test_a_second_of_audio_as_the_filter(rng, outputs):
    taps = 48_000
    x, w, dy = integers(rng, (3, 1, taps + outputs - 1)), integers(rng, (1, 1, taps)), integers(rng, (3, 1, outputs))
    y = fn.conv3d(*along_width(x, w))
    dx, dw, _ = fn.conv3d_backward(*along_width(dy, x, w))
    assert_array_equal(y[:, 0, 0, 0], [np.correlate(row, w[0, 0]) for row in x[:, 0]])
    assert_array_equal(dx[:, 0, 0, 0], [np.convolve(row, w[0, 0]) for row in dy[:, 0]])
    assert_array_equal(dw.ravel(), sum(map(np.correlate, x[:, 0], dy[:, 0])))
    with fn.num_threads(2):
        assert peak_bytes(lambda: fn.conv3d_backward(*along_width(dy, x, w))) < 16 * (x.nbytes + w.nbytes)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (3, 2), (4, 6), (5, 7), (2, 4), (50, 1)])
def test_filters_of_some_dozen_taps(rng, stride, dilation):
    options = {"stride": (1, 1, stride), "dilation": (1, 1, dilation), "padding": (0, 1, 9)}
    x, w = integers(rng, (2, 3, 1, 3, 450)), integers(rng, (4, 3, 1, 2, 41))
    y = ref.conv3d(x, w, **options)
    dy = integers(rng, y.shape)
    results = fn.conv3d(x, w, **options), *fn.conv3d_backward(dy, x, w, **options)
    assert_all_exact(results, (y, *ref.conv3d_backward(dy, x, w, **options)), f32)


def test_a_huge_stride_takes_the_memory_of_its_result():
    x, w, bias, stride = f32([2, 3]).reshape(1, 1, 1, 2), f32([1, 10]).reshape(1, 1, 1, 1, 2), f32([0.5]), 10**7
    y = fn.conv_transpose3d(x, w, bias, stride=(1, 1, stride)).ravel()
    assert [*y[:3], *y[-3:]] == [2.5, 20.5, 0.5, 0.5, 3.5, 30.5]
    assert (y[2:-2] == 0.5).all()
    assert peak_bytes(lambda: fn.conv_transpose3d(x, w, bias, stride=(1, 1, stride))) < 1.1 * y.nbytes


@pytest.mark.parametrize("op", ["conv3d", "conv_transpose3d"])
def test_too_many_taps_are_refused(op):
    huge = np.broadcast_to(f32(1), (1, 1, 1, 1, 10**8))
    with pytest.raises(ValueError, match=r"weight.*at most 16777216 taps"):
        getattr(fn, op)(huge, huge)
