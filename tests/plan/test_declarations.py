"""Planners declare their arrays' roles, and jobs their scratch."""

import numpy as np
import pytest
from calls import CALLS

import fastnorm
from fastnorm._plan.operand import Operand
from fastnorm._plan.operation import operation
from fastnorm._plan.roles import Input
from fastnorm._runtime import program
from fastnorm._runtime.board import BOARD_BYTES, RECORD_BYTES
from fastnorm._runtime.program import built_ins

CANARY, MARGIN = 0xFF, 1 << 16  # a run of these bytes is NaN in every float type


def test_an_array_without_a_role_is_refused():
    def planner(plan, x: Input, out_of_habit: Operand): ...

    with pytest.raises(TypeError, match="out_of_habit"):
        operation(planner)


@pytest.mark.every_kernel
@pytest.mark.parametrize("call", CALLS, ids=str)
def test_kernels_keep_to_their_workspace_and_read_nothing_stale(monkeypatch, call):
    def with_canaries(code, _, arrays):
        size = program.workspace_bytes(code)
        memory = np.full(size + MARGIN + RECORD_BYTES, CANARY, np.uint8)
        memory = memory[1 + -memory.ctypes.data % RECORD_BYTES :]  # so that aligning leaves the least room
        memory[: RECORD_BYTES - 1 + BOARD_BYTES] = 0
        results = execute(code, memory[:size], arrays)
        assert (memory[size:] == CANARY).all()
        return results

    program.load()
    arrays = call.arrays(call.dtypes[0])
    expected, execute = call.run(arrays), built_ins.execute
    monkeypatch.setattr(built_ins, "execute", with_canaries)
    for threads in 1, 3:
        with fastnorm.num_threads(threads):
            assert [y.tobytes() for y in call.run(arrays)] == [y.tobytes() for y in expected]
