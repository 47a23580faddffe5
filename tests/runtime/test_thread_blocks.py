"""A `num_threads` block reaches its own thread and task, for as long as it is open."""

import asyncio
import contextvars

import numpy as np
import pytest

import fastnorm as fn
from fastnorm._plan.plan import Plan

DEFAULT = fn.get_num_threads()
ONE, OTHER = DEFAULT + 1, DEFAULT + 2


def test_tasks_that_take_turns_each_keep_their_limit():
    async def watch(limit, turns):
        with fn.num_threads(limit):
            seen = {await asyncio.sleep(0) or fn.get_num_threads() for _ in range(turns)}
        return seen, fn.get_num_threads()

    async def together():
        return await asyncio.gather(watch(ONE, 2), watch(OTHER, 5))

    assert asyncio.run(together()) == [({ONE}, DEFAULT), ({OTHER}, DEFAULT)]
    assert fn.get_num_threads() == DEFAULT


def test_a_block_reaches_the_tasks_that_it_starts_but_no_other_thread():
    async def read():
        return fn.get_num_threads()

    async def start():
        with fn.num_threads(ONE):
            seen = [await asyncio.create_task(read()), await asyncio.to_thread(fn.get_num_threads)]
            late = asyncio.create_task(read())
        return [*seen, await late]

    assert asyncio.run(start()) == [ONE, DEFAULT, DEFAULT]


def hold(limit):
    with fn.num_threads(limit):
        yield


def test_blocks_may_end_out_of_order():
    first, second = hold(ONE), hold(OTHER)
    next(first), next(second)
    first.close()
    assert fn.get_num_threads() == OTHER
    second.close()
    assert fn.get_num_threads() == DEFAULT


def test_a_block_may_end_in_another_context():
    block = hold(ONE)
    next(block)
    contextvars.Context().run(block.close)
    assert fn.get_num_threads() == DEFAULT


def test_a_call_is_planned_for_the_limit(monkeypatch):
    limits, team = set(), Plan.team
    monkeypatch.setattr(Plan, "team", lambda plan, cycles: limits.add(plan.threads) or team(plan, cycles))
    x = np.ones(1237, np.float32)
    for limit in 37, 41:
        with fn.num_threads(limit):
            fn.silu(x)
    assert limits == {37, 41}


@pytest.mark.parametrize("count", [True, np.array(2.0), np.array([2, 3])])
def test_what_only_looks_like_a_count_is_refused(count):
    with pytest.raises(TypeError, match=r"^n is"):
        fn.num_threads(count)
