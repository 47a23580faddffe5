"""What follows a product while its sums are in the first-level cache: the activation, the residual and rounding."""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._ops.common.rows import Walk
from fastnorm._simd import math
from fastnorm._simd.control import loop, switch, when
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, spans
from fastnorm._simd.value import I64, Int, Value, Var, clamp, constant, select

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": math.relu,
    "gelu": math.gelu,
    "gelu_tanh": math.gelu_tanh,
    "silu": math.silu,
    "relu6": math.relu6,
    "leaky_relu": math.leaky_relu,
}


def activation_code(activation: Any) -> int:
    """For an `Epilogue`."""
    names = (None, *ACTIVATIONS)
    if activation not in names:
        raise ValueError(f"activation is {activation!r}, expected one of {names}")
    return names.index(activation)


class Epilogue(NamedTuple):
    bias: Pointer  # null if absent, like the residual
    activation: Int  # 0 for none, or 1 + its place in ACTIVATIONS
    residual: Pointer
    residual_rows: Walk
    adds_first: bool = False  # the residual goes inside the activation, as in a ResNet block


CLAMPS = tuple(map(activation_code, (None, "relu", "relu6")))


class Closing(NamedTuple):
    """The epilogues that are short enough to apply in registers: a residual of the working type, and then a clamp."""

    residual: Block  # null if absent
    low: Value
    high: Value

    @classmethod
    def of(cls, activation: Int, residual: Block) -> "Closing":
        """For an activation among `CLAMPS`."""
        zero = constant(0, residual.data.element.kind)
        return cls(residual, select(activation == 0, -inf, zero), select(activation == CLAMPS[2], zero + 6, inf))

    def only_if(self, condition: Value) -> "Closing":
        residual = self.residual._replace(data=self.residual.data.only_if(condition))
        return Closing(residual, select(condition, self.low, -inf), select(condition, self.high, inf))

    def clamped(self, value: Value) -> Value:
        return clamp(value, self.low, self.high)


def each_activation(code: Int) -> Iterator[Callable[[Value], Value]]:
    """Emit the body for each activation, and run the one with this code."""
    functions = [lambda value: value, *ACTIVATIONS.values()]
    return (functions[index] for index in switch(code, range(len(functions))))


@outlined
def finish(sums: Block, rows: Int, columns: Int, out: Block, epilogue: Epilogue | None, row: Int, column: Int) -> None:
    """Activate, add the residual and round, while the sums are in cache."""
    lanes = 2 * sums.data.element.lanes
    if epilogue is None:
        for i in loop(rows):
            for span in spans(columns, lanes):
                out.at(i).data[span] = sums.at(i).data[span]
        return
    for activate in each_activation(epilogue.activation):
        for i in loop(rows):
            residual = epilogue.residual + (epilogue.residual_rows.offset(row + i) + column)
            for span in spans(columns, lanes):
                value = sums.at(i).data[span]
                total = Var(value if epilogue.adds_first else activate(value))
                with when(epilogue.residual.present):
                    total += residual[span].to(value.kind)
                out.at(i).data[span] = activate(total.get()) if epilogue.adds_first else total


def finish_alone(bias: Value, residual: Value, code: Value) -> Value:
    """The formula of an output that has no term to sum. The activation's code comes as a float."""
    result = Var(bias + residual)
    for activate in each_activation(code.to(I64)):
        result.set(activate(result.get()))
    return result.get()
