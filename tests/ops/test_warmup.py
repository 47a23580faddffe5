"""After ``warmup()``, no shape or layout compiles or loads anything."""

import contextlib
import itertools
import math
import sys

import numpy as np
import pytest
from calls import CALLS, FLOAT32, OPERATIONS, record_no_recipes
from layouts import INPUT_LAYOUTS, OUTPUT_LAYOUTS
from processes import collect_rarely, run_alone

import fastnorm
from fastnorm._plan import plan, recipes
from fastnorm._runtime import jit

TWO_THREADS = {"FASTNORM_NUM_THREADS": 2}
OTHER_SHAPES = 40  # for each operation


def in_every_layout(call, dtypes):
    for dtype in [dtype for dtype in call.dtypes if dtype.name in dtypes]:
        arrays = call.arrays(dtype)
        results = call.run(arrays)
        for layout in [] if call.is_large else INPUT_LAYOUTS:
            out = None
            if call.takes_out and layout in OUTPUT_LAYOUTS:
                out = [layout(y) for y in call.blank_out(results)]
            call.run({key: layout(array) for key, array in arrays.items()}, out)


def resized(rng, call, arrays):
    """Arguments in which about half of the sizes are others, from 1 to 600. Sizes that were equal stay equal."""
    shapes = {key: array.shape for key, array in arrays.items()}
    shapes |= {key: call.arguments[key] for key, name in enumerate(call.parameters) if name == "shape"}
    sizes = sorted({size for shape in shapes.values() for size in shape})
    while True:
        new = {size: int(600 ** rng.random()) if size > 1 and rng.random() < 0.5 else size for size in sizes}
        changed = {key: tuple(new[size] for size in shape) for key, shape in shapes.items()}
        if changed != shapes and max(map(math.prod, changed.values())) <= 50_000:
            return {key: np.resize(arrays[key], shape) if key in arrays else shape for key, shape in changed.items()}


def in_other_shapes(calls, dtypes):
    """Warm-up runs the table's own shapes, so only others can show that it reaches every kernel."""
    rng, accepted = np.random.default_rng(0), 0
    pairs = list(itertools.product(map(np.dtype, dtypes), repeat=2))
    for call in itertools.islice(itertools.cycle(calls), 100 * OTHER_SHAPES):
        data, weights = pairs[rng.integers(len(pairs))]
        with contextlib.suppress(ValueError):  # sizes that no longer fit each other
            call.run(resized(rng, call, call.arrays(data, weights)))
            accepted += 1
        if accepted == OTHER_SHAPES:
            return
    raise AssertionError(f"only {accepted} other shapes suit {calls[0].op}")


def exercise(op, dtypes):
    calls = [call for call in CALLS if call.op == op and (len(dtypes) > 1 or not call.is_mixed)]
    for call in calls:
        in_every_layout(call, dtypes)
    in_other_shapes([call for call in calls if not call.is_large and not call.is_mixed], dtypes)


def late_operations(ops):
    """Return those that looked for a kernel in the cache: in an empty one they would compile."""
    opened = []
    sys.addaudithook(lambda name, args: name == "open" and str(args[0]).endswith(".kernel") and opened.append(args[0]))
    late = []
    for op in ops:
        opened.clear()
        exercise(op, ["float32"])
        if opened:
            late.append(op)
    return late


def without_warmup():
    print(late_operations(["silu"]))


def test_a_late_kernel_is_detected():
    for _ in ("perhaps compiled", "loaded"):
        assert run_alone(without_warmup) == "['silu']\n"


def with_the_defaults():
    collect_rarely()
    fastnorm.warmup()
    record_no_recipes(pytest.MonkeyPatch())
    print(late_operations(OPERATIONS))


def test_the_default_covers_every_operation_in_float32():
    assert run_alone(with_the_defaults, env=TWO_THREADS) == "[]\n"


def idle(words, bases, start, stop, scratch):
    return 0


@pytest.fixture
def planned(monkeypatch):
    """The variants that plans ask for. None is compiled, since the mixtures of types would take minutes."""
    variants = set()

    def record(kernel, form):
        variants.add(f"{kernel.__module__}.{kernel.__name__} {form}")
        return jit.request_native(idle)

    monkeypatch.setattr(plan, "kernel_address", record)
    record_no_recipes(monkeypatch)
    recipes.forget()
    with fastnorm.num_threads(2):
        yield variants
    recipes.forget()


@pytest.mark.parametrize("op", OPERATIONS)
def test_a_name_covers_its_operation_in_the_types_given_and_their_mixtures(planned, op):
    dtypes = ["float32", "bfloat16"]
    fastnorm.warmup([op], dtypes)
    warmed = set(planned)
    assert warmed
    exercise(op, dtypes)
    assert planned - warmed == set()


def test_types_may_be_names_or_dtypes(planned):
    fastnorm.warmup(["silu"], ["float32"])
    by_name = set(planned)
    fastnorm.warmup(["silu"], [np.float32, FLOAT32])
    assert planned == by_name


@pytest.mark.parametrize(
    ("arguments", "culprit"), [((["silu", "layernorm"],), "layernorm"), ((["silu"], ["float33"]), "float33")]
)
def test_unknown_names_are_refused(arguments, culprit):
    with pytest.raises(ValueError, match=culprit):
        fastnorm.warmup(*arguments)
