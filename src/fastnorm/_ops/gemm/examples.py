"""Calls of the matrix products, for warm-up, the demo and the tests."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from fastnorm._ops.common.example import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    Demo,
    Drawn,
    Example,
    WarmUpOnly,
    data,
    promoted,
    weights,
)
from fastnorm._ops.gemm.packed_weight import pack_quantized, pack_weight

QUANTIZED_FORMATS = "int8", "q8_0", "q4_0"
STORED_FORMATS = {"q4_1": 160, "q5_0": 176, "q5_1": 192, "q4_k": 144, "q5_k": 176, "q6_k": 210}  # bytes of 256 weights
_THIN = (2, 300, 300), (300, 1, 300), (300, 300, 1)  # products that are streamed or shallow, in either order


def _matmul_paths() -> Iterator[Example]:
    nt, tn = {"transpose_b": True}, {"transpose_a": True}
    # The shapes of a, b and the result, and the options.
    cases: dict[str, tuple[Any, ...]] = {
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
        "large streamed": ((7, 131), (131, 531), (7, 531), {}),
        "large outer": ((301, 2), (2, 531), (301, 531), {}),
        "dot": ((67,), (67,), (), {}),
        "large blocked": ((151, 601), (601, 275), (151, 275), {}),
        "large few rows NT": ((2, 515), (1031, 515), (2, 1031), nt),
        "large batch": ((23, 61, 63), (23, 63, 65), (23, 61, 65), {}),
    }
    for name, (a, b, y, options) in cases.items():
        yield Example("matmul", name, data(*a), weights(*b), **options, warms=False)
        if y:
            yield Example("matmul_backward", name, promoted(*y), data(*a), weights(*b), **options, warms=False)
    yield Example("matmul", "mixed types", data(13, 17), weights(17, 19), dtypes=[FLOAT32], weights_dtype=BFLOAT16)


def _matmul_variants() -> Iterator[Example]:
    """Each path with either operand on the left, on any CPU: a narrow result is computed as its transpose.

    These reach every kernel that the cases above do, with fewer plans.
    """
    for rows, depth, columns in (4, 4, 4), (16, 300, 20), (2, 300, 20), (16, 300, 1), (2, 4, 1), *_THIN:
        a = data(rows, depth).through(np.asfortranarray)
        yield WarmUpOnly("matmul", "a by columns", a, weights(depth, columns))
        yield WarmUpOnly("matmul", "b by rows", data(rows, depth), weights(depth, columns))
        yield WarmUpOnly("matmul", "b by columns", data(rows, depth), weights(columns, depth), transpose_b=True)
    # Either gradient may be small, blocked or made of dot products, and a transposed operand swaps its factors.
    for rows, depth, columns in (20, 20, 20), (2, 2, 300), (300, 2, 2), *_THIN:
        for dy in promoted(rows, columns), promoted(rows, columns).through(np.asfortranarray):
            yield WarmUpOnly("matmul_backward", "NN", dy, data(rows, depth), weights(depth, columns))
            a, b = data(depth, rows), weights(columns, depth)
            yield WarmUpOnly("matmul_backward", "TT", dy, a, b, transpose_a=True, transpose_b=True)


def _linear_paths() -> Iterator[Example]:
    yield Example("pack_weight", "tails", data(77, 37))
    yield Example("pack_weight", "large", data(515, 517))
    layers = {  # rows, inputs, outputs, activation
        "one row": (1, 67, 83, None),
        "few rows": (3, 67, 83, "relu"),
        "many rows": (41, 67, 83, "gelu"),
        "one output": (9, 67, 1, "silu"),
        "large one row": (1, 515, 1031, "gelu_tanh"),
        "large": (101, 601, 275, "silu"),
    }
    for name, (m, k, n, activation) in layers.items():
        x, weight, bias = data(m, k), weights(n, k), weights(n)
        packed = weight.through(pack_weight)
        options: dict[str, Any] = {"activation": activation, "residual": data(m, n)}
        yield Example("linear", f"{name} plain", x, weight, bias, **options)
        yield Example("linear", f"{name} packed", x, packed, bias, **options, batch=[0, "residual"])
    yield WarmUpOnly("linear", "streamed", data(2, 300), weights(300, 300).through(np.asfortranarray))
    x, weight = data(9, 67), weights(83, 67)
    mixed: dict[str, Any] = {"dtypes": [FLOAT32], "weights_dtype": BFLOAT16}
    yield Example("linear", "mixed types plain", x, weight, **mixed)
    yield Example("linear", "mixed types packed", x, weight.through(pack_weight), batch=[0], **mixed)


def _signs(*shape: int) -> Drawn:
    """-1, 0 and 1, which lose nothing in 8 bits, so that a quantised product is as close to its twin as any other."""
    return Drawn(shape, "data", lambda rng, size, dtype: rng.integers(-1, 2, size, np.int8).astype(dtype))


def _quantized(format: str, *shape: int) -> Drawn:
    return weights(*shape).through(partial(pack_weight, quantize=format))


def _stored_blocks(*shape: int) -> Drawn:
    """Any two bytes below 0x7C are a finite scale."""
    return Drawn(shape, np.dtype(np.uint8), lambda rng, size, _: rng.integers(0x7C, size=size, dtype=np.uint8))


def _quantized_paths() -> Iterator[Example]:
    yield Example("pack_weight", "quantised", data(77, 37), quantize="q4_0")
    yield Example("pack_quantized", "tails", _stored_blocks(77, 3 * 18), "q4_0", dtypes=[FLOAT32])
    yield Example("pack_quantized", "large", _stored_blocks(515, 17 * 34), "q8_0", dtypes=[FLOAT32])
    # Each format compiles a kernel for each type, and the 16-bit types differ only in code that the formats share.
    layers = {  # format, rows, inputs, outputs, activation, types
        "int8 many rows": ("int8", 41, 131, 83, "gelu", [FLOAT32, FLOAT16]),
        "q8_0 few rows": ("q8_0", 3, 67, 83, "relu", [FLOAT32]),
        "q4_0 one row": ("q4_0", 1, 67, 83, None, [FLOAT32, BFLOAT16]),
        "large int8": ("int8", 101, 601, 275, "silu", [FLOAT32]),
        "large q4_0 one row": ("q4_0", 1, 515, 1031, None, [FLOAT32]),
    }
    for name, (format, m, k, n, activation, dtypes) in layers.items():
        options: dict[str, Any] = {"activation": activation, "residual": data(m, n), "batch": [0, "residual"]}
        layer = _signs(m, k), _quantized(format, n, k), weights(n)
        yield Example("linear", name, *layer, **options, dtypes=dtypes, warms=False)
    for format in QUANTIZED_FORMATS:
        yield WarmUpOnly("linear", format, _signs(1, 1), _quantized(format, 1, 1), dtypes=[FLOAT32, FLOAT16, BFLOAT16])
    for format, size in STORED_FORMATS.items():
        weight = _stored_blocks(1, size).through(partial(pack_quantized, format=format))
        yield WarmUpOnly("linear", format, _signs(1, 256), weight, dtypes=[FLOAT32, FLOAT16, BFLOAT16])


def _linear_gradients() -> Iterator[Example]:
    layers = {  # rows, inputs, outputs
        "small": ((3, 5), 17, 19),
        "one row": ((), 67, 83),
        "one input": ((67,), 1, 83),
        "blocked": ((301,), 19, 67),
        "large": ((3, 101), 275, 203),
        "large split": ((4501,), 35, 53),
    }
    for name, (rows, k, n) in layers.items():
        yield Example("linear_backward", name, data(*rows, n), data(*rows, k), weights(n, k), warms=False)
    # Either product may be small, blocked or made of dot products, and a narrow one swaps its factors.
    for m, k, n in (2, 20, 300), (300, 2, 2), (2, 1, 300), (16, 1, 300), (4, 1, 4), *_THIN:
        for dy in data(m, n), data(m, n).through(np.asfortranarray):
            yield WarmUpOnly("linear_backward", "by rows", dy, data(m, k), weights(n, k))
            x, weight = (array.through(np.asfortranarray) for array in (data(m, k), weights(n, k)))
            yield WarmUpOnly("linear_backward", "by columns", dy, x, weight)


def _demos() -> Iterator[Demo]:
    title, a, b = "12 x (256 x 64 @ 64 x 256)", data(12, 256, 64), weights(12, 64, 256)
    yield Demo("matmul", title, a, b, numpy=np.matmul)
    yield Demo("matmul_backward", title, promoted(12, 256, 256), a, b, numpy=lambda dy, a, b: (dy @ b.mT, a.mT @ dy))
    layer = data(16, 768), weights(3072, 768).through(pack_weight), weights(3072)
    yield Demo("linear", "16 x 768 to 3072, packed", *layer, numpy=lambda x, weight, bias: x @ weight.T + bias)
    layer = data(256, 768), data(256, 384), weights(768, 384)
    yield Demo("linear_backward", "256 x 384 to 768", *layer, numpy=lambda dy, x, w: (dy @ w, dy.T @ x, dy.sum(0)))


EXAMPLES = [
    *_matmul_paths(),
    *_matmul_variants(),
    *_linear_paths(),
    *_quantized_paths(),
    *_linear_gradients(),
    *_demos(),
]
