"""Describe a call of an operation by its shapes, so that listing it allocates nothing."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]

DTYPES: dict[str, Any] = {"f32": np.float32, "f64": np.float64, "f16": np.float16, "bf16": ml_dtypes.bfloat16}

# Large arrays repeat a block of this prime length, which is quick and leaves no temporary in the peak memory.
_BLOCK = 262_139

# The array arguments of each operation: "x" has the workload's shape, and "w" a value for each feature.
_ARGUMENTS = {
    "layer_norm": "xww",
    "layer_norm_backward": "xxw",
    "rms_norm": "xw",
    "rms_norm_backward": "xxw",
    "deep_norm": "xxww",
    "deep_norm_backward": "xxxw",
    "add_layer_norm": "xxww",
    "add_rms_norm": "xxw",
    "add_layer_norm_backward": "xxxw",
    "add_rms_norm_backward": "xxxw",
    "swiglu": "xx",
    "swiglu_backward": "xxx",
    "gelu_backward": "xx",
    "softmax_backward": "xx",
}


class Problem(NamedTuple):
    """A function of fastnorm, by name, with its arguments."""

    op: str
    args: tuple[Any, ...]
    options: dict[str, Any]


@dataclass(frozen=True)
class Operand:
    """An array yet to be drawn: normal values, or for the type "mask" bools of which nine in ten are true."""

    shape: Shape
    dtype: str
    transposed: bool = False
    deviation: float = 1
    channels_last: bool = False

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Make the array. A transposed one has the same shape, with its last two axes swapped in memory."""
        count = min(math.prod(self.shape), _BLOCK)
        if self.dtype == "mask":
            block = rng.random(count) < 0.9
        else:
            block = rng.normal(0, self.deviation, count).astype(DTYPES[self.dtype])
        if self.channels_last:
            return np.moveaxis(np.resize(block, (self.shape[0], *self.shape[2:], self.shape[1])), -1, 1)
        if self.transposed:
            return np.resize(block, (*self.shape[:-2], self.shape[-1], self.shape[-2])).mT
        return np.resize(block, self.shape)


@dataclass(frozen=True)
class Workload:
    """A problem whose arrays are still `Operand`s. `flops` counts the products that a direct sum needs, twice."""

    op: str
    dtype: str
    size: str
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    flops: float = 0

    @property
    def name(self) -> str:
        """The label in asv and in the tables."""
        return f"{self.op} {self.dtype} {self.size}"

    def draw(self) -> Problem:
        """Make the arrays, the same on every call."""
        rng = np.random.default_rng(0)

        def value(item: Any) -> Any:
            return item.draw(rng) if isinstance(item, Operand) else item

        return Problem(self.op, tuple(map(value, self.args)), {key: value(v) for key, v in self.options.items()})


def _label(shape: Shape, **options: Any) -> str:
    return " ".join(["x".join(map(str, shape)), *(f"{k}={v}".replace(" ", "") for k, v in options.items())])


def streaming(op: str, dtype: str, shape: Shape, **options: Any) -> Workload:
    """Describe a norm, a reduction or an elementwise operation."""
    args = tuple(
        Operand(shape if kind == "x" else (shape[options.get("axis", -1)],), dtype) for kind in _ARGUMENTS.get(op, "x")
    )
    shown = {"axis": options["axis"]} if "axis" in options else {}
    return Workload(op, dtype, _label(shape, **shown), args, options)


def transposed(workload: Workload) -> Workload:
    """Describe the same call on a transposed view of its first array."""
    first, *others = workload.args
    return replace(workload, size=f"{workload.size} transposed", args=(replace(first, transposed=True), *others))


def dropout_backward(dtype: str, shape: Shape) -> Workload:
    """Describe dropout's gradient. The mask is bool, and each contender converts it to its own format."""
    return Workload("dropout_backward", dtype, _label(shape), (Operand(shape, dtype), Operand(shape, "mask"), 1.25))


def reshaping(op: str, dtype: str, dy: Shape, shape: Shape, **options: Any) -> Workload:
    """Describe the gradient of a reduction or a broadcast whose input had `shape`."""
    return Workload(op, dtype, f"{_label(dy)} to {_label(shape)}", (Operand(dy, dtype), shape), options)


def matmul(dtype: str, batch: Shape, m: int, k: int, n: int, layout: str = "NN", *, backward: bool = False) -> Workload:
    """Describe (m, k) @ (k, n). Each "T" of `layout` makes that operand a transposed view."""
    args = (Operand((*batch, m, k), dtype, layout[0] == "T"), Operand((*batch, k, n), dtype, layout[1] == "T"))
    size = f"{_label(args[0].shape)} @ {_label((k, n))} {layout}"
    flops = 2 * math.prod(batch) * m * k * n
    if backward:
        return Workload("matmul_backward", dtype, size, (Operand((*batch, m, n), dtype), *args), flops=2 * flops)
    return Workload("matmul", dtype, size, args, flops=flops)


def linear(weight_dtype: str, m: int, k: int, n: int, *, fused: bool = False) -> Workload:
    """Describe a float32 layer of k inputs and n outputs. A fused one also has SiLU and a residual."""
    size = f"{m}x{k} to {n}" + (f" {weight_dtype} weight" if weight_dtype != "f32" else "") + " fused" * fused
    # Scaled as in a real layer, or the activation would be timed on overflows and subnormals.
    args = (Operand((m, k), "f32"), Operand((n, k), weight_dtype, deviation=k**-0.5), Operand((n,), "f32"))
    options = {"activation": "silu", "residual": Operand((m, n), "f32")} if fused else {}
    return Workload("linear", "f32", size, args, options, 2 * m * k * n)


def linear_in_place(m: int, k: int, n: int) -> Workload:
    """Describe a float32 layer that adds its result to an array, as `linear(..., residual=h, out=h)` does."""
    return replace(linear("f32", m, k, n), op="linear_in_place", options={"residual": Operand((m, n), "f32")})


def quantized_linear(quantize: str, m: int, k: int, n: int) -> Workload:
    """Describe a layer on float32 data, whose weight each library rounds to this format ahead of time."""
    return replace(linear("f32", m, k, n), op="quantized_linear", dtype=quantize, options={"quantize": quantize})


def linear_backward(dtype: str, m: int, k: int, n: int) -> Workload:
    """Describe all three gradients of a layer of k inputs and n outputs."""
    args = tuple(Operand(shape, dtype) for shape in ((m, n), (m, k), (n, k)))
    return Workload("linear_backward", dtype, f"{m}x{k} to {n}", args, flops=4 * m * k * n)


def cross_entropy(dtype: str, rows: int, classes: int, *, backward: bool = False) -> Workload:
    """Describe the losses of some rows, or their gradient."""
    args = (
        Operand((rows,), dtype),
        Operand((rows, classes), dtype),
        np.random.default_rng(0).integers(classes, size=rows),
    )
    return Workload("cross_entropy" + "_backward" * backward, dtype, _label((rows, classes)), args[not backward :])


def _meetings(small: int, large: int, kernel: int, stride: int, padding: int) -> int:
    """Count the pairs of a position and a tap along one axis that miss the padding, which a kernel may skip."""
    return sum(0 <= position * stride + tap - padding < large for position in range(small) for tap in range(kernel))


def convolution(
    op: str, dtype: str, shape: Shape, channels: int, kernel: int, *, last: bool = False, **options: int
) -> Workload:
    """Describe either convolution, or its gradients, from `shape` to `channels`: channels-last with `last`."""
    stride, padding, groups = options.get("stride", 1), options.get("padding", 0), options.get("groups", 1)
    batch, inputs, *volume = shape
    if op.startswith("conv_transpose"):
        weight = (inputs, channels // groups, *[kernel] * len(volume))
        result = [(side - 1) * stride + kernel - 2 * padding + options.get("output_padding", 0) for side in volume]
        sides = zip(volume, result, strict=True)
    else:
        weight = (channels, inputs // groups, *[kernel] * len(volume))
        result = [(side + 2 * padding - kernel) // stride + 1 for side in volume]
        sides = zip(result, volume, strict=True)
    meetings = math.prod(_meetings(*pair, kernel, stride, padding) for pair in sides)
    flops, shapes = 2 * batch * meetings * math.prod(weight[:2]), [shape, weight, (channels,)]
    if op.endswith("_backward"):
        flops, shapes = 2 * flops, [(batch, channels, *result), shape, weight]
    size = f"{_label(shape)} to {channels} k{kernel} s{stride}" + (f" g{groups}" if groups > 1 else "")
    first, *others = shapes
    args = Operand(first, dtype, channels_last=last), *(Operand(each, dtype) for each in others)
    return Workload(op, dtype, size + " channels-last" * last, args, options, flops)


def pool(
    op: str, dtype: str, shape: Shape, size: int, stride: int, padding: int = 0, *, last: bool = False
) -> Workload:
    """Describe pooling, whose result keeps the layout of its input: channels-last with `last`."""
    args = (Operand(shape, dtype, channels_last=last), size, stride, padding)
    return Workload(op, dtype, f"{_label(shape)} k{size} s{stride}" + " channels-last" * last, args, {"order": "K"})


def group_norm(dtype: str, shape: Shape, groups: int) -> Workload:
    """Describe a group norm with a weight and a bias."""
    channel = Operand(shape[1:2], dtype)
    return Workload(
        "group_norm", dtype, _label(shape, groups=groups), (Operand(shape, dtype), groups, channel, channel)
    )


def channel_norm(op: str, dtype: str, shape: Shape, *groups: int, channels_last: bool = False) -> Workload:
    """Describe a batch norm, or the gradients of a batch or group norm, whose result lies as its input does."""
    x, channel = Operand(shape, dtype, channels_last=channels_last), Operand(shape[1:2], dtype)
    args = (x, x, *groups, channel) if op.endswith("_backward") else (x, *groups, channel, channel)
    size = _label(shape) + "".join(f" groups={count}" for count in groups) + " channels last" * channels_last
    return Workload(op, dtype, size, args, {"order": "K"})


def rope(dtype: str, shape: Shape) -> Workload:
    """Describe a rotation whose angles all heads share."""
    table = Operand((shape[-2], shape[-1] // 2), dtype)
    return Workload("rope", dtype, _label(shape), (Operand(shape, dtype), table, table))


def attention(
    dtype: str, q: Shape, kv_heads: int, keys: int, *, causal: bool = False, backward: bool = False
) -> Workload:
    """Describe attention. Libraries align a causal mask alike only if there are as many keys as queries."""
    cache = Operand((q[0], kv_heads, keys, q[-1]), dtype)
    size = f"{_label(q)} on {kv_heads}x{keys} keys" + " causal" * causal
    flops = (2 if causal else 4) * math.prod(q) * keys
    args, options = (Operand(q, dtype), cache, cache), {"causal": causal}
    if backward:
        return Workload("attention_backward", dtype, size, (args[0], *args), options, 2.5 * flops)
    return Workload("attention", dtype, size, args, options, flops)
