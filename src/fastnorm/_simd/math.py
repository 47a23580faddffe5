"""The exponential, the logarithm and what is built on them: to a few ulp, in the tails too, and at NaN and inf."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._runtime import target
from fastnorm._simd.shuffle import in_step
from fastnorm._simd.value import F32, F64, I32, I64, Float, Kind, Value, clamp, constant, fma, maximum, minimum, select


class _Format(NamedTuple):
    word: Kind
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # the first part is short, so that its multiples are exact
    exp_series: Sequence[float]  # minimax for (exp(r) - 1 - r) / r**2 on |r| <= ln(2) / 2
    tail_end: float  # where a * Phi(-a) has vanished, but its power of two is still within the headroom
    erf_series: Sequence[float]  # Chebyshev's for erf(x) / x - 1 in x**2, on |x| <= 1


# fmt: off
FORMATS = {
    F32: _Format(
        I32, 23, 127, (0.693359375, -2.1219444005469058e-4),
        (0.499999935139548, 0.16666520867627535, 0.04166838045489383, 0.008368709824985757, 0.0013814838474373765),
        14.6,
        (0.12837916584835093, -0.37612626666720334, 0.11283594715160218, -0.026854212010626412, 0.005189087423433974,
         -0.000801686428716587, 7.875875062685488e-05),
    ),
    F64: _Format(
        I64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10),
        (0.5, 0.16666666666666682, 0.041666666666666116, 0.008333333333317294, 0.0013888888889111264,
         0.00019841269895903027, 2.4801586930771565e-05, 2.75572352286744e-06, 2.755758020755309e-07,
         2.5111938719179363e-08, 2.082682417015798e-09),
        38.8,
        (0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777, 0.0052239776071164225,
         -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
         -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10),
    ),
}

# Minimax for Phi(-a) exp(a**2 / 2). In float32 as a ratio of two polynomials in a, whose chains run side by side.
_TAIL_NUMERATOR = 0.5, 0.43779705561874627, 0.1828396869336876, 0.040492176013728357, 0.004093061576654122
_TAIL_DENOMINATOR = (
    1.0, 1.6734789597742346, 1.200918430800165, 0.4684197064953289, 0.10150534176759529, 0.010259663087768073,
)
# In float64 as t times a polynomial in t = 1 / (a + shift).
_TAIL_SHIFT = 5.0
_TAIL_SERIES = (
    0.39894228029743456, 1.9947114342023078, 9.574610152168809, 43.88404812266145, 190.67081334164664,
    778.9565712145103, 2903.027709514016, 10847.011417588614, 13142.527119923627, 320604.16120793344,
    -3011008.2509476263, 29034112.737806182, -216835472.51134542, 1147184622.783408, -4163057547.002236,
    6650326023.307256, 21324087499.384563, -156874625415.5974, 416659288824.37164, -553734796014.0939,
    306714955322.364,
)
# fmt: on

_TANH_CUBIC = 0.044715
_HEADROOM = 64  # bits moved from the polynomial to the power of two, which so reaches the subnormals


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(in_step(total), x, coefficient)
    return total


def _power_of_two(x: Value, factor: Float) -> tuple[Value, Value]:
    """The integer n nearest to x * factor, and 2**n with the headroom."""
    form = FORMATS[x.kind]
    rounder = 1.5 * 2.0**form.fraction_bits + form.bias + _HEADROOM  # adding it leaves the exponent in the last bits
    rounded = fma(x, factor, rounder)
    return rounded - rounder, (rounded.view(form.word) << form.fraction_bits).view(x.kind)


def _exp_series(r: Value, factor: float = 1.0) -> Value:
    """exp(r * factor) less the headroom, for a product of at most ln(2) / 2 in size."""
    series = enumerate((1, 1, *FORMATS[r.kind].exp_series))
    return polynomial(r, [coefficient * factor**power * 2.0**-_HEADROOM for power, coefficient in series])


def less_octaves(x: Value, n: Value) -> Value:
    """x - n ln 2."""
    high, low = FORMATS[x.kind].ln2
    return fma(n, -low, fma(n, -high, x))


def exp_nonpositive(x: Value) -> Value:
    """exp(x) for x <= 0, as 2**n * exp(r), with r = x - n ln 2."""
    form = FORMATS[x.kind]
    x = maximum(x, -(form.bias + _HEADROOM) * math.log(2))  # there the exponent field is 0, and so is the result
    n, power = _power_of_two(x, 1 / math.log(2))
    return _exp_series(less_octaves(x, n)) * power


def octaves(x: Value) -> tuple[Value, Value]:
    """n and f, for a positive x = 2**n * (1 + f) with 1 + f between sqrt(1 / 2) and sqrt(2)."""
    form = FORMATS[x.kind]
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = select(is_subnormal, x * 2.0**_HEADROOM, x).view(form.word)
    above = bits - constant(math.sqrt(0.5), x.kind).view(form.word)
    n = (above.signed >> form.fraction_bits).to(I32).to(x.kind)
    fraction = (bits - (above & -(1 << form.fraction_bits))).view(x.kind) - 1
    return select(is_subnormal, n - _HEADROOM, n), fraction


def with_log_limits(x: Value, logarithm: Value) -> Value:
    """`logarithm` where x is positive and finite, and elsewhere what IEEE 754 makes of log(x)."""
    return select(x > 0, select(x < math.inf, logarithm, x), select(x == 0, constant(-math.inf, x.kind), math.nan))


def log(x: Value, lost: Value | None = None) -> Value:
    """log(x + lost), for a `lost` within the rounding of x. By the series of log(1 + f) = 2 atanh(f / (2 + f))."""
    form, (n, f) = FORMATS[x.kind], octaves(x)
    s = f / (2 + f)
    series = polynomial(s * s, [2 / (2 * term + 3) for term in range(4 if x.kind == F32 else 10)])
    small = n * form.ln2[1] if lost is None else fma(n, form.ln2[1], lost / x)
    return with_log_limits(x, fma(n, form.ln2[0], f + fma(s, fma(s * s, series, -f), small)))


def log1p(x: Value) -> Value:
    whole = 1 + x
    return select(x == 0, x, log(whole, x - (whole - 1)))


def product_error(a: Value, b: Value) -> Value:
    """What rounding takes from a * b."""
    if target.current.fma:
        return fma(a, b, -(a * b))
    form = FORMATS[a.kind]
    a_high, b_high = ((v.view(form.word) & -(1 << form.fraction_bits // 2 + 1)).view(v.kind) for v in (a, b))
    return (a_high * b_high - a * b) + a_high * (b - b_high) + (a - a_high) * b


def _gaussian(a: Value) -> Value:
    """exp(-a**2 / 2), within the tail's end. The square is reduced before it is rounded."""
    high, low = (2 * part for part in FORMATS[a.kind].ln2)
    n, power = _power_of_two(a * a, -0.5 / math.log(2))
    rest = fma(a, a, n * high) if target.current.fma else (a * a + n * high) + product_error(a, a)
    return _exp_series(fma(n, low, rest), -0.5) * power


def _normal_tail(a: Value, factor: Float) -> tuple[Value, Value]:
    """factor * Phi(-a) as exp(-a**2 / 2) and what multiplies it, for an `a` from 0 to the tail's end."""
    if a.kind == F32:
        return _gaussian(a), factor * polynomial(a, _TAIL_NUMERATOR) / polynomial(a, _TAIL_DENOMINATOR)
    shifted = a + _TAIL_SHIFT
    t = 1 / shifted
    tail = factor * t * polynomial(t, _TAIL_SERIES)
    # The tail grows as t**4 near 0, which magnifies the rounding of t.
    shortfall = (1 - t * shifted) - product_error(t, shifted) - t * (a - (shifted - _TAIL_SHIFT))
    return _gaussian(a), fma(tail, shortfall * t * (4 * _TAIL_SHIFT), tail)


def _within_tail(x: Value) -> Value:
    return minimum(abs(x), FORMATS[x.kind].tail_end)


def erf(x: Value) -> Value:
    """1 - 2 Phi(-sqrt(2) |x|) with the sign of x; but a series near 0, where that cancels."""
    gaussian, tail = _normal_tail(_within_tail(x * math.sqrt(2)), 2.0)
    far = fma(-gaussian, tail, 1.0)
    near = fma(x, polynomial(x * x, FORMATS[x.kind].erf_series), x)
    return select(abs(x) < 1, near, select(x < 0, -far, far))


def gelu(x: Value) -> Value:
    """x Phi(x) = max(x, 0) - |x| Phi(-|x|). Through the tail of Phi, since 1 + erf cancels for negative x."""
    a = _within_tail(x)
    gaussian, tail = _normal_tail(a, a)
    return fma(-gaussian, tail, maximum(x, -0.0))


def _mirrored(x: Value, slope: Value) -> Value:
    """An activation's slope at x, from that at -|x|: f(x) - f(-x) = x, so the two add up to 1."""
    return select(x < 0, slope, 1 - slope)


def gelu_slope(x: Value) -> Value:
    """Phi(x) + x phi(x)."""
    a = _within_tail(x)
    gaussian, tail = _normal_tail(a, 1.0)
    return _mirrored(x, gaussian * fma(a, -1 / math.sqrt(2 * math.pi), tail))


def _times_sigmoid(x: Value, decay: Value) -> Value:
    """x * sigmoid(z), for a z of x's sign and decay = exp(-|z|)."""
    return select(x < 0, maximum(x, -1000.0) * decay, x) / (1 + decay)  # the limit keeps -inf * 0 away


def _times_sigmoid_slope(x: Value, decay: Value, growth: Value) -> Value:
    """The slope of `_times_sigmoid`, for growth = |x| dz/dx."""
    share = 1 / (1 + decay)
    return _mirrored(x, decay * share * fma(-minimum(growth, 1e4), share, 1.0))  # the limit keeps inf * 0 away


def silu(x: Value) -> Value:
    return _times_sigmoid(x, exp_nonpositive(-abs(x)))


def silu_slope(x: Value) -> Value:
    return _times_sigmoid_slope(x, exp_nonpositive(-abs(x)), abs(x))


def _tanh_exponent(x: Value, cubic: float = _TANH_CUBIC) -> Value:
    """-|2 u|"""
    slope = -2 * math.sqrt(2 / math.pi)
    return abs(x) * fma(x * x, cubic * slope, slope)


def gelu_tanh(x: Value) -> Value:
    """x (1 + tanh(u)) / 2 = x sigmoid(2 u), with u = sqrt(2 / pi) (x + 0.044715 x**3)."""
    return _times_sigmoid(x, exp_nonpositive(_tanh_exponent(x)))


def gelu_tanh_slope(x: Value) -> Value:
    return _times_sigmoid_slope(x, exp_nonpositive(_tanh_exponent(x)), -_tanh_exponent(x, 3 * _TANH_CUBIC))


def relu(x: Value) -> Value:
    return maximum(x, 0.0)


def relu6(x: Value) -> Value:
    return clamp(x, 0.0, 6.0)


def leaky_relu(x: Value, slope: Float = 0.01) -> Value:
    return select(x < 0, x * slope, x)
