"""OpenVINO's calls, on the graphs of `onnx_graphs`."""

from collections.abc import Callable
from functools import partial

import numpy as np
import openvino

import fastnorm

from ..harness.timing import Call
from . import onnx_graphs

_CORE = openvino.Core()


def run(model: str | bytes, feed: onnx_graphs.Feed) -> Call:
    """Compile a model, given by path or serialised, for the shapes of this feed."""
    if any(array.dtype == np.float64 for array in feed.values()):
        raise NotImplementedError("OpenVINO computes float64 in float32")
    graph = _CORE.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in feed.items()})
    # By default it drops to bfloat16 where the CPU has that, and pins the caller to a core.
    hints = {
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": fastnorm.get_num_threads(),
    }
    request = _CORE.compile_model(graph, "CPU", hints).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def __getattr__(op: str) -> Callable[..., Call]:
    return partial(onnx_graphs.best_call, run, getattr(onnx_graphs, op))
