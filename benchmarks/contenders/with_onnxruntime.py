"""ONNX Runtime's calls. Weights are constants of the graph, which lets the runtime pack them ahead of time."""

import os
from functools import partial
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the runtime loads

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

import fastnorm

from ..harness.timing import Call


def session(model: str | bytes) -> onnxruntime.InferenceSession:
    """Open a model, given by path or serialised, with every optimisation and as many threads as we have."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = fastnorm.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class _Graph:
    """A graph under construction, whose values go by the names that its methods return."""

    def __init__(self) -> None:
        self.feed: dict[str, np.ndarray] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.nodes: list[NodeProto] = []

    def input(self, array: np.ndarray) -> str:
        if array.dtype == ml_dtypes.bfloat16:
            raise NotImplementedError("ONNX Runtime takes no bfloat16 array")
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

    def serialised(self, *outputs: str) -> bytes:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feed.items()
        ]
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        graph = helper.make_graph(self.nodes, "graph", inputs, [ValueInfoProto(name=n) for n in outputs], constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
        return model.SerializeToString()

    def compile(self, *outputs: str) -> Call:
        return partial(session(self.serialised(*outputs)).run, list(outputs), self.feed)


def _single(op: str, x: np.ndarray, *constants: np.ndarray, **attributes: Any) -> Call:
    graph = _Graph()
    return graph.compile(graph.node(op, graph.input(x), *constants, **attributes))


def _add_norm(op: str, x: np.ndarray, residual: np.ndarray, *affine: np.ndarray) -> Call:
    graph = _Graph()
    total = graph.node("Add", graph.input(x), graph.input(residual))
    return graph.compile(graph.node(op, total, *affine), total)


def _reduce(op: str, x: np.ndarray, axis: tuple[int, ...]) -> Call:
    return _single(op, x, np.array(axis), keepdims=0)


def _convolve(op: str, *arrays: np.ndarray, stride: int = 1, padding: int = 0, groups: int = 1, **extra: int) -> Call:
    rank = arrays[0].ndim - 2
    attributes: dict[str, Any] = {name: [value] * rank for name, value in extra.items()}
    planar = map(np.ascontiguousarray, arrays)
    return _single(op, *planar, strides=[stride] * rank, pads=[padding] * 2 * rank, group=groups, **attributes)


def _pool(op: str, x: np.ndarray, size: int, stride: int, padding: int, order: str, **attributes: int) -> Call:
    """The runtime takes channels-first data alone, so it gets that for free."""
    rank = x.ndim - 2
    window = {"kernel_shape": [size] * rank, "strides": [stride] * rank, "pads": [padding] * 2 * rank}
    return _single(op, np.ascontiguousarray(x), **window, **attributes)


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


def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, axis: int = -1) -> Call:
    if axis != -1:
        raise NotImplementedError("ONNX normalises trailing axes only")
    return _single("LayerNormalization", x, weight, bias)


def group_norm(x: np.ndarray, groups: int, weight: np.ndarray, bias: np.ndarray) -> Call:
    return _single("GroupNormalization", x, weight, bias, num_groups=groups)


def matmul(a: np.ndarray, b: np.ndarray) -> Call:
    graph = _Graph()
    return graph.compile(graph.node("MatMul", graph.input(a), graph.input(b)))


def linear(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, activation: str | None = None, residual: Any = None
) -> Call:
    graph = _Graph()
    y = graph.node("Gemm", graph.input(x), weight.astype(x.dtype), bias, transB=1)
    return graph.compile(y if activation is None else graph.node("Add", graph.silu(y), graph.input(residual)))


def silu(x: np.ndarray) -> Call:
    graph = _Graph()
    return graph.compile(graph.silu(graph.input(x)))


def swiglu(gate: np.ndarray, up: np.ndarray) -> Call:
    graph = _Graph()
    return graph.compile(graph.node("Mul", graph.silu(graph.input(gate)), graph.input(up)))


def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> Call:
    batch, _, length, _ = x.shape
    return _single("RotaryEmbedding", x, cos, sin, np.tile(np.arange(length), (batch, 1)))


def attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool) -> Call:
    graph = _Graph()
    return graph.compile(graph.node("Attention", *map(graph.input, (q, k, v)), is_causal=int(causal)))


def unet_stage(x: np.ndarray, skip: np.ndarray, stage: Any) -> Call:
    """Run the stage of `examples/unet3d.py`."""
    graph = _Graph()
    y = graph.node("ConvTranspose", graph.input(x), stage.up_weight, stage.up_bias, strides=[2] * 3)
    y = graph.node("Concat", y, graph.input(skip), axis=1)
    for weight, bias, *affine in stage.blocks:
        y = graph.node("Conv", y, weight, bias, pads=[1] * 6)
        y = graph.silu(graph.node("InstanceNormalization", y, *affine))
    return graph.compile(y)


def resnet_graph(images: np.ndarray, stem: Any, blocks: list[Any], classifier: list[np.ndarray]) -> tuple[_Graph, str]:
    """Return the network of `examples/resnet.py` and its output. Its input comes channels-first for free."""
    graph = _Graph()

    def convolve(x: str, layer: Any) -> str:
        return graph.node("Conv", x, layer.weight, layer.bias, strides=[layer.stride] * 2, pads=[layer.padding] * 4)

    x = graph.node("Relu", convolve(graph.input(images.transpose(0, 3, 1, 2).copy()), stem))
    x = graph.node("MaxPool", x, kernel_shape=[3] * 2, strides=[2] * 2, pads=[1] * 4)
    for narrow, spatial, widen, *shortcut in blocks:
        y = graph.node("Relu", convolve(graph.node("Relu", convolve(x, narrow)), spatial))
        x = graph.node("Relu", graph.node("Add", convolve(y, widen), convolve(x, *shortcut) if shortcut else x))
    return graph, graph.node("Gemm", graph.node("Flatten", graph.node("GlobalAveragePool", x)), *classifier, transB=1)


def resnet(images: np.ndarray, *layers: Any) -> Call:
    graph, logits = resnet_graph(images, *layers)
    return graph.compile(logits)
