"""Each rewrite on a graph that it fits, and on near misses, where it must not fire. All must keep their values."""

import re

import numpy as np
import pytest
from onnx_text import InferenceSession, assert_agree, by_evaluator, model_of
from support import normal

SHAPES = {
    **dict.fromkeys(["x", "z"], (2, 8, 8)),
    **dict.fromkeys(["q", "k", "v", "image"], (2, 4, 4, 4)),
    **dict.fromkeys(["mask", "other_mask"], (2, 1, 4, 4)),
    **dict.fromkeys(["k2", "v2"], (2, 2, 1, 4, 4)),
    "fed": (8, 8),
}
CONSTANTS = {
    **dict.fromkeys(["w", "angles"], (8, 8)),
    **dict.fromkeys(["w1", "w2"], (8, 32)),
    "row": (8,),
    "column": (8, 1),
    "filter": (4, 4, 3, 3),
    "channels": (4, 1, 1),
    "four": (4,),
    "widening": (40, 4, 1, 1),
    "narrowing": (16, 40, 1, 1),
    "taps": (40, 1, 3, 3),
}


class Expression:
    """Python's syntax for ONNX's: ``Tanh(x) * 0.5``. Floats and lists of ints become constants."""

    def __init__(self, source, dtype):
        self.lines, self.constants, self.dtype = [], {}, dtype
        scope = {name: self.operator(name) for name in re.findall(r"\b[A-Z]\w+", source)}
        scope |= {name: Term(self, name) for name in SHAPES | CONSTANTS} | {"inf": np.inf}
        results = eval(source, scope)
        self.outputs = [each.name for each in (results if isinstance(results, tuple) else [results])]

    def name(self, operand):
        if isinstance(operand, Term):
            return operand.name
        name = f"c{len(self.constants)}"
        self.constants[name] = np.array(operand, np.int64 if isinstance(operand, list) else self.dtype)
        return name

    def operator(self, op):
        def call(*operands, **attributes):
            listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
            text = f"{op} {listed and f'<{listed}>'} ({', '.join(map(self.name, operands))})"
            self.lines.append(f"t{len(self.lines)} = {text}")
            return Term(self, f"t{len(self.lines) - 1}")

        return call


class Term:
    def __init__(self, expression, name):
        self.expression, self.name = expression, name


for method, op in {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "matmul": "MatMul"}.items():
    setattr(Term, f"__{method}__", lambda a, b, op=op: a.expression.operator(op)(a, b))
    setattr(Term, f"__r{method}__", lambda a, b, op=op: a.expression.operator(op)(b, a))


def report_of(rng, source, dtype=np.float32, tolerance=2e-5):
    expression, used = Expression(source, dtype), set(re.findall(r"\w+", source))
    feed, weights = (
        {name: normal(rng, shape, dtype) for name, shape in table.items() if name in used}
        for table in (SHAPES, CONSTANTS)
    )
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    inputs = ", ".join(f"{kind}[n, {', '.join(map(str, x.shape[1:]))}] {name}" for name, x in feed.items())
    text = f"g ({inputs}) => ({', '.join(expression.outputs)}) {{ {' '.join(expression.lines)} }}"
    model = model_of(text, 23, **expression.constants, **weights)
    session = InferenceSession(model)
    assert_agree(session.run(None, feed), by_evaluator(model, feed), tolerance)
    return session.report()


SCORES = "(q @ Transpose(k, perm=[0, 1, 3, 2]))"
HIDDEN = "Less(mask, 0.3)"  # which hides all of some rows
BLIND = f"(m := Where({HIDDEN}, -inf, 0))"
CONV = "Conv(image, filter, pads=[1, 1, 1, 1])"
FLAT = "Reshape({}, [8, 4, 4])".format
REPEATED = "Reshape(Expand({}, [2, 2, 2, 4, 4]), [2, 4, 4, 4])".format
TILED = "Reshape(Expand(Reshape({}, [2, 1, 2, 4, 4]), [2, 2, 2, 4, 4]), [2, 4, 4, 4])".format
HALF = "Slice({}, [{}], [{}], [-1])".format
GROUPS = "Reshape(InstanceNormalization(Reshape(image, [2, 4, -1]), four, four), {})".format

WIDE = "Conv(image, widening)"
DEPTHWISE = "Conv({}, taps, group=40, pads=[1, 0, 2, 1])".format
MEANS = "ReduceMean(Conv(q, widening), [2, 3])"

# For each rule, the graphs that it fits and the near misses.
CASES = {
    "GELU found": (
        ["x * (Erf(x / 2**0.5) + 1) * 0.5", "0.5 * x * (1 + Tanh(0.7978845608 * (x + 0.044715 * Pow(x, 3))))"],
        [
            "x * (Erf(x / 1.41) + 1) * 0.5",
            "z * (Erf(x / 2**0.5) + 1) * 0.5",
            "0.5 * x * (1 + Tanh(0.7978845608 * (x + 0.045 * Pow(x, 3))))",
        ],
    ),
    "SiLU found": (["Sigmoid(x) * x"], ["Sigmoid(x) * z", "x / (1 + Exp(x))"]),
    "norm found": (
        [
            "x / Sqrt(ReduceMean(Pow(x, 2), [-1]) + 0.1)",
            "(d := x - ReduceMean(x, [1])) / Sqrt(ReduceMean(d * d, [1]) + 0.1)",
            "(d := x - ReduceMean(x, [1])) / Sqrt(ReduceMean(d * d, [2]) + 0.1)",  # as an RMS norm
            GROUPS("[2, 4, 4, 4]"),
        ],
        [
            "x / Sqrt(ReduceMean(x * x, [1]) * 1.5 + 0.1)",
            "fed / Sqrt(ReduceMean(fed * fed, [1], keepdims=0) + 0.1)",
            "x / Sqrt(ReduceSum(x * x, [-1]) + 0.1)",
            "x / Sqrt(ReduceMean(x * x, [-1]) + -0.01)",
            "x / Sqrt(ReduceMean(x * x, [-1]) + Abs(row))",
            "z / Sqrt(ReduceMean(x * x, [-1]) + 0.1)",
            GROUPS("[2, 8, 2, 4]"),
        ],
    ),
    "softmax found": (
        ["(e := Exp(x - ReduceMax(x, [1]))) / ReduceSum(e, [1])"],
        [
            "(e := Exp(x - ReduceMax(x, [1]))) / ReduceSum(e, [2])",
            "(e := Exp(x - ReduceMax(x, [1]))) / ReduceMean(e, [1])",
        ],
    ),
    "rotation found": (
        [f"x * Cos(angles) + Concat(Neg({HALF('x', 4, 8)}), {HALF('x', 0, 4)}, axis=-1) * Sin(angles)"],
        [
            f"x * Cos(angles) + Concat(Neg({HALF('x', 0, 4)}), {HALF('x', 4, 8)}, axis=-1) * Sin(angles)",
            f"x * Cos(angles) + Concat(Neg({HALF('x', 3, 8)}), {HALF('x', 0, 3)}, axis=-1) * Sin(angles)",
            f"x * Cos(angles) + Concat(Neg({HALF('z', 4, 8)}), {HALF('z', 0, 4)}, axis=-1) * Sin(angles)",
        ],
    ),
    "attention found": (
        [
            f"Softmax(({SCORES} + mask) / 2 + other_mask) @ v",
            f"Softmax(Where({HIDDEN}, -inf, {SCORES})) @ v",
            f"Softmax(Where({HIDDEN}, -3.4028234e38, {SCORES}) + other_mask) @ v",
            f"Softmax({SCORES} + Where({HIDDEN}, -3.4028234e38, 0)) @ v",
            f"Where(IsNaN(p := Softmax({SCORES} + {BLIND})), 0, p) @ v",
            f"Where(Equal(ReduceMax({BLIND}, [-1]), -inf), 0, Softmax({SCORES} + m)) @ v",
            f"{FLAT(f'Softmax({SCORES} + mask)')} @ {FLAT('v')}",
            f"Attention(q, k, v, Not({HIDDEN}))",
            "Attention(q, k, v, is_causal=1)",
        ],
        [
            f"Softmax({SCORES}, axis=2) @ v",
            f"Softmax(Where({HIDDEN}, -5, {SCORES})) @ v",
            f"Softmax({SCORES} * -1) @ v",
            f"Softmax({SCORES} * mask) @ v",
            f"Softmax(mask - {SCORES}) @ v",
            f"v @ Softmax({SCORES})",
            f"Softmax(Reshape({SCORES}, [2, 4, 8, 2])) @ Reshape(v, [2, 4, 2, 8])",
            f"Reshape(Softmax({SCORES}), [2, 4, 8, 2]) @ Reshape(v, [2, 4, 2, 8])",
            f"(p := Softmax({SCORES})) @ v, p",
            f"Where(IsNaN(p := Softmax({SCORES} + {BLIND})), 1, p) @ v",
            f"Where(Equal(ReduceMax({BLIND}, [-2]), -inf), 0, Softmax({SCORES} + m)) @ v",
            f"Where(Equal(ReduceMax({BLIND}, [-1]), -inf), 0, Softmax({SCORES} + mask)) @ v",
        ],
    ),
    "repeated heads shared": (
        [f"Softmax(q @ Transpose({REPEATED('k2')}, perm=[0, 1, 3, 2])) @ {REPEATED('v2')}"],
        [
            f"Softmax(q @ Transpose({TILED('k2')}, perm=[0, 1, 3, 2])) @ {TILED('v2')}",
            f"Softmax(q @ Transpose({REPEATED('k2')}, perm=[0, 1, 3, 2])) @ v",
        ],
    ),
    "bias folded": (
        ["x @ w + row", "x @ w - 2", f"{CONV} + channels", "LayerNormalization(x, row) * (row / row) + row"],
        ["x @ w + column", "row - x @ w", "Relu(x @ w) + row", f"{CONV} + four", "(y := x @ w) + row, y"],
    ),
    "scale folded": (
        ["(x @ w + row) * row", f"BatchNormalization({CONV}, four, four, four, Abs(four))", "x @ w / 3"],
        ["x @ w * column", "3 / (x @ w + 30)", f"{CONV} * four", "x @ w * inf", "x @ w / 0", "x @ fed * row"],
    ),
    "pad folded": (
        ["Conv(Pad(image, [0, 0, 1, 2, 0, 0, 0, 1]), filter)"],
        [
            "Conv(Pad(image, [0, 0, 1, 2, 0, 0, 0, 1], 1), filter)",
            "Conv(Pad(image, [1, 0, 1, 1, 0, 0, 1, 1]), filter)",
            "ConvTranspose(Pad(image, [0, 0, 1, 1, 0, 0, 1, 1]), filter)",
        ],
    ),
    "expansion fused": (
        [DEPTHWISE(WIDE), DEPTHWISE(f"Relu({WIDE})"), DEPTHWISE(f"(y := {WIDE}) * Sigmoid(y)")],
        [
            f"{DEPTHWISE(f'y := {WIDE}')}, y",
            DEPTHWISE(f"{WIDE} + mask"),
            DEPTHWISE("Conv(image, widening, pads=[1, 1, 1, 1])"),
            DEPTHWISE("Conv(image, widening, strides=[2, 1])"),
            f"ConvTranspose({WIDE}, taps, group=40)",
        ],
    ),
    "gate folded": (
        [f"Conv({WIDE} * Sigmoid({MEANS}), narrowing) + mask", f"Conv(HardSigmoid({MEANS}) * {WIDE}, narrowing) + 1"],
        [
            f"Conv({WIDE} * {MEANS}, narrowing)",
            f"Conv({HALF(WIDE, 0, 3)} * Sigmoid({MEANS}), narrowing)",
            f"Conv({WIDE} * Sigmoid(Conv(q, widening)), narrowing)",
            f"Conv(mask * Sigmoid({MEANS}), narrowing)",
            f"Conv({WIDE} * Sigmoid({MEANS}), narrowing, strides=[2, 2])",
        ],
    ),
    "product merged": (["x @ w1, Relu(x @ w2)"], ["x @ w1, z @ w2", "x @ w1, x @ fed"]),
    "activation fused": (
        ["Relu(x @ w)", f"Clip({CONV} + image, 0, 6)", "LeakyRelu(x @ w)", "Relu(Flatten(Transpose(x @ w)))"],
        [
            "Relu(x @ w + z)",
            "Max(x @ w, 0.1)",
            "Relu(y := x @ w), y",
            "Relu(y := Transpose(x @ w)), y",
            "Where(Less(y := x @ w, 0), z * 0.01, y)",
        ],
    ),
    "residual fused": (
        [
            "Relu(x @ w) + z",
            f"Relu({CONV} + image)",
            "x @ w + column",
            "Transpose(q @ Slice(w, [0, 0], [4, 4]), perm=[0, 3, 1, 2]) + k",
        ],
        ["x @ w - z", "Transpose(x @ w, perm=[0, 2, 1]) + row", "fed @ w + x", "(y := x @ w) + y"],
    ),
}


@pytest.mark.parametrize(
    ("rule", "source", "fires"),
    [(rule, source, not index) for rule, pair in CASES.items() for index in (0, 1) for source in pair[index]],
)
def test_a_rule_fires_only_where_it_keeps_the_values(rng, rule, source, fires):
    assert (rule in report_of(rng, source)) == fires


def test_a_16_bit_weight_does_not_overflow_by_a_folded_scale(rng):
    report_of(rng, "RMSNormalization(x * 0.001, row * 400, epsilon=1.0) * 400", np.float16, 5e-3)


@pytest.mark.parametrize(
    ("size", "is_one_program"),
    [
        ("Floor(s * 1.5)", True),
        ("Ceil(s / 3) * 2 - 1", True),
        ("s / 2 + 1", True),
        ("s * 0.7 + 1", False),
        ("s / 3 * 3", False),
    ],
)
def test_a_size_that_passes_through_floats_without_rounding_stays_a_size(size, is_one_program):
    text = Expression(f"Expand(Relu(x), Cast((s := Cast(Shape(z), to=1), {size})[1], to=7))", np.float32)
    model = model_of(f"g (float x, float[n] z) => ({text.outputs[0]}) {{ {' '.join(text.lines)} }}", **text.constants)
    session = InferenceSession(model)
    for length in range(1, 45):
        feed = {"x": np.ones((), np.float32), "z": np.ones(length, np.float32)}
        assert_agree(session.run(None, feed), by_evaluator(model, feed))
    assert ("as 1 native program" in session.report()) == is_one_program
