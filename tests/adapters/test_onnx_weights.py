"""A constant weight is packed once, and no weight that can change gives a stale result."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import integers

onnx = pytest.importorskip("onnx")
adapter = pytest.importorskip("fastnorm.onnx")
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

# An operator, the shapes of its input and its weight, and its attributes.
CASES = [
    ("MatMul", (2, 5, 7), (7, 4), {}),
    ("MatMul", (7,), (7, 4), {}),
    ("Gemm", (5, 7), (7, 4), {"alpha": 2.0}),
    ("Gemm", (7, 5), (4, 7), {"transA": 1, "transB": 1}),
    ("Conv", (2, 4, 6), (6, 2, 3), {"group": 2}),
    ("ConvTranspose", (1, 2, 3, 4), (2, 3, 2, 2), {"strides": [2, 2]}),
]


def constant(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class Layer:
    """A graph of one operator, whose weight `w` comes from `source`."""

    def __init__(self, rng, case, source):
        op, x_shape, weight_shape, attributes = case
        self.x, self.weight = integers(rng, x_shape), integers(rng, weight_shape)
        helper, from_array = onnx.helper, onnx.numpy_helper.from_array
        nodes, initializers = {
            "input": ([], []),
            "initializer": ([], [from_array(self.weight, "w")]),
            "listed": ([], [helper.make_tensor("w", onnx.TensorProto.FLOAT, weight_shape, self.weight)]),
            "Constant": ([helper.make_node("Constant", [], ["w"], value=from_array(self.weight))], []),
            "Transpose": ([helper.make_node("Transpose", ["t"], ["w"])], [from_array(self.weight.T, "t")]),
        }[source]
        nodes.append(helper.make_node(op, ["x", "w"], ["y"], **attributes))
        x, w, y = map(helper.make_empty_tensor_value_info, "xwy")
        model = helper.make_model(helper.make_graph(nodes, op, [x, w] if source == "input" else [x], [y], initializers))
        self.ours, self.plain = ReferenceEvaluator(model, new_ops=adapter.OPERATORS), ReferenceEvaluator(model)

    def check(self, **feeds):
        feeds["x"] = self.x
        (y,) = self.ours.run(None, feeds)
        assert_allclose(y, self.plain.run(None, feeds)[0], atol=1e-3, strict=True)


@pytest.fixture(params=CASES, ids=[case[0] for case in CASES])
def case(request):
    return request.param


@pytest.mark.parametrize("source", ["initializer", "Constant", "Transpose"])
def test_a_constant_is_packed_once(rng, case, source, monkeypatch):
    layer = Layer(rng, case, source)
    layer.check()
    monkeypatch.delattr("fastnorm._graph.constant.Constant.form")  # which makes every packed form
    layer.check()


def test_a_feed_overrides_a_packed_initializer(rng, case):
    layer = Layer(rng, case, "initializer")
    layer.check()
    layer.check(w=layer.weight + 1)
    layer.check()
    layer.check(w=constant(layer.weight + 2))
    layer.check()


def test_constants_that_come_and_go_or_share_their_memory(rng, case):
    layer = Layer(rng, case, "input")
    for step in range(4):
        layer.check(w=constant(layer.weight + step))  # freed at once, so that the next might get its address
    pair = constant(np.stack([layer.weight, -layer.weight]))
    for weight in pair[0], pair[1], pair[1].reshape(layer.weight.shape[::-1]).T:
        layer.check(w=weight)


@pytest.mark.parametrize("kind", ["writable", "read-only view", "read-only owner", "read-only buffer"])
def test_a_weight_that_is_changed_between_runs(rng, case, kind):
    layer = Layer(rng, case, "input")
    owner = layer.weight.copy()
    handle = owner[...]
    fed = {
        "read-only view": owner[...],
        "read-only buffer": np.frombuffer(owner.data.toreadonly(), owner.dtype).reshape(owner.shape),
    }.get(kind, owner)
    fed.flags.writeable = kind == "writable"
    for _ in range(3):
        layer.check(w=fed)
        handle += 1


def test_a_writable_initializer_that_is_changed_between_runs(rng, case):
    layer = Layer(rng, case, "listed")
    for _ in range(3):
        layer.check()
        for evaluator in layer.ours, layer.plain:
            evaluator.run(["w"], {"x": layer.x})[0] += 1


@pytest.mark.parametrize(("x", "weight"), [((0, 7), (7, 4)), ((5, 0), (0, 4)), ((5, 7), (7, 0))])
def test_empty_products(rng, x, weight):
    Layer(rng, ("MatMul", x, weight, {}), "initializer").check()
