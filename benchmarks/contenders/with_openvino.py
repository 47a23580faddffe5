"""OpenVINO's calls, on the graphs that ONNX Runtime gets. It runs only whole models, and only if it is installed."""

from typing import Any

import numpy as np
import openvino

import fastnorm

from ..harness.timing import Call
from .with_onnxruntime import resnet_graph


def resnet(images: np.ndarray, *layers: Any) -> Call:
    """Run the network of `examples/resnet.py`."""
    graph, logits = resnet_graph(images, *layers)
    # By default it drops to bfloat16 where the CPU has that, and pins the caller to a core.
    hints = {
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": fastnorm.get_num_threads(),
    }
    core = openvino.Core()
    request = core.compile_model(core.read_model(graph.serialised(logits)), "CPU", hints).create_infer_request()
    return lambda: request.infer(graph.feed, share_inputs=True, share_outputs=True).to_tuple()
