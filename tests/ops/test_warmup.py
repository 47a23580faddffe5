"""After ``warmup()``, no shape or layout compiles or loads anything."""

import multiprocessing
import sys

import numba
import numpy as np
import pytest
from calls import CALLS, FLOAT32, OPERATIONS
from layouts import INPUT_LAYOUTS, OUTPUT_LAYOUTS
from numba.core import event
from processes import TIMEOUT, needs_linux, run_alone

import fastnorm

TWO_THREADS = {"FASTNORM_NUM_THREADS": 2}


def late_calls(calls, dtypes):
    """Return the calls that compiled a kernel, or read one from the cache: in an empty cache they would compile."""
    opened = []
    sys.addaudithook(lambda name, args: name == "open" and str(args[0]).endswith(".kernel") and opened.append(args[0]))
    late = []
    for call in calls:
        for dtype in [dtype for dtype in call.dtypes if dtype.name in dtypes]:
            arrays = call.arrays(dtype)
            opened.clear()
            with event.install_recorder("numba:compile") as recorder:
                results = call.run(arrays)
                for layout in [] if call.is_large else INPUT_LAYOUTS:
                    out = None
                    if call.takes_out and layout in OUTPUT_LAYOUTS:
                        out = [layout(y) for y in call.blank_out(results)]
                    call.run({key: layout(array) for key, array in arrays.items()}, out)
            if opened or recorder.buffer:
                late.append(f"{call} in {dtype}")
    return late


def without_warmup():
    print(late_calls(CALLS[:1], ["float32"]))


def test_a_late_kernel_is_detected():
    for _ in ("perhaps compiled", "loaded"):
        assert run_alone(without_warmup) == f"['{CALLS[0]} in float32']\n"


def with_the_defaults():
    fastnorm.warmup()
    print(late_calls([call for call in CALLS if "mixed types" not in call.name], ["float32"]))


def test_the_default_covers_every_operation_in_float32():
    assert run_alone(with_the_defaults, env=TWO_THREADS) == "[]\n"


def with_one_name(op):
    dtypes = ["float32", "bfloat16"]
    fastnorm.warmup([op], dtypes)
    return late_calls([call for call in CALLS if call.op == op], dtypes)


def with_each_name():
    # Each name gets a new fork of this cold process, so that none profits from another's kernels.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print([name for op in OPERATIONS for name in pool.apply_async(with_one_name, [op]).get(TIMEOUT)])


@needs_linux
def test_a_name_covers_its_operation_in_the_types_given_and_their_mixtures():
    assert run_alone(with_each_name, env=TWO_THREADS) == "[]\n"


def test_types_may_be_names_or_dtypes():
    fastnorm.warmup(["silu"], ["float32"])
    with event.install_recorder("numba:compile") as recorder:
        fastnorm.warmup(["silu"], [np.float32, FLOAT32])
    assert not recorder.buffer


@pytest.mark.parametrize(
    ("arguments", "culprit"), [((["silu", "layernorm"],), "layernorm"), ((["silu"], ["float33"]), "float33")]
)
def test_unknown_names_are_refused(arguments, culprit):
    with pytest.raises(ValueError, match=culprit):
        fastnorm.warmup(*arguments)


def test_show_config_says_what_was_chosen(capsys):
    with fastnorm.num_threads(13):
        fastnorm.show_config()
    text = capsys.readouterr().out
    for fact in (fastnorm.__version__, numba.__version__, np.__version__, "13", "cpu", "vector", "thread", "cache"):
        assert fact in text.lower()
