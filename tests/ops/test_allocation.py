"""Beyond its results, a call allocates nothing of the size of its input."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from calls import LARGE_CALLS
from support import as_tuple, bf16, f16, f32

import fastnorm as fn

each_layout = pytest.mark.parametrize(
    ("layout", "dtype"),
    [("plain", f32), ("cut rows", f32), ("every other", f32), ("broadcast", f32), ("plain", f16), ("cut rows", bf16)],
)


def zeros(shape, dtype=f32, layout="plain"):
    match layout:
        case "cut rows":
            return np.zeros((*shape[:-1], shape[-1] + 24), dtype)[..., : shape[-1]]
        case "every other":
            return np.zeros((2 * shape[0], *shape[1:]), dtype)[::2]
        case "broadcast":
            return np.broadcast_to(np.zeros(shape[1:], dtype), shape)
    return np.zeros(shape, dtype)


def extra_bytes(function, *arguments, **options):
    """The peak allocation of a call, less its results."""

    def run():
        with fn.num_threads(2):  # scratch may grow with the number of threads
            return function(*arguments, **options)

    run()  # compiling allocates too
    # Each thread keeps its scratch, so only a new thread shows all that a call needs.
    with ThreadPoolExecutor(1) as fresh:
        tracemalloc.start()
        try:
            results = fresh.submit(run).result()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    return peak - sum(y.nbytes for y in as_tuple(results))


def test_the_measure_sees_a_temporary():
    x = zeros((1000, 1000))
    assert extra_bytes(lambda: np.add(x.copy(), x, dtype=np.float64)) >= x.nbytes


STREAMING = {
    "layer_norm": lambda x: fn.layer_norm(x, x[0], x[0], return_stats=True),
    "rms_norm": lambda x: fn.rms_norm(x, x[0]),
    "deep_norm": lambda x: fn.deep_norm(x, x, alpha=2),
    "layer_norm_backward": lambda x: fn.layer_norm_backward(x, x, x[0]),
    "rms_norm_backward": lambda x: fn.rms_norm_backward(x, x),
    "deep_norm_backward": lambda x: fn.deep_norm_backward(x, x, x, alpha=2),
    "add_layer_norm": lambda x: fn.add_layer_norm(x, x),
    "add_rms_norm": lambda x: fn.add_rms_norm(x, x),
    "add_rms_norm_backward": lambda x: fn.add_rms_norm_backward(x, x, x),
    "batch_norm": fn.batch_norm,
    "batch_norm_backward": lambda x: fn.batch_norm_backward(x, x),
    "dropout": lambda x: fn.dropout(x, 0.1, rng=0),
    "dropout_backward": lambda x: fn.dropout_backward(x, np.zeros(x.size // 8, np.uint8), 2),
    "sum": fn.sum,
    "sum of rows": lambda x: fn.sum(x, 1),
    "mean of columns": lambda x: fn.mean(x, 0),
    "mean_backward": lambda x: fn.mean_backward(x[0], x.shape, 0),
    "broadcast_to_backward": lambda x: fn.broadcast_to_backward(x, x.shape[1:]),
    "softmax": fn.softmax,
    "softmax_backward": lambda x: fn.softmax_backward(x, x),
    "cross_entropy": lambda x: fn.cross_entropy(x, np.zeros(len(x), int)),
    "cross_entropy_backward": lambda x: fn.cross_entropy_backward(1.0, x, np.zeros(len(x), int)),
    "rope": lambda x: fn.rope(x, x[0, ::2], x[0, 1::2]),
}


@each_layout
@pytest.mark.parametrize("name", STREAMING)
def test_streaming_operations(name, layout, dtype):
    x = zeros((4096, 1000), dtype, layout)
    assert extra_bytes(STREAMING[name], x) < x.nbytes / 5


@each_layout
@pytest.mark.parametrize("call", [call for call in LARGE_CALLS if call.family == "elementwise"], ids=str)
def test_elementwise_operations(call, layout, dtype):
    x = zeros((4096, 1000), dtype, layout)
    assert extra_bytes(call.example.call, dict.fromkeys(call.example.drawn, x)) < x.nbytes / 5


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "add_rms_norm", "softmax"])
def test_a_transposed_input_needs_no_temporary(name):
    x = zeros((1000, 4096)).T
    assert extra_bytes(STREAMING[name], x) < x.nbytes / 5


def test_a_transposed_input_does_not_overwrite_another_that_is_also_out(rng):
    x, dy = rng.standard_normal((40, 30), f32).T, rng.standard_normal((30, 40), f32)
    expected = fn.layer_norm_backward(dy, np.ascontiguousarray(x))
    np.testing.assert_equal(fn.layer_norm_backward(dy, x, out=(dy, None, None)), expected)


@pytest.mark.parametrize("op", ["layer_norm_backward", "rms_norm_backward"])
@pytest.mark.parametrize("shape", [(), (4096, 1)])
def test_gradient_that_is_constant_along_a_row(op, shape):
    x = zeros((4096, 1000))
    assert extra_bytes(getattr(fn, op), np.broadcast_to(zeros(shape), x.shape), x) < x.nbytes / 5


@pytest.mark.parametrize("dtype", [f32, f16])
def test_channel_axis_is_not_transposed(dtype):
    x = zeros((4, 128, 96, 96), dtype)
    assert extra_bytes(fn.layer_norm, x, axis=1) < x.nbytes / 5
    assert extra_bytes(fn.layer_norm_backward, x, x, axis=1) < x.nbytes / 5
    pooled = np.broadcast_to(x[:, :, :1, :1], x.shape)
    assert extra_bytes(fn.layer_norm_backward, pooled, x, axis=1) < x.nbytes / 5
    assert extra_bytes(fn.group_norm, x, 8) < x.nbytes / 5
    for laid_out in x, np.moveaxis(x, -1, 1):
        assert extra_bytes(fn.group_norm, laid_out, 8, order="K") < x.nbytes / 5
        assert extra_bytes(fn.group_norm_backward, laid_out, laid_out, 8, order="K") < x.nbytes / 5
        assert extra_bytes(fn.batch_norm_backward, laid_out, laid_out, order="K") < x.nbytes / 5
    assert extra_bytes(fn.mean, x, (0, 2, 3)) < x.nbytes / 5


def test_out_needs_no_temporary():
    x, out = zeros((4096, 1000)), zeros((4096, 1000))
    for function in fn.layer_norm, fn.softmax, fn.silu:
        assert extra_bytes(function, x, out=out) + out.nbytes < x.nbytes / 5


def test_the_gradient_of_a_loss_overwrites_its_logits():
    x = zeros((4096, 1000))
    assert extra_bytes(fn.cross_entropy_backward, 1.0, x, np.zeros(len(x), int), out=x) + x.nbytes < x.nbytes / 5


@each_layout
@pytest.mark.parametrize("rows", [2, 24])
def test_products_never_copy_a_whole_operand(rows, layout, dtype):
    big, small = zeros((4096, 4096), dtype, layout), zeros((rows, 4096), dtype)
    for a, b in (small, big), (small, big.T), (big, small.T), (big.T, small.T):
        assert extra_bytes(fn.matmul, a, b) < big.nbytes / 4


def test_linear_reads_narrow_and_unaligned_weights_in_place():
    x, narrow = zeros((4, 4096)), zeros((4096, 4096), bf16)
    unaligned = np.frombuffer(bytes(2 * narrow.nbytes + 1), f32, offset=1).reshape(narrow.shape)
    for weight in narrow, fn.pack_weight(narrow), unaligned:
        assert extra_bytes(fn.linear, x, weight) < narrow.nbytes / 4


@pytest.mark.parametrize("quantize", [None, "int8", "q8_0", "q4_0"])
def test_linear_updates_a_residual_stream_where_it_lies(quantize):
    x, weight, stream = zeros((8192, 32)), fn.pack_weight(zeros((1000, 32)), quantize=quantize), zeros((8192, 1000))
    assert extra_bytes(fn.linear, x, weight, residual=stream, out=stream) + stream.nbytes < stream.nbytes / 5


@pytest.mark.parametrize("layout", ["plain", "cut rows", "every other", "broadcast"])
def test_quantised_linear_keeps_a_byte_and_a_quarter_for_each_element_of_x(layout):
    x, weight = zeros((4096, 1024), f32, layout), fn.pack_weight(zeros((64, 1024)), quantize="q4_0")
    assert extra_bytes(fn.linear, x, weight) < 1.25 * x.size + (1 << 20)


def test_matmul_gradient_sums_a_broadcast_inside_the_product():
    dy, a, b = zeros((32, 2, 4, 512)), zeros((32, 2, 4, 512)), zeros((2, 512, 512))
    assert extra_bytes(fn.matmul_backward, dy, a, b) < 32 * b.nbytes / 8


def test_large_transposed_convolution_works_in_slabs():
    x, weight = zeros((1, 32, 96, 96, 96)), zeros((32, 4, 2, 2, 2))
    assert extra_bytes(fn.conv_transpose3d, x, weight, stride=2) < 0.15 * x.nbytes


@pytest.mark.parametrize("dtype", [f32, f16])
@pytest.mark.parametrize("op", ["conv3d", "conv_transpose3d"])
def test_convolutions_never_copy_a_whole_volume(op, dtype):
    x, weight = zeros((1, 16, 100, 100, 100), dtype), zeros((16, 16, 1, 1, 3), dtype)
    assert extra_bytes(getattr(fn, op), x, weight, padding=(0, 0, 1)) < x.nbytes / 4
    assert extra_bytes(getattr(fn, f"{op}_backward"), x, x, weight, padding=(0, 0, 1)) < x.nbytes / 4


def test_attention_stores_neither_the_scores_nor_a_broadcast_mask():
    q = zeros((1, 4096, 16))
    for options in {}, {"causal": True}, {"mask": np.ones(4096, bool)}:
        assert extra_bytes(fn.attention, q, q, q, **options) < 4096**2 / 4


def test_attention_gradient_takes_memory_linear_in_the_length():
    q = zeros((1, 16_384, 8))
    assert extra_bytes(fn.attention_backward, q, q, q, q, causal=True) < 3 * 4 * q.nbytes


def test_attention_gradient_writes_a_packed_array_where_it_lies():
    q, packed = zeros((8, 4, 128, 64)), zeros((8, 128, 3, 4, 64))
    y, logsumexp = fn.attention(q, q, q, return_stats=True)
    dq, *_ = out = tuple(packed.transpose(2, 0, 3, 1, 4))
    extra = extra_bytes(fn.attention_backward, q, q, q, q, y=y, logsumexp=logsumexp, out=out)
    assert extra + packed.nbytes < q.nbytes / 2
    assert extra_bytes(fn.rope_backward, dq, q[0, 0, :, :32], q[0, 0, :, :32], out=dq) + dq.nbytes < q.nbytes / 2


@pytest.mark.parametrize("dtype", [f32, bf16])
def test_attention_reads_a_shared_cache_in_place(dtype):
    cache = zeros((40_000, 2, 64), dtype).swapaxes(0, 1)[:, :32_768]
    assert extra_bytes(fn.attention, zeros((8, 1, 64), dtype), cache, cache) < cache.nbytes / 4
