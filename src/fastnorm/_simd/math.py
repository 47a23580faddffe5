"""The exponential and the functions built on it: within a few ulp, in the tails too, and right at NaN and inf."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._runtime import target
from fastnorm._simd.value import F32, F64, I32, I64, Kind, Value, clamp, fma, maximum, minimum, select


class _Format(NamedTuple):
    word: Kind
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # the first part is short, so that its multiples are exact
    exp_series: Sequence[float]  # minimax for (exp(r) - 1 - r) / r**2 on |r| <= ln(2) / 2
    tail_shift: float
    tail_series: Sequence[float]  # minimax for Phi(-a) exp(a**2 / 2) / t in t = 1 / (a + tail_shift)
    tail_end: float  # where a * Phi(-a) has vanished


# fmt: off
_FORMATS = {
    F32: _Format(
        I32, 23, 127, (0.693359375, -2.1219444005469058e-4),
        (0.499999935139548, 0.16666520867627535, 0.04166838045489383, 0.008368709824985757, 0.0013814838474373765),
        3.0,
        (0.39887025119300623, 1.20186761996415, 3.0423267369021803, 9.625855000542483, -12.323048657787112,
         156.68867713155126, -585.311061396658, 838.3111233501872, -440.47179996411796),
        14.6,
    ),
    F64: _Format(
        I64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10),
        (0.5, 0.16666666666666682, 0.041666666666666116, 0.008333333333317294, 0.0013888888889111264,
         0.00019841269895903027, 2.4801586930771565e-05, 2.75572352286744e-06, 2.755758020755309e-07,
         2.5111938719179363e-08, 2.082682417015798e-09),
        5.0,
        (0.39894228029743456, 1.9947114342023078, 9.574610152168809, 43.88404812266145, 190.67081334164664,
         778.9565712145103, 2903.027709514016, 10847.011417588614, 13142.527119923627, 320604.16120793344,
         -3011008.2509476263, 29034112.737806182, -216835472.51134542, 1147184622.783408, -4163057547.002236,
         6650326023.307256, 21324087499.384563, -156874625415.5974, 416659288824.37164, -553734796014.0939,
         306714955322.364),
        39.0,
    ),
}
# fmt: on

_HEADROOM = 64  # bits moved from the polynomial to the power of two, which so reaches the subnormals


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def exp_nonpositive(x: Value, low: Value | None = None) -> Value:
    """exp(x + low) for x <= 0, where `low` is what rounding took from x. As 2**n * exp(r), with r = x - n ln 2."""
    form = _FORMATS[x.kind]
    bias = form.bias + _HEADROOM
    x = maximum(x, -bias * math.log(2))  # there the exponent field is 0, and so is the result
    rounder = 1.5 * 2.0**form.fraction_bits + bias  # adding it leaves n + bias in the last bits
    rounded = fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    r = fma(n, -form.ln2[1], fma(n, -form.ln2[0], x))
    series = [coefficient * 2.0**-_HEADROOM for coefficient in (1, 1, *form.exp_series)]
    power = (rounded.view(form.word) << form.fraction_bits).view(x.kind)
    return _polynomial(r if low is None else r + low, series) * power


def _product_error(a: Value, b: Value) -> Value:
    """What rounding takes from a * b."""
    if target.current.fma:
        return fma(a, b, -(a * b))
    form = _FORMATS[a.kind]
    a_high, b_high = ((v.view(form.word) & -(1 << form.fraction_bits // 2 + 1)).view(v.kind) for v in (a, b))
    return (a_high * b_high - a * b) + a_high * (b - b_high) + (a - a_high) * b


def gelu(x: Value) -> Value:
    """x Phi(x) = max(x, 0) - |x| Phi(-|x|). Through the tail of Phi, since 1 + erf cancels for negative x."""
    form = _FORMATS[x.kind]
    a = minimum(abs(x), form.tail_end)
    shifted = a + form.tail_shift
    t = 1 / shifted
    half = a * -0.5
    gaussian = exp_nonpositive(half * a, _product_error(half, a))
    tail = a * t * _polynomial(t, form.tail_series)
    if x.kind == F64:  # its larger shift makes the tail grow as t**4 near 0, which magnifies the rounding of t
        shortfall = (1 - t * shifted) - _product_error(t, shifted) - t * (a - (shifted - form.tail_shift))
        tail = fma(tail, shortfall * t * (4 * form.tail_shift), tail)
    return fma(-gaussian, tail, maximum(x, -0.0))


def _times_sigmoid(x: Value, decay: Value) -> Value:
    """x * sigmoid(z), for a z of x's sign and decay = exp(-|z|)."""
    return select(x < 0, maximum(x, -1000.0) * decay, x) / (1 + decay)  # the limit keeps -inf * 0 away


def silu(x: Value) -> Value:
    return _times_sigmoid(x, exp_nonpositive(-abs(x)))


def gelu_tanh(x: Value) -> Value:
    """x (1 + tanh(u)) / 2 = x sigmoid(2 u), with u = sqrt(2 / pi) (x + 0.044715 x**3)."""
    slope = -2 * math.sqrt(2 / math.pi)
    return _times_sigmoid(x, exp_nonpositive(abs(x) * fma(x * x, 0.044715 * slope, slope)))


def relu(x: Value) -> Value:
    return maximum(x, 0.0)


def relu6(x: Value) -> Value:
    return clamp(x, 0.0, 6.0)


def leaky_relu(x: Value) -> Value:
    return select(x < 0, x * 0.01, x)
