"""What pooling keeps of the taps that it has seen, with a window in each lane."""

import math
from typing import TypeAlias

from fastnorm._simd.shuffle import fold
from fastnorm._simd.value import F32, I32, I64, Kind, Value, Var, constant, lanes_of, maximum, minimum, select


def _larger_or_nan(best: Value, value: Value) -> Value:
    """A true comparison is all ones, which is a NaN: cheaper than a blend, and a shorter chain."""
    word = I32 if value.kind == F32 else I64
    return (maximum(best, value).view(word) | select(value != value, constant(-1, word), 0)).view(value.kind)


class Average:
    neutral = 0.0

    def __init__(self, kind: Kind, first_tap: Value) -> None:
        self.total = Var(constant(0, kind, lanes_of(kind)))

    def add(self, value: Value, tap: Value) -> None:
        self.total += value

    def result(self, divisor: Value) -> Value:
        return self.total / divisor

    def folded(self, divisor: Value) -> Value:
        """The result, where all lanes served one window."""
        return fold(self.total.get()) / divisor


class Maximum:
    neutral = -math.inf

    def __init__(self, kind: Kind, first_tap: Value) -> None:
        self.best = Var(constant(self.neutral, kind, lanes_of(kind)))

    def add(self, value: Value, tap: Value) -> None:
        self.best.set(_larger_or_nan(self.best.get(), value))

    def result(self, divisor: Value) -> Value:
        return self.best.get()

    def folded(self, divisor: Value) -> Value:
        return fold(self.best.get(), _larger_or_nan)


class Winner(Maximum):
    """The first tap that holds the maximum. Taps must come in order."""

    def __init__(self, kind: Kind, first_tap: Value) -> None:
        super().__init__(kind, first_tap)
        self.tap = Var(first_tap.splat(lanes_of(kind)))

    def add(self, value: Value, tap: Value) -> None:
        best = self.best.get()
        self.tap.set(select(~(value <= best) & (best == best), tap, self.tap))
        super().add(value, tap)

    def result(self, divisor: Value) -> Value:
        return self.tap.get()

    def folded(self, divisor: Value) -> Value:
        best = self.best.get()
        return fold(select((best == super().folded(divisor)) | (best != best), self.tap, 2**31 - 1), minimum)


Reduction: TypeAlias = Average | Maximum
