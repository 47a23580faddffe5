"""The planners of the elementwise operations."""

from fastnorm._ops.common.map_plan import map_elements
from fastnorm._plan.operand import Operand, check_like
from fastnorm._plan.plan import Plan

_CYCLES = 1.5  # for each element


def plan_activation(plan: Plan, x: Operand, out: Operand | None = None, *, formula: str) -> Operand:
    y = plan.result("out", out, x.shape, x.element)
    map_elements(plan, formula, [x], y, _CYCLES)
    return y


def plan_swiglu(plan: Plan, gate: Operand, up: Operand, out: Operand | None = None) -> Operand:
    check_like(gate, up=up)
    y = plan.result("out", out, gate.shape, gate.element)
    map_elements(plan, "swiglu", [gate, up], y, _CYCLES)
    return y
