"""The operations as ONNX graphs. Weights are constants, which lets a runtime pack them ahead of time.

Each function returns the ways to state its problem, and a runtime is timed on the one that suits it best.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from ..harness.timing import Call, fastest
from . import rounding

Feed = dict[str, np.ndarray]
_CONTRIB = "com.microsoft"


class Way(NamedTuple):
    """A serialised model and its inputs. `axes` make a channels-first view of a result that is not."""

    model: bytes
    feed: Feed
    axes: tuple[int, ...] | None = None


def best_call(
    run: Callable[[bytes, Feed], Call], describe: Callable[..., list[Way]], *args: Any, **options: Any
) -> Call:
    """Give a runtime each way that `describe` knows, and return the quickest."""

    def call_of(way: Way) -> Call:
        call = run(way.model, way.feed)
        return (lambda: call()[0].transpose(way.axes)) if way.axes else call

    return fastest(*map(call_of, describe(*args, **options)))


class _Graph:
    """A graph under construction, whose values go by the names that its methods return."""

    def __init__(self) -> None:
        self.feed: Feed = {}
        self.constants: dict[str, np.ndarray] = {}
        self.nodes: list[NodeProto] = []

    def input(self, array: np.ndarray) -> str:
        if array.dtype == ml_dtypes.bfloat16:
            raise NotImplementedError("the runtimes take no bfloat16 array")
        if not array.flags.c_contiguous:
            # The runtime would copy a transposed view, whereas it folds this node into a product.
            *batch, rows, columns = range(array.ndim)
            return self.node("Transpose", self.input(array.mT), perm=[*batch, columns, rows])
        name = f"input{len(self.feed)}"
        self.feed[name] = array
        return name

    def node(self, op: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Add a node. An array among its inputs becomes a constant."""
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"constant{len(self.constants)}")
            if not isinstance(value, str):
                self.constants[names[-1]] = value
        self.nodes.append(helper.make_node(op, names, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def silu(self, x: str) -> str:
        return self.node("Mul", x, self.node("Sigmoid", x))

    def ways(self, *outputs: str, axes: tuple[int, ...] | None = None) -> list[Way]:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feed.items()
        ]
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        graph = helper.make_graph(self.nodes, "graph", inputs, [ValueInfoProto(name=n) for n in outputs], constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIB, 1)]
        return [Way(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), self.feed, axes)]


def _single(op: str, x: np.ndarray, *constants: np.ndarray, **attributes: Any) -> list[Way]:
    graph = _Graph()
    return graph.ways(graph.node(op, graph.input(x), *constants, **attributes))


def _add_norm(op: str, x: np.ndarray, residual: np.ndarray, *affine: np.ndarray) -> list[Way]:
    graph = _Graph()
    total = graph.node("Add", graph.input(x), graph.input(residual))
    return graph.ways(graph.node(op, total, *affine), total)


def _reduce(op: str, x: np.ndarray, axis: tuple[int, ...]) -> list[Way]:
    return _single(op, x, np.array(axis), keepdims=0)


def _on_image(op: str, x: np.ndarray, *constants: np.ndarray, **attributes: Any) -> list[Way]:
    """ONNX is channels-first. Channels-last data comes so for free, or as it lies, between transposes."""
    ways = _single(op, np.ascontiguousarray(x), *constants, **attributes)
    if x.flags.c_contiguous:
        return ways
    graph, to_last, to_first = _Graph(), (0, *range(2, x.ndim), 1), (0, x.ndim - 1, *range(1, x.ndim - 1))
    y = graph.node(
        op, graph.node("Transpose", graph.input(x.transpose(to_last)), perm=to_first), *constants, **attributes
    )
    return ways + graph.ways(graph.node("Transpose", y, perm=to_last), axes=to_first)


def _convolve(
    op: str, *arrays: np.ndarray, stride: int = 1, padding: int = 0, groups: int = 1, **extra: int
) -> list[Way]:
    rank = arrays[0].ndim - 2
    attributes: dict[str, Any] = {name: [value] * rank for name, value in extra.items()}
    return _on_image(op, *arrays, strides=[stride] * rank, pads=[padding] * 2 * rank, group=groups, **attributes)


def _pool(op: str, x: np.ndarray, size: int, stride: int, padding: int, order: str, **attributes: int) -> list[Way]:
    rank = x.ndim - 2
    window = {"kernel_shape": [size] * rank, "strides": [stride] * rank, "pads": [padding] * 2 * rank}
    return _on_image(op, x, **window, **attributes)


max_pool = partial(_pool, "MaxPool")
avg_pool = partial(_pool, "AveragePool", count_include_pad=1)
rms_norm = partial(_single, "RMSNormalization")
add_layer_norm = partial(_add_norm, "LayerNormalization")
add_rms_norm = partial(_add_norm, "RMSNormalization")
sum = partial(_reduce, "ReduceSum")
mean = partial(_reduce, "ReduceMean")
conv_transpose3d = partial(_convolve, "ConvTranspose")
conv2d = conv3d = partial(_convolve, "Conv")
softmax = partial(_single, "Softmax")
gelu = partial(_single, "Gelu")


def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, axis: int = -1) -> list[Way]:
    if axis != -1:
        raise NotImplementedError("ONNX normalises trailing axes only")
    return _single("LayerNormalization", x, weight, bias)


def group_norm(x: np.ndarray, groups: int, weight: np.ndarray, bias: np.ndarray) -> list[Way]:
    return _single("GroupNormalization", x, weight, bias, num_groups=groups)


def matmul(a: np.ndarray, b: np.ndarray) -> list[Way]:
    graph = _Graph()
    return graph.ways(graph.node("MatMul", graph.input(a), graph.input(b)))


def linear(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, activation: str | None = None, residual: Any = None
) -> list[Way]:
    graph = _Graph()
    y = graph.node("Gemm", graph.input(x), weight.astype(x.dtype), bias, transB=1)
    return graph.ways(y if activation is None else graph.node("Add", graph.silu(y), graph.input(residual)))


def linear_in_place(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, residual: np.ndarray) -> list[Way]:
    """A graph cannot write to its input, so the sum is a new array."""
    graph = _Graph()
    return graph.ways(
        graph.node("Add", graph.node("Gemm", graph.input(x), weight, bias, transB=1), graph.input(residual))
    )


def quantized_linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, quantize: str) -> list[Way]:
    integers, scales = rounding.integers_and_scales(weight, quantize)
    if quantize == "int8":
        # Weights of 7 bits, as fast as those of 8, with which the runtime's sums saturate on CPUs without VNNI.
        halves, zeros = np.rint(integers[:, 0].T / 2).astype(np.int8), np.zeros(len(weight), np.int8)
        return _single("DynamicQuantizeMatMul", x, halves, 2 * scales.ravel(), zeros, bias, domain=_CONTRIB)
    bits = rounding.BITS[quantize]
    codes = integers.view(np.uint8) + np.uint8(1 << (bits - 1))
    if bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    # Level 4 lets the runtime round x to 8 bits, as we do.
    form = {"N": len(weight), "K": weight.shape[1], "bits": bits, "block_size": rounding.BLOCK, "accuracy_level": 4}
    graph = _Graph()
    product = graph.node("MatMulNBits", graph.input(x), codes, scales, domain=_CONTRIB, **form)
    return graph.ways(graph.node("Add", product, bias))


def silu(x: np.ndarray) -> list[Way]:
    graph = _Graph()
    return graph.ways(graph.silu(graph.input(x)))


def swiglu(gate: np.ndarray, up: np.ndarray) -> list[Way]:
    graph = _Graph()
    return graph.ways(graph.node("Mul", graph.silu(graph.input(gate)), graph.input(up)))


def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> list[Way]:
    batch, _, length, _ = x.shape
    return _single("RotaryEmbedding", x, cos, sin, np.tile(np.arange(length), (batch, 1)))


def attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool) -> list[Way]:
    graph = _Graph()
    return graph.ways(graph.node("Attention", *map(graph.input, (q, k, v)), is_causal=int(causal)))


def unet_stage(x: np.ndarray, skip: np.ndarray, stage: Any) -> list[Way]:
    """Describe the stage of `examples/unet3d.py`."""
    graph = _Graph()
    y = graph.node("ConvTranspose", graph.input(x), stage.up_weight, stage.up_bias, strides=[2] * 3)
    y = graph.node("Concat", y, graph.input(skip), axis=1)
    for weight, bias, *affine in stage.blocks:
        y = graph.node("Conv", y, weight, bias, pads=[1] * 6)
        y = graph.silu(graph.node("InstanceNormalization", y, *affine))
    return graph.ways(y)


def resnet(images: np.ndarray, stem: Any, blocks: list[Any], classifier: list[np.ndarray]) -> list[Way]:
    """Describe the network of `examples/resnet.py`. Its input comes channels-first for free."""
    graph = _Graph()

    def convolve(x: str, layer: Any) -> str:
        return graph.node("Conv", x, layer.weight, layer.bias, strides=[layer.stride] * 2, pads=[layer.padding] * 4)

    x = graph.node("Relu", convolve(graph.input(images.transpose(0, 3, 1, 2).copy()), stem))
    x = graph.node("MaxPool", x, kernel_shape=[3] * 2, strides=[2] * 2, pads=[1] * 4)
    for narrow, spatial, widen, *shortcut in blocks:
        y = graph.node("Relu", convolve(graph.node("Relu", convolve(x, narrow)), spatial))
        x = graph.node("Relu", graph.node("Add", convolve(y, widen), convolve(x, *shortcut) if shortcut else x))
    pooled = graph.node("Flatten", graph.node("GlobalAveragePool", x))
    return graph.ways(graph.node("Gemm", pooled, *classifier, transB=1))
