"""Smoke cases for the kernels that only a graph reaches. Each yields pairs of a result and what it should be."""

import numpy as np

import fastnorm
from fastnorm._ops.common.fault import STATUS_WORDS, Fault
from fastnorm._ops.fused.loop import Expression, Step
from fastnorm._ops.fused.plan import run_fused
from fastnorm._ops.gemm import lookup_plan
from fastnorm._ops.gemm.grouped_plan import plan_grouped_linear
from fastnorm._ops.gemm.integer import plan as integer
from fastnorm._ops.gemm.integer.packed_integers import pack_integers
from fastnorm._ops.gemm.packed_weight import parts_of
from fastnorm._ops.index import plan as index
from fastnorm._ops.recurrent.plan import pack_recurrent, recur
from fastnorm._ops.reduce import fold_plan
from fastnorm._plan.operation import operation
from fastnorm._plan.roles import OptionalWords, Words
from fastnorm._simd.element import BOOLEAN, FLOAT32

PICKS = np.array([5, 0, 5, 2])


@operation
def _planned(plan, out: Words, a: OptionalWords, b: OptionalWords, c: OptionalWords, d: OptionalWords, *, planner):
    planner(plan, out, *(each for each in (a, b, c, d) if each))
    return out


def written(out, planner, *arrays):
    """`out`, after the program of ``planner(plan, out, *arrays)``."""
    return _planned((planner,), out, *arrays, *[None] * (4 - len(arrays)))


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def status():
    return np.zeros(STATUS_WORDS, np.int64)


def indexing():
    def gather(plan, out, x, picks, status):
        index.gather(plan, x, [picks], out, Fault(status.data, 1), True)

    def scatter(plan, out, updates, picks, status):
        index.scatter(plan, out, [picks], updates, "add", Fault(status.data, 1), True)

    x, updates, sums = floats(6, 37), floats(4, 37), floats(6, 37)
    np.add.at(sums, PICKS, updates)
    yield written(floats(4, 37), gather, x, PICKS, status()), x[PICKS]
    yield written(x, scatter, updates, PICKS, status()), sums


def positions():
    def nonzero(plan, out, mask, count):
        index.nonzero(plan, mask, out, count)

    mask, count = floats(75) > 0, np.array(0)
    yield written(np.full(75, -1), nonzero, mask, count)[:count], np.flatnonzero(mask)
    yield written(np.full(37, -1), index.iota), np.arange(37)


def fused_loop():
    """where(x < y, tanh(x), x * 3), with a y that is broadcast."""
    steps = ("lt", BOOLEAN, (0, 1)), ("tanh", FLOAT32, (0,)), ("mul", FLOAT32, (0, 2)), ("where", FLOAT32, (3, 4, 5))
    expression = Expression((FLOAT32,), tuple(map(Step._make, steps)))
    x, y = floats(5, 37), floats(5, 1)
    got = written(0 * x, lambda plan, out, *inputs: run_fused(plan, expression, inputs, [3.0], out), x, y)
    yield got, np.where(x < y, np.tanh(x), x * 3)


def folds():
    x = floats(70, 75)
    yield written(floats(75), lambda plan, out, x: fold_plan.fold(plan, x, [0], out, "max"), x), x.max(0)
    yield written(floats(70), lambda plan, out, x: fold_plan.fold(plan, x, [1], out, "max"), x), x.max(1)
    yield written(0 * x, lambda plan, out, x: fold_plan.running(plan, x, out, "add"), x), x.cumsum(1)


def rankings():
    x, best, top = floats(3, 75), np.full(3, -1), np.full((3, 4), -1)
    yield written(best, lambda plan, out, x: fold_plan.arg_extreme(plan, x, out, True, False), x), x.argmax(1)
    yield written(top, lambda plan, out, x: fold_plan.top_indices(plan, x, out, False), x), x.argsort(1)[:, :4]


def dynamic_quantising():
    def quantize(plan, out, x, parameters):
        integer.dynamic_range(plan, x, parameters)
        integer.quantize_bytes(plan, x, parameters, out)

    codes, parameters = np.arange(256, dtype=np.uint8)[::5], floats(2)
    yield written(0 * codes, quantize, (np.float32(codes) - 100) / 4, parameters), codes
    yield parameters, [1 / 4, 100]


def exact_integer_product():
    def multiply(plan, out, x, *arrays):
        integer.integer_linear(plan, x, x.view(()), arrays, packed.layout, out)  # its first byte is the zero point

    rng = np.random.default_rng(0)
    x, weight = rng.integers(0, 256, (7, 131), np.uint8), rng.integers(-128, 128, (37, 131), np.int8)
    packed = pack_integers(weight, np.int8(3))
    got = written(np.zeros((7, 37), np.int32), multiply, x, *packed.arrays)
    yield got, (np.int64(x) - x[0, 0]) @ (np.int64(weight) - 3).T


def recurrence():
    def run(plan, out, projected, weight, initial):
        recur(plan, projected, weight, None, initial, None, out, "tanh", False)

    projected, weight, initial = floats(3, 2, 21), floats(21, 21) / 5, floats(1, 2, 21)
    states = [initial[0]]
    for step in projected:
        states.append(np.tanh(step + states[-1] @ weight.T))
    yield written(floats(4, 2, 21), run, projected, pack_recurrent(weight, "tanh"), initial), [*states[1:], states[-1]]


def row_lookup():
    def look_up(plan, out, panels, picks, status):
        lookup_plan.rows(plan, [panels], layout, picks, out, Fault(status.data, 1))

    table = floats(6, 37)
    arrays, layout = parts_of(fastnorm.pack_weight(table))
    yield written(floats(4, 37), look_up, *arrays, PICKS, status()), table[PICKS]


def grouped_product():
    def multiply(plan, out, x, panels, ends):
        plan_grouped_linear(plan, x, panels, ends, out, layout=layout)

    x, weights = floats(7, 37), floats(2, 192, 37)  # whole panels on every target
    arrays, layout = parts_of(fastnorm.pack_weight(weights.reshape(-1, 37)))
    got = written(floats(7, 192), multiply, x, *arrays, np.array([3, 7]))
    yield got, np.concatenate([x[:3] @ weights[0].T, x[3:] @ weights[1].T])


PLANNER_CASES = [
    indexing,
    positions,
    fused_loop,
    folds,
    rankings,
    dynamic_quantising,
    exact_integer_product,
    recurrence,
    row_lookup,
    grouped_product,
]
