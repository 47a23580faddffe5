"""A process that keeps calling does not keep growing, whether or not its shapes repeat."""

import gc
import itertools
import os
import tracemalloc
from pathlib import Path

import numpy as np
from processes import needs_linux, run_alone

import fastnorm
from fastnorm._plan.operation import plans

SHAPES = np.random.default_rng(0).permutation(list(itertools.product(range(1, 31), repeat=3))).tolist()
DATA = np.ones(30**3, np.float32)
OPS = ["layer_norm", "matmul", "softmax", "sum"]
MOST_BYTES_PER_CALL = 80


def call_in(shapes):
    """Return the number of calls."""
    for m, k, n in shapes:
        x = DATA[: m * k * n].reshape(m, k, n)
        fastnorm.layer_norm(x)
        fastnorm.softmax(x)
        fastnorm.sum(x, 1)
        fastnorm.matmul(DATA[: m * k].reshape(m, k), DATA[: k * n].reshape(k, n))
    return len(OPS) * len(shapes)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_the_cache_of_plans_is_bounded():
    plans.clear()
    for shape in SHAPES[:2000]:
        before = len(plans)
        call_in([shape])
        if len(plans) < before:
            return
    raise AssertionError(f"it holds {len(plans)} plans and has dropped none")


def plan_new_shapes():
    def kept_bytes():
        plans.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    fastnorm.warmup(OPS)
    tracemalloc.start()
    call_in([(30, 30, 30), *SHAPES[:100]])  # the largest first, so that the workspace has its final size
    before = kept_bytes()
    calls = call_in(SHAPES[100:400])
    growth = kept_bytes() - before
    assert growth < MOST_BYTES_PER_CALL * calls, f"grew by {growth} bytes in {calls} calls"


def test_planning_keeps_nothing_outside_that_cache():
    run_alone(plan_new_shapes)


def repeat_shapes():
    call_in(SHAPES[:100] * 10)
    before = resident_bytes()
    calls = call_in(SHAPES[:100] * 250)
    growth = resident_bytes() - before
    assert growth < MOST_BYTES_PER_CALL * calls, f"grew by {growth} bytes in {calls} calls"


@needs_linux
def test_memory_stays_flat_over_100_000_calls():
    run_alone(repeat_shapes)
