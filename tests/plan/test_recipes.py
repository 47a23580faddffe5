"""A replayed recipe gives the very program that its planner would, and rarely needs the planner."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastnorm as fn
from fastnorm._plan import operation, recipes, size
from fastnorm._plan.plan import Plan
from fastnorm._plan.recipes import Recipe
from fastnorm._runtime import program
from fastnorm._runtime.program import built_ins

DATA = np.zeros(1 << 23, np.float32)


def block(*shape):
    return DATA[: np.prod(shape)].reshape(shape)


def quantized():
    return fn.pack_weight(block(70, 200), quantize="int8")


STREAMS = {
    "layer_norm": lambda a, b, c: fn.layer_norm(block(a, b, 40 * c), block(40 * c), return_stats=True),
    "long rows": lambda a, b, c: fn.softmax(block(1 + a % 3, 100 * b * c)),
    "layer_norm_backward": lambda a, b, c: fn.layer_norm_backward(block(a, b, c), block(a, b, c), axis=1),
    "batch_norm": lambda a, b, c: fn.batch_norm(block(a, 30 * b, c).swapaxes(1, 2), block(c), order="K"),
    "group_norm_backward": lambda a, b, c: fn.group_norm_backward(block(a, 2 * c, 30 * b), block(a, 2 * c, 30 * b), 2),
    "sum": lambda a, b, c: fn.sum(block(a, 20 * b, c), 1),
    "mean": lambda a, b, c: fn.mean(block(a, b, c).T, (0, 2)),
    "mean_backward": lambda a, b, c: fn.mean_backward(block(a, c), (a, b, c), 1),
    "gelu": lambda a, b, c: fn.gelu(block(a, b, c + 1)[..., 1:], out=DATA[-a * b * c :].reshape(a, b, c)),
    "swiglu_backward": lambda a, b, c: fn.swiglu_backward(block(a, b, c), block(a, b, c), block(a, b, c)),
    "softmax_backward": lambda a, b, c: fn.softmax_backward(block(a, b, c), block(a, b, c), 1),
    "cross_entropy_backward": lambda a, b, c: fn.cross_entropy_backward(1.0, block(a, 9 * b * c), np.zeros(a, int)),
    "linear_backward": lambda a, b, c: fn.linear_backward(block(a, b, 96), block(a, b, 8 * c), block(96, 8 * c)),
    "dropout": lambda a, b, c: fn.dropout(block(a, b, c), rng=0),
    "dropout across": lambda a, b, c: fn.dropout(block(a, b, c).mT, rng=0, out=DATA[-a * b * c :].reshape(a, b, c).mT),
    "max_pool_backward": lambda a, b, c: fn.max_pool_backward(block(2, a, b, c), block(2, a, 2 * b, 2 * c), 3, 2, 1),
    "avg_pool": lambda a, b, c: fn.avg_pool(
        block(2, a, b, c).transpose(0, 3, 1, 2), 3, 2, 1, ceil_mode=True, order="K"
    ),
    "matmul": lambda a, b, c: fn.matmul(block(5 * a, 9 * b), block(7 * c, 9 * b).T),
    "matmul_backward": lambda a, b, c: fn.matmul_backward(block(2, a, c), block(2, a, b), block(b, c)),
    "linear": lambda a, b, c: fn.linear(block(a, b, 8 * c), block(96, 8 * c), block(96), activation="relu"),
    "quantised linear": lambda a, b, c: fn.linear(block(a, b, 200), quantized(), residual=block(a, b, 70)),
    "attention": lambda a, b, c: fn.attention(block(4, a, 16), block(2, b * c, 16), block(2, b * c, 16), causal=True),
    "attention_backward": lambda a, b, c: fn.attention_backward(
        *[block(4, a * c, 16)] * 2, *[block(2, b * c, 16)] * 2, causal=True
    ),
    "conv3d": lambda a, b, c: fn.conv3d(block(1, 16, a, b, c), block(16, 16, 3, 3, 3), padding=1),
    "conv_transpose3d_backward": lambda a, b, c: fn.conv_transpose3d_backward(
        block(3, 2 * a + 1, 2 * b + 1, 2 * c + 1), block(2, a, b, c), block(2, 3, 3, 3, 3), stride=2
    ),
}


@pytest.fixture
def executed(monkeypatch):
    """The programs of the calls, which are not run."""

    def keep(code, workspace, arrays):
        codes.append(code)
        return np.zeros(1)

    codes = []
    program.load()
    monkeypatch.setattr(built_ins, "execute", keep)
    recipes.forget()
    return codes


@pytest.fixture
def planned(monkeypatch):
    """An item for each run of a planner."""
    runs = []
    monkeypatch.setattr(operation, "Plan", lambda *arguments: runs.append(1) or Plan(*arguments))
    return runs


@pytest.mark.parametrize("threads", [2, 24])
@pytest.mark.parametrize("name", STREAMS)
def test_a_program_does_not_depend_on_earlier_calls(executed, planned, monkeypatch, rng, name, threads):
    shapes = rng.integers(1, 41, (40, 3)).tolist()
    with fn.num_threads(threads):
        for shape in shapes:
            STREAMS[name](*shape)
        assert len(executed) == len(shapes) > len(planned)
        recipes.forget()
        monkeypatch.setattr(built_ins, "describe", lambda arrays: False)  # so the planners get plain integers
        for shape in shapes:
            STREAMS[name](*shape)
    assert executed[: len(shapes)] == executed[len(shapes) :]


@pytest.mark.parametrize("name", STREAMS)
def test_a_growing_size_rarely_runs_the_planner(executed, planned, name):
    for length in range(8, 264):
        STREAMS[name](9, length, 8)
    assert len(planned) <= 12


def test_a_long_filter_has_a_short_program(executed, planned):
    for length in 300_000, 300_001, 300_002, 300_000:
        fn.conv3d(block(1, 1, 1, 1, length), block(1, 1, 1, 1, 200_000))
    assert len(planned) == 2, "once in plain integers, and once for the recipe"
    assert max(map(len, executed)) < 4096


def test_a_replayed_call_is_checked_like_a_planned_one():
    for rows in 3, 4, 5:
        assert fn.layer_norm(block(rows, 8), block(8)).shape == (rows, 8)
        fn.sum(block(rows, 16)[:, ::2], 1)
    with pytest.raises(ValueError, match=r"weight has shape \(9,\), expected \(8,\)"):
        fn.layer_norm(block(5, 8), block(9))
    records = np.zeros((5, 8), [("value", np.float32), ("tag", np.uint8)])
    records["value"] = np.arange(8)
    assert fn.sum(records["value"], 1).tolist() == [28] * 5, "strides that are no whole elements"


def test_both_caches_stay_within_their_bounds(executed, monkeypatch):
    monkeypatch.setattr(recipes, "_RECIPE_BYTES", 1 << 18)
    monkeypatch.setattr(recipes, "_PROGRAM_BYTES", 1 << 15)
    for count in range(1, 100):
        fn.layer_norm(block(count, 8), eps=1 / count)
        fn.layer_norm(block(count, 9), eps=1 / count)
        assert sum(len(recipe.code) for recipe in recipes.recipes.values()) <= 1 << 18
        assert sum(map(len, recipes.programs.values())) <= 1 << 15
    assert recipes.recipes


OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, size.smaller, size.larger),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
    lambda a, b: a // (b or 4),
    lambda a, b: a % (b or 4),
    lambda a, b: abs(a) - -b,
    min,
    lambda a, b: size.choose(a < b, a, 7),
    lambda a, b: size.floor_power(abs(a) + 1),
    lambda a, b: len(range(a % 3)) + b,
]
NUMBERS = st.integers(-9, 9) | st.integers(-(2**61), 2**61)
INDICES = st.integers(0, 99)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), INDICES, INDICES), min_size=1, max_size=8),
    st.lists(st.tuples(NUMBERS, NUMBERS), min_size=2, max_size=6),
)
def test_replay_does_pythons_arithmetic_or_declines(instructions, inputs):
    def compute(a, b):
        values = [a, b, 0, 1, 8, -3]
        for function, left, right in instructions:
            values.append(function(values[left % len(values)], values[right % len(values)]))
        return values

    program.load()
    recipe = Recipe()
    for pair in inputs * 2:
        expected, description = compute(*pair), np.array(pair, np.int64).tobytes()
        if recipe.code and (words := built_ins.replay(*recipe, description)):
            assert np.frombuffer(words, np.int64).tolist() == expected
            continue
        trace = size.Trace()
        traced = compute(*map(trace.read, range(2), pair))
        assert list(map(size.value_of, traced)) == expected
        if max(map(abs, expected)) < 2**61:
            recipe = recipe.with_path(trace, traced)
            assert built_ins.replay(*recipe, description) == np.array(expected, np.int64).tobytes()
