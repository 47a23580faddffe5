"""Operations that both front ends have, and that need no node of their own."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import FLOAT32, Node, Operand, require
from fastnorm._graph.sizes import normal_axis
from fastnorm._plan.operand import Shape
from fastnorm._simd.element import ELEMENTS

_GOLDEN = 0x9E3779B97F4A7C15
_MIXES = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)  # SplitMix64's


def widened(x: Node) -> Node:
    """A 16-bit float as float32."""
    return x.cast(ELEMENTS[x.dtype].wide.dtype) if x.is_float else x


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    return condition.apply("where", if_true, if_false)


def clip(x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


def leaky_relu(x: Node, slope: Operand) -> Node:
    return where(x < 0, x * slope, x)


def elu(x: Node, alpha: float) -> Node:
    return where(x < 0, x.apply("expm1") * alpha, x)


def hard_sigmoid(x: Node, slope: float = 1 / 6, shift: float = 0.5) -> Node:
    return clip(x * slope + shift, 0, 1)


def mish(x: Node) -> Node:
    return x * x.apply("softplus").apply("tanh")


def is_nan(x: Node) -> Node:
    return ~x.apply("eq", x)


def power(x: Node, exponent: Operand) -> Node:
    """Small whole powers are products, as the rules expect them."""
    known: Any = exponent
    if isinstance(exponent, Node):
        known = exponent.number if exponent.constant and exponent.ndim <= x.ndim else None
    if known in (1, 2, 3):
        return functools.reduce(operator.mul, [x] * int(known))
    require(x.is_float, "powers of integers have no kernel")
    if known == 0.5:
        return x.apply("sqrt")
    return x.apply("pow", exponent.cast(x.dtype) if isinstance(exponent, Node) else exponent)


def affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = x * weight.cast(x.dtype) if weight else x
    return x + bias.cast(x.dtype) if bias else x


def _by_channel(x: Node, *vectors: Node | None) -> list[Node | None]:
    if x.ndim < 2 or any(each and each.shape != x.shape[1:2] for each in vectors):
        shapes = [each.shape for each in vectors if each]
        raise ValueError(f"parameters of the shapes {shapes} do not fit the channels of the shape {x.shape}")
    return [each and moves.along(each, 1, x.ndim) for each in vectors]


def batch_norm(x: Node, weight: Node | None, bias: Node | None, mean: Node, var: Node, eps: float) -> Node:
    wide = widened(x)
    weight, bias, centre, spread = (each and each.cast(wide.dtype) for each in _by_channel(x, weight, bias, mean, var))
    assert centre and spread
    return affine(wide - centre, (weight or 1) / (spread + eps).apply("sqrt"), bias).cast(x.dtype)


def group_norm(x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float) -> Node:
    return affine(layers.group_norm(x, groups, eps), *_by_channel(x, weight, bias))


def log_sum_exp(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    peak = layers.reduce(x, "max", axes)
    peak = where(abs(peak) < math.inf, peak, 0)
    return layers.reduce(widened(x - peak).apply("exp"), "add", axes).apply("log").cast(x.dtype) + peak


def log_softmax(x: Node, axes: Iterable[int]) -> Node:
    axes, wide = tuple(axes), widened(x)
    shifted = wide - layers.reduce(wide, "max", axes)
    # The peak's own term stays out of the sum, where it would swallow the digits of a probability near 1.
    is_peak = shifted.apply("eq", 0)
    others = layers.reduce(where(is_peak, 0, shifted.apply("exp")), "add", axes)
    return (shifted - (others + (layers.reduce(is_peak.cast(wide.dtype), "add", axes) - 1)).apply("log1p")).cast(
        x.dtype
    )


def triangle(x: Node, diagonal: Operand, upper: bool) -> Node:
    offsets = moves.positions(x, -1) - moves.positions(x, -2)
    return where(offsets >= diagonal if upper else offsets <= diagonal, x, 0)


def pad_from_itself(x: Node, margins: Sequence[tuple[int, int]], mode: str) -> Node:
    """`mode` is "reflect", "edge" or "wrap"."""
    for axis, (before, after) in enumerate(margins):
        if before == 0 and after == 0:
            continue
        size = x.shape[axis]
        require(before >= 0 and after >= 0 and size > 0, "it cuts, or pads an empty axis")
        require(mode == "edge" or max(before, after) <= size - (mode == "reflect"), "its margin is wider than the data")
        if mode == "edge":
            ends = (0, before), (size - 1, after)
            parts = [moves.expand(moves.narrow(x, axis, at, 1), moves.with_size(x.shape, axis, n)) for at, n in ends]
        elif mode == "reflect":
            parts = [moves.narrow(x, axis, before, before, -1), moves.narrow(x, axis, size - 2, after, -1)]
        else:
            parts = [moves.narrow(x, axis, size - before, before), moves.narrow(x, axis, 0, after)]
        x = moves.concat([parts[0], x, parts[1]], axis)
    return x


def linear_taps(share: Node) -> list[Node]:
    return [1 - share, share]


def cubic_taps(share: Node, a: float = -0.75) -> list[Node]:
    def near(t: Node) -> Node:
        return ((a + 2) * t - (a + 3)) * t * t + 1

    def far(t: Node) -> Node:
        return ((a * t - 5 * a) * t + 8 * a) * t - 4 * a

    return [far(share + 1), near(share), near(1 - share), far(2 - share)]


def nearest(x: Node, axis: int, places: Node) -> Node:
    """The elements at these whole floats along an axis, or at its ends for those beyond."""
    return moves.take(x, clip(places.cast(np.int64), 0, x.shape[axis] - 1), axis, wraps=False)


def interpolate(x: Node, axis: int, places: Node, taps: Callable[[Node], list[Node]]) -> Node:
    """`taps` gives the weights of the elements around a place, from its fraction."""
    below, axis = places.apply("floor"), normal_axis(axis, x.ndim)
    weights = [moves.along(each.cast(x.dtype), axis, x.ndim) for each in taps(places - below)]
    terms = [nearest(x, axis, below + step) * each for step, each in enumerate(weights, 1 - len(weights) // 2)]
    return functools.reduce(operator.add, terms)


def _random_bits(seed: Node, stream: int, count: int) -> Node:
    counters = moves.iota(seed.graph, count).cast(np.uint64)
    bits = counters * _GOLDEN + (seed.cast(np.uint64) + seed.graph.constant(stream * _MIXES[0][1] % 2**64, np.uint64))
    for shift, factor in _MIXES:
        bits = (bits ^ bits.apply("shift_right", shift)) * factor
    return bits


def _fraction(bits: Node, shift: int) -> Node:
    """In [0, 1)."""
    return (bits.apply("shift_right", shift) & 2**24 - 1).cast(np.int32).cast(FLOAT32) * 2.0**-24


def random_uniform(seed: Node, stream: int, shape: Shape) -> Node:
    """Float32 values that depend on the seed, the stream and their position alone."""
    return moves.view_as(_fraction(_random_bits(seed, stream, math.prod(shape)), 40), shape)


def random_normal(seed: Node, stream: int, shape: Shape) -> Node:
    bits = _random_bits(seed, stream, math.prod(shape))
    radius = ((1 - _fraction(bits, 40)).apply("log") * -2).apply("sqrt")
    return moves.view_as(radius * (_fraction(bits, 16) * math.tau).apply("cos"), shape)
