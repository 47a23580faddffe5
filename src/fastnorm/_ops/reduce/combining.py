"""Combining and ordering the values of any element type, as NumPy does."""

import math
from collections.abc import Callable

from fastnorm._simd.element import BOOLEAN, Element
from fastnorm._simd.value import F32, I32, I64, Int, Value, as_value, bits_of, constant, is_float, select

_ON_BOOLS = {"add": "max", "mul": "min"}


def _top_bit(value: Value) -> int:
    return -(1 << bits_of(value.kind) - 1)


def _comparable(value: Value, element: Element) -> Value:
    """Integers compare as signed."""
    return value ^ _top_bit(value) if element.is_unsigned else value


def combiner(combine: str, element: Element) -> Callable[[Value, Value], Value]:
    """The function that is named "add", "mul", "max" or "min". Integers wrap, and NaN propagates."""
    combine = _ON_BOOLS.get(combine, combine) if element is BOOLEAN else combine
    beats = Value.__gt__ if combine == "max" else Value.__lt__

    def extreme(a: Value, b: Value) -> Value:
        best = select(beats(_comparable(b, element), _comparable(a, element)), b, a)
        return select(b != b, b, best) if is_float(b.kind) else best

    return {"add": Value.__add__, "mul": Value.__mul__, "max": extreme, "min": extreme}[combine]


def identity(combine: str, element: Element, lanes: int = 0) -> Value:
    """What leaves every value as it is."""
    if is_float(element.kind):
        return constant({"add": -0.0, "mul": 1, "max": -math.inf, "min": math.inf}[combine], element.kind, lanes)
    lowest = 0 if element.is_unsigned else -(1 << bits_of(element.kind) - 1)
    highest = 1 if element is BOOLEAN else ~lowest
    return constant({"add": 0, "mul": 1, "max": lowest, "min": highest}[combine], element.kind, lanes)


def rank_of(value: Value, element: Element, flip: Int, nan_wins: bool) -> Value:
    """A signed integer that orders values: upwards if `flip` is 0, and downwards if it is -1.

    The two zeros tie. NaN is the largest value, or if it wins, has the highest rank in either direction.
    """
    if not is_float(value.kind):
        return _comparable(value, element) ^ as_value(flip).to(value.kind)
    bits = (value + 0.0).view(I32 if value.kind == F32 else I64)
    highest, flip = constant(~_top_bit(bits), bits.kind), as_value(flip).to(bits.kind)
    rank = bits ^ (bits.signed >> bits_of(bits.kind) - 1) & highest
    return select(value != value, highest if nan_wins else highest ^ flip, rank ^ flip)
