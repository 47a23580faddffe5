"""ONNX models from text, and what a session makes of them. Importing this skips a module if ONNX is missing."""

import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
InferenceSession = pytest.importorskip("fastnorm.onnx").InferenceSession
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator


def model_of(text, opset=21, **constants):
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def session_of(text, opset=21, **constants):
    return InferenceSession(model_of(text, opset, **constants))


def by_evaluator(model, feed):
    with warnings.catch_warnings(action="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


def by_runtime(model, feed):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    return runtime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_agree(results, expected, tolerance=1e-5):
    """Relative to the largest finite value of each."""
    for y, wanted in zip(results, expected, strict=True):
        scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)) * (wanted.dtype.kind == "f")
        np.testing.assert_allclose(y, wanted, 0, tolerance * scale, strict=True)


def is_native(session):
    return "reference code: none" in session.report()
