"""The planners of the elementwise operations."""

from collections.abc import Callable

from fastnorm._ops.common.copy_plan import gradient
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


def plan_activation_backward(
    plan: Plan, dy: Input, x: Input, out: Output, *, formula: Callable[[Value, Value], Value]
) -> Operand:
    check_like(x, dy=dy)
    dx = plan.result("out", out, x.shape, x.element)
    map_elements(plan, formula, [dy, x], dx)
    return dx


def plan_swiglu_backward(
    plan: Plan, dy: Input, gate: Input, up: Input, out_gate: Output, out_up: Output, *, needs: tuple[bool, ...]
) -> tuple[Operand | None, Operand | None]:
    check_like(gate, dy=dy, up=up)
    dgate = gradient(plan, needs[0], out_gate, gate.shape, gate.element)
    dup = gradient(plan, needs[1], out_up, up.shape, up.element)
    if dgate:
        map_elements(plan, formulas.swiglu_backward, [dy, gate, up], dgate, further=[dup or up.element])
    elif dup:
        map_elements(plan, formulas.swiglu, [gate, dy], dup)
    return dgate, dup
