"""ONNX's own cases for each operator, from the installed package: all on plain tensors that its evaluator passes."""

import functools
import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
InferenceSession = pytest.importorskip("fastnorm.onnx").InferenceSession
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

PARTS = 8


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = pytest.importorskip("onnx.backend.test.case.node").collect_testcases(None)
    ports = ((case, [*case.model.graph.input, *case.model.graph.output]) for case in found)
    return [case for case, own in ports if all(port.type.HasField("tensor_type") for port in own)]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case, engine):
    runner = engine(case.model)
    for inputs, outputs in case.data_sets:
        feed = dict(zip([each.name for each in case.model.graph.input], map(as_array, inputs), strict=True))
        for y, expected in zip(runner.run(None, feed), map(as_array, outputs), strict=True):
            assert y.shape == expected.shape
            if expected.dtype.kind in "OUS":
                assert y.tolist() == expected.tolist()
                continue
            assert y.dtype == expected.dtype
            if expected.dtype.kind in "iub":
                np.testing.assert_array_equal(y, expected)
            else:
                rtol = max(case.rtol, 2.0**-6) if expected.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner
                np.testing.assert_allclose(y.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def failure(case, engine):
    try:
        with warnings.catch_warnings(action="ignore"):
            check(case, engine)
    except Exception as error:
        return f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_that_the_evaluator_passes(part):
    count = len(cases())
    assert count > 1500
    own = cases()[part * count // PARTS : (part + 1) * count // PARTS]
    failures = [
        text for case in own if (text := failure(case, InferenceSession)) and not failure(case, ReferenceEvaluator)
    ]
    assert not failures, "\n".join(failures)
