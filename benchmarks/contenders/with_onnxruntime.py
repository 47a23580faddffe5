"""ONNX Runtime's calls, on the graphs of `onnx_graphs`."""

from collections.abc import Callable
from functools import partial

import onnxruntime

import fastnorm

from ..harness.timing import Call
from . import onnx_graphs


def run(model: str | bytes, feed: onnx_graphs.Feed) -> Call:
    """Open a model, given by path or serialised, with every optimisation and as many threads as we have."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = fastnorm.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return partial(session.run, [output.name for output in session.get_outputs()], feed)


def __getattr__(op: str) -> Callable[..., Call]:
    return partial(onnx_graphs.best_call, run, getattr(onnx_graphs, op))
