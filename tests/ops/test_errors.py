"""Bad arguments raise the stated error and write nothing, even straight after a valid call that looks the same."""

import inspect

import numpy as np
import pytest
from numpy import inf, nan
from numpy.exceptions import AxisError
from support import as_tuple, f16, f32

import fastnorm as fn


def ones(*shape):
    return np.ones(shape, f32)


def refusals(op, valid, *faults):
    """Rows for `op`. A fault is the changed arguments, the error, and what the message names if not the change."""
    for index, (change, error, *named) in enumerate(faults):
        pattern = named[0] if named else "|".join(rf"\b{name}\b" for name in change)
        yield pytest.param(op, valid, change, error, pattern, id=f"{op}-{'-'.join(change)}-{index}")


def norm_rows():
    x = ones(4, 6)
    shared = [
        ({"weight": ones(5)}, ValueError),
        ({"weight": ones(2, 3)}, ValueError),
        ({"weight": (6,)}, TypeError, "normalized_shape"),
        *(({"eps": eps}, ValueError) for eps in (-1e-5, nan, inf)),
        ({"eps": "small"}, TypeError),
    ]
    axes = [({"axis": axis}, AxisError) for axis in (2, -3, (1, 2))]
    axes += [({"axis": axis}, TypeError) for axis in (1.0, (1.0,), "1")] + [({"axis": (1, -1)}, ValueError)]
    bias = {"bias": ones(7)}, ValueError
    for op, extra in ("layer_norm", {}), ("rms_norm", {}), ("deep_norm", {"gx": x, "alpha": 2}):
        valid = {"x": x, "weight": ones(6), "axis": 1} | extra
        own = [({"gx": ones(4, 5)}, ValueError), ({"alpha": "2"}, TypeError)] if extra else []
        yield from refusals(op, valid, *shared, *axes, *own, bias)
        own += [({"dy": ones(3, 6)}, ValueError), ({"rstd": ones(3, 1)}, ValueError)]
        own += [] if op == "rms_norm" else [({"mean": ones(5, 1), "rstd": ones(4, 1)}, ValueError, "mean")]
        yield from refusals(f"{op}_backward", valid | {"dy": x}, *shared, *axes, *own)
    yield from refusals("layer_norm", {"x": x, "axis": (0, 1)}, ({"axis": (0.0, 1.0)}, TypeError))
    yield from refusals(
        "rms_norm", {"x": ones(2, 64)}, ({"weight": (64,), "bias": ones(64)}, TypeError, "normalized_shape")
    )
    for op in "add_layer_norm", "add_rms_norm":
        yield from refusals(op, {"x": x, "residual": x}, *shared, bias, ({"residual": ones(3, 6)}, ValueError))
    yield from refusals(
        "group_norm",
        {"x": ones(2, 6, 5), "groups": 2},
        *(({"groups": groups}, ValueError) for groups in (0, -2, 4)),
        ({"groups": 2.0}, TypeError),
        ({"x": ones(6)}, ValueError),
        ({"weight": ones(2)}, ValueError),
        ({"eps": -1}, ValueError),
        ({"order": "F"}, ValueError),
        bias,
    )
    for op in "add_layer_norm_backward", "add_rms_norm_backward":
        faults = [({name: ones(3, 6)}, ValueError) for name in ("dy", "dsum")]
        yield from refusals(op, {"dy": x, "dsum": x, "total": x}, *shared, *faults, ({"total": None}, TypeError))
    yield from channel_norm_rows()


def channel_norm_rows():
    x, known = ones(2, 6, 5), {"mean": ones(6), "var": ones(6)}
    shared = [({name: value}, ValueError) for name, value in {"weight": ones(5), "eps": -1, "order": "F"}.items()]
    shared += [({"x": ones(6)}, ValueError), ({"mean": ones(5)}, ValueError)]
    running = [({"var": ones(2, 6)}, ValueError), ({"var": None}, ValueError), ({"mean": None}, ValueError)]
    dy = {"dy": ones(2, 6, 4)}, ValueError
    yield from refusals("batch_norm", {"x": x} | known, *shared, *running, ({"bias": ones(7)}, ValueError))
    yield from refusals("batch_norm_backward", {"dy": x, "x": x, "training": False} | known, *shared, *running, dy)
    own = ({"groups": 4}, ValueError), ({"groups": None}, TypeError), ({"rstd": ones(2, 2)}, ValueError)
    yield from refusals("group_norm_backward", {"dy": x, "x": x, "groups": 3}, *shared, *own, dy)


def product_rows():
    operands = {"a": ones(2, 3, 4), "b": ones(2, 4, 5)}
    # What is wrong with a matmul may be left for NumPy to say, in its own words.
    faults = [{"b": ones(2, 3, 5)}, {"b": ones(3, 4, 5)}, {"a": ones()}, {"transpose_a": True}, {"transpose_b": True}]
    faults = [(change, ValueError, None) for change in faults]
    yield from refusals("matmul", operands, *faults)
    yield from refusals(
        "matmul_backward", operands | {"dy": ones(2, 3, 5)}, *faults, ({"dy": ones(2, 3, 4)}, ValueError)
    )
    yield from refusals(
        "pack_weight", {"weight": ones(2, 3)}, *(({"weight": w}, ValueError) for w in (ones(3), ones(1, 2, 3)))
    )
    names = ({"quantize": name} for name in ("q5_0", "INT8", "", 8, True, ["int8"]))
    faults = [(change, ValueError) for change in (*names, {"weight": ones(3)})]
    yield from refusals("pack_weight", {"weight": ones(2, 3), "quantize": "int8"}, *faults)
    yield from refusals(
        "pack_quantized",
        {"blocks": np.zeros((2, 34), np.uint8), "format": "q8_0"},
        *(({"blocks": np.zeros(shape, np.uint8)}, ValueError) for shape in ((2, 33), (2, 18), (34,), (1, 2, 34))),
        *(({"blocks": np.zeros((2, 34), dtype)}, TypeError) for dtype in (np.int8, f32)),
        *(({"format": name}, ValueError) for name in ("int8", "Q8_0", None)),
        ({"format": "q4_0"}, ValueError, "multiple of 18"),
    )
    for weight in ones(5, 4), fn.pack_weight(ones(5, 4), quantize="int8"):
        yield from refusals(
            "linear",
            {"x": ones(3, 4), "weight": weight},
            ({"x": ones(3, 5)}, ValueError, "x|weight"),
            ({"x": ones()}, ValueError),
            ({"weight": ones(4)}, ValueError),
            ({"bias": ones(4)}, ValueError),
            ({"residual": ones(2, 5)}, ValueError),
            ({"activation": "tanh"}, ValueError),
        )


def convolution_rows():
    valid = {"x": ones(1, 2, 3, 3, 3), "weight": ones(2, 2, 1, 1, 1), "stride": 1, "groups": 1, "dilation": (1, 1, 1)}
    shared = [
        *(({name: value}, ValueError) for name in ("stride", "dilation") for value in (0, -1, (1, 1), (1, 0, 1))),
        *(({"padding": value}, ValueError) for value in (-1, (1, 1), ((0, 0), (0, -1), (0, 0)))),
        *(({"groups": value}, ValueError) for value in (0, 3)),
        *(({name: 1.0}, TypeError) for name in ("stride", "groups", "padding")),
        ({"dilation": (1, 1.0, 1)}, TypeError),
        ({"x": ones(3, 3, 3)}, ValueError),
        ({"x": ones(1, 7, 3, 3, 3)}, ValueError, "7"),
        ({"weight": ones(2, 2, 1, 1)}, ValueError),
        *(({"weight": ones(2, 2, *k)}, ValueError, "weight|kernel") for k in [(0, 1, 1), (1, 0, 1), (1, 1, 0)]),
    ]
    own = {
        "conv3d": [({"weight": ones(2, 2, 1, 11, 1)}, ValueError, "11"), ({"padding": "full"}, ValueError)],
        "conv_transpose3d": [
            ({"padding": (0, 17, 0)}, ValueError, "17"),
            ({"padding": "full"}, ValueError, "full"),
            *(({"output_padding": value}, ValueError) for value in (1, -1, (0, 0))),
        ],
    }
    for op, faults in own.items():
        yield from refusals(op, valid, *shared, *faults, ({"bias": ones(3)}, ValueError))
        gradient = {"dy": ones(1, 2, 3, 3, 4)}, ValueError
        yield from refusals(f"{op}_backward", valid | {"dy": valid["x"]}, *shared, *faults, gradient)
    options = [{"padding": 1}, {"output_padding": 1}, {"stride": 0}, {"groups": 2}, {"dilation": (1, 1)}]
    line = {"x": ones(1, 1, 1, 1, 2), "weight": ones(1, 1, 1, 1, 1)}
    yield from refusals("conv_transpose3d", line, *((change, ValueError) for change in options))


def dropout_rows():
    yield from refusals(
        "dropout", {"x": ones(40)}, *(({"p": p}, ValueError) for p in (-0.1, 1.1, nan)), ({"p": "1"}, TypeError)
    )
    lengths = [({"mask": np.ones(n, np.uint8)}, ValueError) for n in (0, 4, 6, 15, 17, 32)]
    yield from refusals("unpack_mask", {"mask": np.ones(16, np.uint8), "shape": (40,)}, *lengths[:2])
    yield from refusals(
        "dropout_backward",
        {"dy": ones(40), "mask": np.ones(16, np.uint8), "scale": 2},
        *lengths,
        ({"mask": np.ones(40, np.uint8)}, ValueError, "byte"),
        ({"mask": np.ones(16, bool)}, ValueError),
        ({"mask": np.ones((2, 40), bool)}, ValueError),
        ({"mask": ones(16)}, TypeError),
        *(({"scale": scale}, ValueError, "scale has to be 0") for scale in (0.5, -2, -inf, nan)),
    )


def reduction_rows():
    axes = [({"axis": 2}, AxisError), ({"axis": [0, -3]}, AxisError), ({"axis": (1, -1)}, ValueError)]
    axes += [({"axis": 1.0}, TypeError, None), ({"axis": (1.0,)}, TypeError, None)]
    for op in "sum", "mean":
        yield from refusals(op, {"a": ones(4, 6), "axis": 1}, *axes)
        yield from refusals(
            f"{op}_backward",
            {"dy": ones(4), "shape": (4, 6), "axis": 1},
            *axes,
            ({"dy": ones(6)}, ValueError),
            ({"dy": ones(1, 4)}, ValueError),
            ({"shape": (4, -6)}, ValueError),
            ({"shape": (4, 6.0)}, TypeError),
        )
    shapes = [({"shape": shape}, ValueError) for shape in [(3, 1), (1, 4, 6)]]
    yield from refusals(
        "broadcast_to_backward", {"dy": ones(4, 6), "shape": (4, 1)}, *shapes, ({"shape": (4, 1.0)}, TypeError)
    )
    yield from refusals("broadcast_to", {"array": ones(4, 1), "shape": (4, 6)}, ({"shape": (3, 6)}, ValueError))


def inference_rows():
    x = ones(4, 6)
    yield from refusals("softmax", {"x": x, "axis": 1}, ({"axis": 2}, AxisError), ({"axis": 1.0}, TypeError))
    yield from refusals("gelu", {"x": x}, ({"approximate": "sigmoid"}, ValueError))
    yield from refusals("swiglu", {"gate": x, "up": x}, ({"up": ones(4, 5)}, ValueError))
    yield from refusals(
        "rope",
        {"x": x, "cos": ones(4, 3), "sin": ones(4, 3)},
        ({"x": ones(4, 7)}, ValueError),
        ({"cos": ones(4, 6)}, ValueError),
        ({"sin": ones(5, 3)}, ValueError),
    )
    yield from refusals(
        "attention",
        {"q": ones(4, 3, 8), "k": ones(2, 5, 8), "v": ones(2, 5, 8)},
        ({"q": ones(8)}, ValueError),
        ({"k": ones(2, 5, 7)}, ValueError),
        ({"v": ones(2, 6, 8)}, ValueError),
        ({"k": ones(3, 5, 8), "v": ones(3, 5, 8)}, ValueError, "heads"),
        ({"mask": np.ones((3, 4), bool)}, ValueError),
        ({"mask": ones(2, 3, 5)}, ValueError),
        ({"mask": np.ones((3, 5), complex)}, TypeError),
        ({"scale": "1"}, TypeError),
        *(({"dropout": p}, ValueError) for p in (-0.1, 1.5, nan)),
        ({"dropout": "0.1"}, TypeError),
    )
    yield from refusals(
        "attention_backward",
        {"dy": ones(4, 3, 6), "q": ones(4, 3, 8), "k": ones(2, 5, 8), "v": ones(2, 5, 6)},
        ({"dy": ones(4, 3, 8)}, ValueError),
        ({"k": ones(2, 5, 7)}, ValueError),
        ({"y": ones(3, 6)}, ValueError),
        ({"logsumexp": ones(4, 3, 1)}, ValueError),
        ({"mask": np.ones((3, 4), bool)}, ValueError),
        ({"dropout": 2, "rng": 0}, ValueError, "dropout"),
        ({"dropout": 0.5}, ValueError, "rng"),
        ({"needs": (True, True)}, ValueError),
    )
    yield from refusals(
        "rope_backward",
        {"dy": ones(3, 8), "cos": ones(3, 4), "sin": ones(3, 4)},
        ({"dy": ones(3, 7)}, ValueError),
        ({"sin": ones(3, 8)}, ValueError),
    )


def training_rows():
    x, dy = ones(4, 6), ({"dy": ones(4, 5)}, ValueError)
    yield from refusals("gelu_backward", {"dy": x, "x": x}, dy, ({"approximate": "sigmoid"}, ValueError))
    yield from refusals("silu_backward", {"dy": x, "x": x}, dy)
    yield from refusals("swiglu_backward", {"dy": x, "gate": x, "up": x}, dy, ({"up": ones(6)}, ValueError))
    yield from refusals("softmax_backward", {"dy": x, "y": x}, dy, ({"axis": 2}, AxisError))
    yield from refusals(
        "linear_backward",
        {"dy": x, "x": ones(4, 3), "weight": ones(6, 3)},
        dy,
        ({"x": ones(4, 2)}, ValueError),
        ({"x": ones()}, ValueError),
        ({"weight": ones(3)}, ValueError),
        ({"needs": (True, True)}, ValueError),
    )
    valid = {"logits": x, "targets": np.array([0, 5, -100, 2])}
    faults = [
        *(({"targets": np.array([0, 1, 2, target])}, ValueError) for target in (-1, 6, 2**32, -(2**63))),
        ({"targets": np.uint64([0, 1, 2, 2**64 - 100])}, ValueError),
        *(({"targets": np.zeros(shape, int)}, ValueError) for shape in [(), (3,), (4, 1)]),
        *(({"targets": np.zeros(4, dtype)}, TypeError) for dtype in (f32, bool)),
        ({"logits": ones()}, ValueError),
        ({"ignore_index": 2**70}, ValueError),
        ({"ignore_index": -100.0}, TypeError),
    ]
    yield from refusals("cross_entropy", valid, *faults)
    yield from refusals("cross_entropy_backward", valid | {"dy": ones(4)}, *faults, dy)


def call(op, arguments):
    keywords = dict(arguments)
    positional = [keywords.pop(name) for name in "ab"] if op == "matmul" else []
    return getattr(fn, op)(*positional, **keywords)


@pytest.mark.parametrize(
    ("op", "valid", "change", "error", "pattern"),
    [
        *norm_rows(),
        *product_rows(),
        *convolution_rows(),
        *dropout_rows(),
        *reduction_rows(),
        *inference_rows(),
        *training_rows(),
    ],
)
def test_refusal(op, valid, change, error, pattern):
    results = as_tuple(call(op, valid))[: 1 if op == "dropout" else None]
    with pytest.raises(error, match=pattern):
        call(op, valid | change)
    if "out" in inspect.signature(getattr(fn, op)).parameters:
        out = {"out": results if len(results) > 1 else results[0]}
        call(op, valid | out)
        for y in results:
            y[...] = 77
        with pytest.raises(error):
            call(op, valid | change | out)
        assert all((y == 77).all() for y in results)


@pytest.mark.parametrize("kernel", [(0, 1, 1), (1, 0, 1), (1, 1, 0)])
def test_empty_float16_kernel(kernel):
    with pytest.raises(ValueError, match=r"weight|kernel"):
        fn.conv_transpose3d(np.ones((1, 1, 1, 1, 1), f16), np.ones((1, 1, *kernel), f16))


# The larger sizes wrap around in 64-bit arithmetic, some of them to a small number.
@pytest.mark.parametrize("size", [2**19, 2**22, 2**32 - 1, 2**62, 2**64])
def test_convolution_too_large_to_allocate(size):
    x, weight = ones(1, 1, 2, 2, 2), ones(1, 1, 1, 1, 1)
    with pytest.raises(MemoryError):
        fn.conv_transpose3d(x, weight, stride=size)
    with pytest.raises(MemoryError):
        fn.conv3d(x, weight, padding=size)


def test_other_results_too_large_to_allocate():
    column = np.broadcast_to(f32(1), (2**29, 1))
    square = np.broadcast_to(f32(1), (2**29, 2**29))
    for op, *arguments in ("matmul", column, column.T), ("sum_backward", f32(1), square.shape), ("silu", square):
        with pytest.raises(MemoryError):
            getattr(fn, op)(*arguments)
