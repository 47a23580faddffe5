"""The table of calls behind the embedding tests. A new function joins all of them by adding rows to ``CALLS``.

Give a function one row for each path through its kernels, in sizes that leave a tail after every vector and tile, and
one row named "large" that is worth several threads.
"""

import inspect
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import fastnorm

FLOAT_TYPES = [np.dtype(t) for t in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]
FLOAT32, FLOAT64, FLOAT16, BFLOAT16 = FLOAT_TYPES

# What rounding in another order may change, as a share of a result's largest value.
_ROUNDING = {FLOAT32: 1e-4, FLOAT64: 1e-11, FLOAT16: 3e-3, BFLOAT16: 2e-2}


@dataclass(frozen=True)
class Drawn:
    """Stands in a row for an array that is drawn when the row is used."""

    shape: tuple
    kind: str
    dtype: np.dtype | None = None

    def draw(self, rng, dtype):
        if self.kind == "floats":
            return rng.standard_normal(self.shape).astype(self.dtype or dtype)
        if self.kind == "statistics":
            return rng.uniform(0.5, 1.5, self.shape)
        keep = rng.random(self.shape) < 0.7
        return keep if self.kind == "bools" else np.packbits(keep, bitorder="little")


def f(*shape, dtype=None):
    """Floats of the type under test, unless the row fixes another."""
    return Drawn(shape, "floats", dtype)


def stats(*shape):
    return Drawn(shape, "statistics")


def bools(*shape):
    return Drawn(shape, "bools")


def bits(*shape):
    """A packed mask without padding, so that reading one more byte is an error."""
    return Drawn((math.prod(shape),), "bits")


class Call:
    """One row: a function's name, a name for the case, and the arguments.

    ``batch`` lists the arguments whose first axis counts items that must not affect each other's bits in the first
    result. ``packed`` passes the second argument through ``pack_weight``. ``only`` limits the types, for rows that mix
    them.
    """

    def __init__(self, op, name, *args, batch=(), packed=False, only=FLOAT_TYPES, **kwargs):
        self.op, self.name, self.batch, self.packed, self.dtypes = op, name, batch, packed, only
        self.arguments = dict(enumerate(args)) | kwargs
        self.is_large = name.startswith("large")

    def __repr__(self):
        return f"{self.op}-{self.name.replace(' ', '_')}"

    @property
    def takes_out(self):
        return "out" in inspect.signature(getattr(fastnorm, self.op)).parameters

    def arrays(self, dtype=FLOAT32):
        """Draw the array arguments, by position or keyword. They are the same every time."""
        rng = np.random.default_rng(0)
        return {key: value.draw(rng, dtype) for key, value in self.arguments.items() if isinstance(value, Drawn)}

    def run(self, arrays, out=None):
        """Make the call and return a list of its results, which is also the form that ``out`` takes."""
        arguments = self.arguments | arrays
        if self.packed:
            arguments[1] = fastnorm.pack_weight(arguments[1])
        if out is not None:
            arguments["out"] = tuple(out) if self.count_out(out) > 1 else out[0]
        positional = [arguments.pop(key) for key in list(arguments) if isinstance(key, int)]
        result = getattr(fastnorm, self.op)(*positional, **arguments)
        if self.op == "pack_weight":
            return [result.unpack()]
        return list(result) if isinstance(result, tuple) else [result]

    def count_out(self, results):
        """Return how many of the results ``out=`` holds."""
        return len(results) if self.op.endswith("_backward") or self.op.startswith("add_") else 1

    def blank_out(self, results):
        """Make arrays for ``out=``, full of NaN so that an element left unwritten shows."""
        return [np.full(np.shape(y), np.nan, y.dtype) for y in results[: self.count_out(results)]]


def same_bits(results, expected):
    return [(y.dtype, y.shape, y.tobytes()) for y in results] == [(y.dtype, y.shape, y.tobytes()) for y in expected]


def assert_same_values(results, expected, dtype, note=""):
    """Assert that two lists of results differ by no more than the rounding of ``dtype``."""
    for y, wanted in zip(results, expected, strict=True):
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype), note
        y, wanted = np.asarray(y, np.float64), np.asarray(wanted, np.float64)
        limit = _ROUNDING[dtype] * np.abs(wanted).max()
        error = np.abs(y - wanted).max()
        assert error <= limit, f"{note}: off by {error:.3g}, where rounding explains {limit:.3g}"


def _norms():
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
        x, w = f(*shape), f(*size)
        yield Call("layer_norm", name, x, w, w, axis=axis, return_stats=True, batch=[0])
        yield Call("rms_norm", name, x, w, axis=axis, return_stats=True, batch=[0])
        yield Call("deep_norm", name, x, x, w, w, alpha=1.5, axis=axis, batch=[0, 1])
        yield Call("layer_norm_backward", name, x, x, w, axis=axis, batch=[0, 1])
        yield Call("rms_norm_backward", name, x, x, w, axis=axis, batch=[0, 1])
        yield Call("deep_norm_backward", name, x, x, x, w, alpha=1.5, axis=axis, batch=[0, 1, 2])
        if axis == -1:
            yield Call("add_layer_norm", name, x, x, w, w, batch=[0, 1])
            yield Call("add_rms_norm", name, x, x, w, w, batch=[0, 1])
    x, wide = f(7, 67), f(67, dtype=FLOAT32)
    yield Call("layer_norm", "no weight", x, batch=[0])
    yield Call("layer_norm", "mixed types", x, wide, wide, only=[BFLOAT16])
    yield Call("layer_norm_backward", "mixed types", x, x, wide, only=[BFLOAT16])
    yield Call("layer_norm_backward", "given statistics", x, x, mean=stats(7, 1), rstd=stats(7, 1))
    yield Call("rms_norm_backward", "given statistics", x, x, f(67), rstd=stats(7, 1))
    yield Call("group_norm", "groups", f(3, 6, 5, 7), 2, f(6), f(6), batch=[0])
    yield Call("group_norm", "instances", f(2, 5, 19), 5, batch=[0])
    yield Call("group_norm", "no volume", f(4, 21), 3, f(21), f(21), batch=[0])
    yield Call("group_norm", "large", f(2, 12, 21, 23, 25), 4, f(12), f(12), batch=[0])


def _products():
    nt, tn = {"transpose_b": True}, {"transpose_a": True}
    cases = {  # the shapes of a, b and the result, and the options
        "tiny": ((37, 3, 3), (37, 3, 3), (37, 3, 3), {}),
        "small": ((13, 17), (17, 19), (13, 19), {}),
        "few rows": ((2, 131), (131, 203), (2, 203), {}),
        "few rows NT": ((3, 131), (203, 131), (3, 203), nt),
        "few columns": ((203, 131), (131, 2), (203, 2), {}),
        "NT": ((29, 37), (43, 37), (29, 43), nt),
        "TN": ((37, 29), (37, 43), (29, 43), tn),
        "TT": ((37, 29), (43, 37), (29, 43), tn | nt),
        "broadcast": ((2, 1, 7, 9), (3, 9, 21), (2, 3, 7, 21), {}),
        "matrix by vector": ((23, 67), (67,), (23,), {}),
        "vector by matrix": ((67,), (67, 23), (23,), {}),
        "dot": ((67,), (67,), (), {}),
        "large blocked": ((151, 601), (601, 275), (151, 275), {}),
        "large few rows NT": ((2, 515), (1031, 515), (2, 1031), nt),
        "large batch": ((23, 61, 63), (23, 63, 65), (23, 61, 65), {}),
    }
    for name, (a, b, y, options) in cases.items():
        yield Call("matmul", name, f(*a), f(*b), **options)
        if y:
            yield Call("matmul_backward", name, f(*y), f(*a), f(*b), **options)
    yield Call("matmul", "mixed types", f(13, 17), f(17, 19, dtype=BFLOAT16), only=[FLOAT32])

    yield Call("pack_weight", "tails", f(77, 37))
    yield Call("pack_weight", "large", f(515, 517))
    layers = {  # rows, inputs, outputs, activation
        "one row": (1, 67, 83, None),
        "few rows": (3, 67, 83, "relu"),
        "many rows": (41, 67, 83, "gelu"),
        "one output": (9, 67, 1, "silu"),
        "large one row": (1, 515, 1031, "gelu_tanh"),
        "large": (101, 601, 275, "silu"),
    }
    for name, (m, k, n, activation) in layers.items():
        arguments, options = (f(m, k), f(n, k), f(n)), {"activation": activation, "residual": f(m, n)}
        yield Call("linear", f"{name} plain", *arguments, **options)
        yield Call("linear", f"{name} packed", *arguments, **options, packed=True, batch=[0, "residual"])
    narrow = f(83, 67, dtype=BFLOAT16)
    yield Call("linear", "mixed types plain", f(9, 67), narrow, only=[FLOAT32])
    yield Call("linear", "mixed types packed", f(9, 67), narrow, packed=True, batch=[0], only=[FLOAT32])


def _convolutions():
    cases = {  # batch, channels in and out, volume, kernel, stride, padding, dilation, groups
        "dense": (2, 5, 19, (4, 5, 7), 3, 1, 1, 1, 1),
        "pointwise": (2, 19, 7, (3, 4, 5), 1, 1, 0, 1, 1),
        "kernel as stride": (3, 12, 9, (4, 6, 10), 2, 2, 0, 1, 1),
        "strided": (2, 7, 17, (5, 7, 9), 3, 2, 1, 1, 1),
        "stride over kernel": (2, 3, 5, (5, 5, 8), 2, 3, 0, 1, 1),
        "dilated": (2, 4, 6, (5, 6, 7), 3, 1, 1, 2, 1),
        "grouped": (2, 6, 10, (4, 5, 7), 3, 1, 1, 1, 2),
        "depthwise": (2, 5, 5, (3, 4, 21), 3, 1, 1, 1, 5),
        "strided depthwise": (2, 5, 5, (4, 4, 38), 4, 2, 1, 1, 5),
        "one input": (2, 1, 18, (3, 4, 19), 3, 1, 1, 1, 1),
        "one output": (2, 18, 1, (3, 4, 19), 3, 1, 1, 1, 1),
        "winograd": (2, 16, 17, (6, 7, 9), 3, 1, 1, 1, 1),
        "large": (2, 17, 19, (9, 11, 13), 3, 1, 1, 1, 1),
        "large strided": (1, 33, 35, (12, 14, 18), 4, 2, 1, 1, 1),
    }
    for name, (n, c_in, c_out, volume, kernel, stride, padding, dilation, groups) in cases.items():
        # Every volume is tiled exactly, so the transposed convolution maps y's shape back to x's.
        reduced = [(size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 for size in volume]
        x, y, w = f(n, c_in, *volume), f(n, c_out, *reduced), f(c_out, c_in // groups, kernel, kernel, kernel)
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        yield Call("conv3d", name, x, w, f(c_out), **options, batch=[0])
        yield Call("conv3d_backward", name, y, x, w, **options, batch=[0, 1])
        yield Call("conv_transpose3d", name, y, w, f(c_in), **options, batch=[0])
        yield Call("conv_transpose3d_backward", name, x, y, w, **options, batch=[0, 1])
    yield Call("conv3d", "same", f(3, 4, 5, 6), f(7, 3, 2, 3, 4), padding="same")
    yield Call("conv_transpose3d", "output padding", f(3, 2, 3, 5), f(3, 7, 1, 2, 3), stride=2, output_padding=1)


def _dropouts():
    for name, shape in {"one byte": (5,), "tails": (7, 67), "large": (515, 517)}.items():
        yield Call("dropout", name, f(*shape), 0.25, rng=1)
        yield Call("dropout_backward", name, f(*shape), bits(*shape), 1.25)
        yield Call("pack_mask", name, bools(*shape), only=[FLOAT32])
        yield Call("unpack_mask", name, bits(*shape), shape, only=[FLOAT32])
    yield Call("dropout_backward", "bool mask", f(7, 67), bools(67), 1.25)


def _reductions():
    cases = {  # the shape and the axes
        "all": ((7, 67), (0, 1)),
        "rows": ((7, 67), (1,)),
        "short rows": ((67, 3), (1,)),
        "columns": ((37, 67), (0,)),
        "short inner": ((5, 67, 3), (1,)),
        "outer and inner": ((5, 7, 19), (0, 2)),
        "large all": ((515, 517), (0, 1)),
        "large rows": ((515, 517), (1,)),
        "large columns": ((515, 517), (0,)),
        "large short inner": ((90001, 3), (0,)),
    }
    for name, (shape, axes) in cases.items():
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        yield Call("sum", name, f(*shape), axes)
        yield Call("mean", name, f(*shape), axes, keepdims=True)
        yield Call("sum_backward", name, f(*kept), shape, axes)
        yield Call("mean_backward", name, f(*kept), shape, axes)
        yield Call("broadcast_to_backward", name, f(*shape), kept)
    yield Call("broadcast_to", "rows", f(1, 67), (7, 67))


def _inference():
    for name, shape in {"short": (9, 3), "tails": (7, 67), "long": (3, 9001), "large": (515, 517)}.items():
        yield Call("softmax", name, f(*shape), batch=[0])
        yield Call("gelu", name, f(*shape))
        yield Call("silu", name, f(*shape))
        yield Call("swiglu", name, f(*shape), f(*shape))
    yield Call("softmax", "channels", f(3, 13, 35), 1, batch=[0])
    yield Call("gelu", "tanh", f(7, 67), approximate="tanh")

    for name, (heads, length, half) in {"tails": (3, 7, 19), "large": (9, 451, 33)}.items():
        x, table = f(heads, length, 2 * half), f(length, half)
        yield Call("rope", name, x, table, table)
        yield Call("rope", f"{name} interleaved", x, table, table, interleaved=True)

    cases = {  # query heads, key heads, queries, keys, features, options
        "one query": (4, 2, 1, 131, 19, {}),
        "one query masked": (3, 3, 1, 131, 19, {"mask": bools(131)}),
        "few queries causal": (2, 1, 3, 70, 19, {"causal": True}),
        "many queries": (3, 3, 37, 41, 19, {}),
        "many queries causal": (4, 2, 37, 70, 35, {"causal": True}),
        "bool mask": (2, 2, 37, 41, 19, {"mask": bools(2, 1, 1, 41)}),
        "additive mask": (2, 2, 37, 41, 19, {"mask": f(37, 41)}),
        "large one query": (4, 2, 1, 1031, 67, {}),
        "large": (2, 2, 131, 301, 35, {"causal": True}),
    }
    for name, (heads, key_heads, queries, keys, width, options) in cases.items():
        cache = f(2, key_heads, keys, width)
        yield Call("attention", name, f(2, heads, queries, width), cache, cache, **options)


CALLS = [*_norms(), *_products(), *_convolutions(), *_dropouts(), *_reductions(), *_inference()]
SMALL_CALLS = [call for call in CALLS if not call.is_large]
LARGE_CALLS = [call for call in CALLS if call.is_large]
OPERATIONS = sorted({call.op for call in CALLS})


def find(name):
    """Return the row with this test id."""
    return next(call for call in CALLS if repr(call) == name)
