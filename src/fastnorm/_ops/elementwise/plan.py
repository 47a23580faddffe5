"""The planners of the elementwise operations."""

from collections.abc import Callable

from fastnorm._ops.common.map_plan import map_elements
from fastnorm._ops.elementwise import formulas
from fastnorm._plan.operand import Operand, check_like
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input, Output
from fastnorm._simd.value import Value


def plan_activation(plan: Plan, x: Input, out: Output, *, formula: Callable[[Value], Value]) -> Operand:
    y = plan.result("out", out, x.shape, x.element)
    map_elements(plan, formula, [x], y)
    return y


def plan_swiglu(plan: Plan, gate: Input, up: Input, out: Output) -> Operand:
    check_like(gate, up=up)
    y = plan.result("out", out, gate.shape, gate.element)
    map_elements(plan, formulas.swiglu, [gate, up], y)
    return y
