"""What follows a product while its sums are in the first-level cache: the activation, the residual and rounding."""

from collections.abc import Callable
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._ops.common.rows import Walk
from fastnorm._simd import math
from fastnorm._simd.control import loop, switch, when
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, spans
from fastnorm._simd.value import Int, Value, Var

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": math.relu,
    "gelu": math.gelu,
    "gelu_tanh": math.gelu_tanh,
    "silu": math.silu,
}


class Epilogue(NamedTuple):
    bias: Pointer  # null if absent, like the residual
    activation: Int  # 0 for none, or 1 + its place in ACTIVATIONS
    residual: Pointer
    residual_rows: Walk


@outlined
def finish(sums: Block, rows: Int, columns: Int, out: Block, epilogue: Epilogue | None, row: Int, column: Int) -> None:
    """Activate, add the residual and round, while the sums are in the first-level cache."""
    lanes = 2 * sums.data.element.lanes
    functions = [None, *ACTIVATIONS.values()]
    for index in switch(epilogue.activation, range(len(functions))) if epilogue else [0]:
        for i in loop(rows):
            residual = epilogue.residual + (epilogue.residual_rows.offset(row + i) + column) if epilogue else None
            for span in spans(columns, lanes):
                value = sums.at(i).data[span]
                total = Var(activate(value) if (activate := functions[index]) else value)
                if epilogue and residual:
                    with when(epilogue.residual.present):
                        total += residual[span].to(value.kind)
                out.at(i).data[span] = total
