"""Seeded random ONNX graphs. Each grows a node at a time, while ONNX's evaluator computes it for several feeds."""

import random
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 21
TYPES = [*["float32"] * 8, "float64", "float16", "int64", "int64", "int32", "uint8", "int8", "bool"]
FEEDS = 4


class Value:
    """With an array for each feed. Only an exact value may meet a step, such as Floor, that magnifies its rounding."""

    def __init__(self, name, arrays, is_exact=True):
        self.name, self.arrays, self.is_exact = name, arrays, is_exact
        self.dtype, self.ndim, self.shape = arrays[0].dtype, arrays[0].ndim, arrays[0].shape
        self.is_float = self.dtype.kind == "f"

    def least(self, axis):
        return min(each.shape[axis] for each in self.arrays)


class UnfitError(Exception):
    pass


def need(condition):
    if not condition:
        raise UnfitError


class RandomGraph:
    def __init__(self, seed, nodes=12, types=TYPES):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.types = self.random.choice, types
        self.nodes, self.constants, self.inputs, self.values = [], [], {}, []
        self.open_sizes = {name: [self.pick([0, 1, 1, 2, 3, 4, 5, 8, 17, 40]) for _ in range(FEEDS)] for name in "nm"}
        for _ in range(2):
            sizes = [self.pick(["n", "m", 1, 2, 3, 4, 6, 16]) for _ in range(self.pick([0, 1, 2, 2, 3, 3, 3, 4, 4, 4]))]
            self.values.append(self.input(sizes, self.pick(types)))
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        steps += [self.add_arithmetic] * 4 + [self.add_unary, self.add_transpose, self.add_product, self.add_conv]
        while len(self.values) < nodes + 2:
            count = len(self.nodes)
            try:
                self.values.append(self.pick(steps)(self.pick(self.values[-2:] * 3 + self.values)))
            except UnfitError:
                del self.nodes[count:]
        read = {name for node in self.nodes for name in node.input}
        self.outputs = [each for each in self.values[2:] if each.name not in read or self.random.random() < 0.1]

    def model(self):
        def declared(x, sizes):
            return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), sizes)

        inputs = [declared(*each) for each in self.inputs.items()]
        graph = helper.make_graph(self.nodes, "g", inputs, [declared(y, None) for y in self.outputs], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)

    def feed(self, index):
        return {x.name: x.arrays[index] for x in self.inputs}

    def check(self, index, results):
        has_halves = any(each.dtype == np.float16 for each in self.values)
        scale = max(
            float(abs(x.arrays[index]).max(initial=1)) for x in self.values if x.is_float or x is self.values[0]
        )
        for y, value in zip(results, self.outputs, strict=True):
            tolerance = 0 if value.is_exact else max(scale, 1) * (2e-2 if has_halves else 5e-5)
            np.testing.assert_allclose(y, value.arrays[index], 0, tolerance, err_msg=value.name, strict=True)

    def numbers(self, shape, dtype):
        kind = np.dtype(dtype).kind
        numbers = self.rng.integers(0 if kind in "bu" else -4, 2 if kind == "b" else 5, shape)
        return np.asarray(numbers / 2 if kind == "f" else numbers).astype(dtype)

    def input(self, sizes, dtype):
        shapes = [[self.open_sizes[n][at] if n in self.open_sizes else n for n in sizes] for at in range(FEEDS)]
        x = Value(f"x{len(self.inputs)}", [self.numbers(shape, dtype) for shape in shapes])
        self.inputs[x] = sizes
        return x

    def constant(self, array, dtype=np.int64):
        array = np.asarray(array, getattr(array, "dtype", dtype))
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return Value(self.constants[-1].name, [array] * FEEDS)

    def weight(self, shape, dtype):
        return self.constant(self.numbers(shape, dtype)) if self.pick([0, 1, 1]) else self.input(list(shape), dtype)

    def beside(self, x, dtype=None):
        """Something that broadcasts with `x`."""
        dtype = dtype or x.dtype
        if self.pick([0, 1]):
            return self.pick([each for each in self.values if each.dtype == dtype] or [self.weight((), dtype)])
        sizes = [self.pick([1, size]) if self.is_fixed(x, axis) else 1 for axis, size in enumerate(x.shape)]
        return self.weight([1, *sizes][self.pick([0, *range(1, x.ndim + 2), *range(1, x.ndim + 2)]) :], dtype)

    def is_fixed(self, x, axis):
        return len({each.shape[axis] for each in x.arrays}) == 1

    def axis(self, x):
        need(x.ndim)
        return self.random.randrange(-x.ndim, x.ndim)

    def axes(self, x):
        return self.random.sample(range(x.ndim), self.axis(x) % x.ndim + 1)

    def node(self, op, *inputs, rounds=False, outputs=1, **attributes):
        inputs = [self.constant(each) if not isinstance(each, Value) else each for each in inputs]
        names = [f"v{len(self.nodes)}_{at}" for at in range(outputs)]
        node, chosen = helper.make_node(op, [x.name for x in inputs], names, **attributes), self.pick(names)
        ports = [[onnx.ValueInfoProto(name=name) for name in own] for own in (set(node.input), names)]
        try:
            evaluator = ReferenceEvaluator(helper.make_graph([node], "", *ports), opsets={"": OPSET})
            with warnings.catch_warnings(action="ignore"):
                runs = [evaluator.run([chosen], {x.name: x.arrays[at] for x in inputs}) for at in range(FEEDS)]
        except Exception:
            raise UnfitError from None
        arrays = [np.asarray(y) for (y,) in runs]
        need(all(y.size < 100_000 and y.ndim == arrays[0].ndim <= 6 and (abs(y) < 2000).all() for y in arrays))
        self.nodes.append(node)
        is_short = arrays[0].dtype.kind != "f" or all((y * 8 % 1 == 0).all() and (abs(y) < 64).all() for y in arrays)
        return Value(chosen, arrays, op == "Shape" or (is_short and not rounds and all(x.is_exact for x in inputs)))

    def add_arithmetic(self, x):
        need(x.dtype != bool)
        return self.node(self.pick(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"]), *self.mixed(x, self.beside(x)))

    def mixed(self, *values):
        return self.random.sample(values, len(values))

    def add_division(self, x):
        need(x.dtype != bool and x.is_exact)
        divisor = self.constant(self.pick([2, 3, 4] if x.dtype.kind == "u" else [2, -3, 4, -1]), x.dtype)
        if self.pick([0, 1]):
            return self.node("Div", x, divisor, rounds=x.is_float)
        return self.node("Mod", x, divisor, fmod=int(x.is_float or self.pick([0, 1])))

    def add_unary(self, x):
        need(x.dtype.kind in "fi")
        if x.is_float and self.pick([0, 1]):
            op = self.pick(
                ["Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Softplus", "LeakyRelu", "Elu", "HardSwish", "Softsign"]
            )
            return self.node(op, x, rounds=True)
        steps = ["Sign", *["Floor", "Ceil", "Round"] * x.is_float] * x.is_exact
        return self.node(self.pick(["Neg", "Abs", "Relu", "Relu", "Identity", *steps]), x)

    def add_cast(self, x):
        dtype = np.dtype(self.pick(self.types))
        need(x.is_exact or dtype.kind == "f")
        need(not x.is_float or dtype.kind != "u" or all((each >= 0).all() for each in x.arrays))
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def add_logic(self, x):
        other = self.beside(x)
        need(x.is_exact and other.is_exact)
        ops = ["And", "Or", "Xor"] if x.dtype == bool else ["Equal", "Less", "GreaterOrEqual"]
        return self.node(self.pick(ops), x, other)

    def add_where(self, x):
        return self.node("Where", self.beside(x, np.dtype(bool)), *self.mixed(x, self.beside(x)))

    def add_transpose(self, x):
        need(x.ndim > 1)
        return self.node("Transpose", x, perm=self.mixed(*range(x.ndim)))

    def add_reshape(self, x):
        if self.pick([0, 1]):
            return self.node("Reshape", x, self.pick([[-1], [0, -1], [-1, 2], [2, -1, 2], [0, 0, -1], [1, -1]]))
        order = self.mixed(*range(x.ndim))
        return self.node("Reshape", x, self.node("Gather", self.node("Shape", x), order), allowzero=1)

    def add_axis(self, x):
        return self.node(self.pick(["Unsqueeze", "Squeeze"]), x, [self.axis(x)])

    def add_slice(self, x):
        step, axis = self.pick([1, 1, 1, 2, 3, -1, -2]), self.axis(x)
        start, end = self.pick([0, 1, 2, -2] if step > 0 else [-1, 2, 2**63 - 1]), self.pick([-1, 3, 2**63 - 1])
        return self.node("Slice", x, [start], [end if step > 0 else self.pick([0, -(2**63)])], [axis], [step])

    def add_split(self, x):
        return self.node("Split", x, axis=self.axis(x), num_outputs=2, outputs=2)

    def add_concat(self, x):
        others = [self.pick([each for each in [*self.values[-4:], x] if each.dtype == x.dtype]) for _ in range(2)]
        need(all(each.ndim == x.ndim for each in others))
        return self.node("Concat", *self.mixed(x, *others[: self.pick([1, 2])]), axis=self.axis(x))

    def add_expand(self, x):
        if self.pick([0, 1]):
            return self.node("Expand", x, self.node("Shape", self.pick(self.values)))
        need(x.ndim)
        return self.node("Tile", x, [self.pick([1, 1, 2]) for _ in x.shape])

    def add_pad(self, x):
        mode, axis = self.pick(["constant", "constant", "edge", "reflect", "wrap"]), self.axis(x)
        need(mode == "constant" or x.least(axis) > 2)
        filler = self.constant(self.pick([0, 0, 1]), x.dtype)
        return self.node("Pad", x, [self.pick([0, 1, 2]), self.pick([0, 1])], filler, [axis], mode=mode)

    def add_sizes(self, x):
        size = self.node("Gather", self.node("Shape", x), self.axis(x))
        return self.pick([size, self.node("Range", self.pick([0, 1]), size, self.pick([1, 2]))])

    def add_filled(self, x):
        return self.node("ConstantOfShape", self.node("Shape", x), value=numpy_helper.from_array(np.ones(1, x.dtype)))

    def indices(self, x, axis, shape):
        need(x.least(axis))
        return self.constant(self.rng.integers(-x.least(axis), x.least(axis), shape))

    def add_gather(self, x):
        axis = self.axis(x)
        need(all(each.size for each in x.arrays))
        return self.node("Gather", x, self.indices(x, axis, self.pick([(), (1,), (3,), (2, 2)])), axis=axis)

    def add_scatter(self, x):
        need(x.ndim and x.dtype != bool and all(self.is_fixed(x, axis) for axis in range(1, x.ndim)))
        updates, how = self.weight((3, *x.shape[1:]), x.dtype), self.pick(["add", "max", "mul"])
        return self.node("ScatterND", x, self.indices(x, 0, (3, 1)), updates, reduction=how)

    def add_reduction(self, x):
        axes, op = self.axes(x), self.pick(["Sum", "Max", "Min", "L1", *["Mean"] * 2 * x.is_float])
        need(x.dtype != bool and (op == "Sum" or all(map(x.least, axes))))
        rounds = op == "Mean" or x.dtype == np.float16
        return self.node(f"Reduce{op}", x, axes, keepdims=self.pick([0, 1]), rounds=rounds)

    def add_ranking(self, x):
        need(x.is_exact and x.dtype != bool)
        op = self.pick(["ArgMax", "ArgMin"])
        return self.node(op, x, axis=self.axis(x), keepdims=self.pick([0, 1]), select_last_index=self.pick([0, 1]))

    def add_running(self, x):
        need(x.dtype.itemsize >= 4)
        return self.node("CumSum", x, self.axis(x), reverse=self.pick([0, 1]), exclusive=self.pick([0, 1]))

    def add_nonzero(self, x):
        need(x.is_exact and x.ndim)
        return self.node("NonZero", x)

    def add_triangle(self, x):
        need(x.ndim > 1)
        return self.node("Trilu", x, self.pick([-1, 0, 1]), upper=self.pick([0, 1]))

    def add_softmax(self, x):
        need(x.is_float)
        return self.node("Softmax", x, axis=self.pick([-1, self.axis(x)]), rounds=True)

    def add_norm(self, x):
        axis = self.pick([-1, self.axis(x)]) % x.ndim
        need(x.dtype == np.float32 and all(self.is_fixed(x, at) and x.shape[at] for at in range(axis, x.ndim)))
        parameters = [self.weight(x.shape[axis:], x.dtype) for _ in range(self.pick([1, 2]))]
        return self.node("LayerNormalization", x, *parameters, axis=axis, epsilon=0.5, rounds=True)

    def add_channel_norm(self, x):
        need(x.is_float and x.ndim > 2 and self.is_fixed(x, 1) and x.shape[1])
        weight, bias, mean = (self.weight(x.shape[1:2], x.dtype) for _ in range(3))
        if self.pick([0, 1]):
            return self.node("InstanceNormalization", x, weight, bias, epsilon=0.5, rounds=True)
        variance = self.constant(np.ones(x.shape[1], x.dtype))
        return self.node("BatchNormalization", x, weight, bias, mean, variance, rounds=True)

    def add_product(self, x):
        need(x.ndim and (x.is_float or x.dtype.itemsize >= 4))
        if self.is_fixed(x, -1) and self.pick([0, 1, 1]):
            other = self.weight((x.shape[-1], self.pick([1, 5, 16, 32])), x.dtype)
        elif x.ndim > 1 and self.pick([0, 1]):
            other = self.node("Transpose", x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
        else:
            other = self.beside(x)
        need(other.ndim)
        return self.node("MatMul", x, other)

    def windows(self, x):
        need(x.dtype == np.float32 and x.ndim in (3, 4) and self.is_fixed(x, 1) and all(y.size for y in x.arrays))
        return [self.pick([1, 2, 3][: x.least(axis)]) for axis in range(2, x.ndim)]

    def add_conv(self, x):
        kernel, groups = self.windows(x), self.pick([1, 1, x.shape[1]])
        options = {
            "strides": [self.pick([1, 1, 2]) for _ in kernel],
            "pads": [self.pick([0, n // 2]) for n in kernel] * 2,
        }
        if self.pick([0, 0, 0, 1]):
            return self.node("ConvTranspose", x, self.weight((x.shape[1], 3, *kernel), x.dtype), rounds=True, **options)
        weight = self.weight((groups * self.pick([1, 2, 16]), x.shape[1] // groups, *kernel), x.dtype)
        bias = [self.weight(weight.shape[:1], x.dtype)] * self.pick([0, 1])
        return self.node("Conv", x, weight, *bias, group=groups, rounds=True, **options)

    def add_pool(self, x):
        kernel = self.windows(x)
        return self.node(self.pick(["MaxPool", "AveragePool"]), x, kernel_shape=kernel, strides=kernel, rounds=True)

    def add_resize(self, x):
        scales = self.constant([1, 1, *(self.pick([1, 2]) for _ in self.windows(x))], np.float32)
        need(all(each.size < 500 for each in x.arrays))
        mode = self.pick(["nearest", "linear"])
        return self.node("Resize", x, self.constant([], np.float32), scales, mode=mode, rounds=True)
