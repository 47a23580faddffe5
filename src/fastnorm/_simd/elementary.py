"""Elementary functions of float32 and float64: to a few ulp over the whole range, with IEEE 754's special cases.

None calls the C library, and no lane's result depends on another lane.
"""

import math

from fastnorm._runtime import target
from fastnorm._simd.control import loop, when
from fastnorm._simd.math import (
    FORMATS,
    exp_nonpositive,
    less_octaves,
    log,
    log1p,
    octaves,
    polynomial,
    product_error,
    with_log_limits,
)
from fastnorm._simd.shuffle import any_lane
from fastnorm._simd.value import (
    F32,
    F64,
    I32,
    I64,
    Float,
    Value,
    Var,
    builder,
    call_llvm,
    clamp,
    constant,
    fma,
    is_finite,
    maximum,
    minimum,
    select,
    type_suffix,
    unify,
)

__all__ = [
    "atan", "ceil", "cos", "exp", "expm1", "floor", "log", "log1p", "power", "rint", "sigmoid", "sin", "softplus",
    "tanh", "trunc",
]  # fmt: skip

_HALF_PI = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21  # the first two have 33 bits
_LARGE_ANGLE = 2.0**20  # below it, their multiples are exact
_TWO_OVER_PI = bytes.fromhex(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1921cfe1d"
    "eb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ffde05980fef2f118b"
    "5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d0856033046fc7b"
)
_DIGIT_BYTES = 3  # of a digit of that fraction, whose product with half a float64 is exact
_TWO_THIRDS = 2 / 3, 3.700743415417188e-17


def _intrinsic(name: str, *values: Value) -> Value:
    return Value(call_llvm(f"{name}.{type_suffix(values[0].type)}", values[0].type, *(v.node for v in values)))


def _copysign(size: Value, sign: Value) -> Value:
    return _intrinsic("copysign", size, sign)


def _has_rounding() -> bool:
    """Every CPU that fuses a multiply-add also rounds in one instruction. For others, LLVM may call the C library."""
    return target.current.fma


def rint(x: Value) -> Value:
    """The nearest integer; of two, the even one."""
    if _has_rounding():
        return _intrinsic("rint", x)
    whole = 2.0 ** FORMATS[x.kind].fraction_bits  # from here on there is no fraction
    return select(abs(x) < whole, _copysign((abs(x) + whole) - whole, x), x)


def floor(x: Value) -> Value:
    if _has_rounding():
        return _intrinsic("floor", x)
    nearest = rint(x)
    return select(nearest > x, nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return _intrinsic("ceil", x) if _has_rounding() else -floor(-x)


def trunc(x: Value) -> Value:
    return _intrinsic("trunc", x) if _has_rounding() else _copysign(floor(abs(x)), x)


def _two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """a + b, and what rounding took from it."""
    total = a + b
    b_share = total - a
    return total, (a - (total - b_share)) + (b - b_share)


def _nearest(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """The integer n nearest to x * factor: as a float, and as a word whose low bits are those of n + offset."""
    form = FORMATS[x.kind]
    rounder = 1.5 * 2.0**form.fraction_bits + offset
    rounded = fma(x, factor, rounder)
    return rounded - rounder, rounded.view(form.word)


def _exp_curve(r: Value) -> Value:
    """(exp(r) - 1 - r) / r**2, for |r| <= ln(2) / 2."""
    return polynomial(r, FORMATS[r.kind].exp_series)


def _exp_reduced(x: Value) -> tuple[Value, Value, tuple[Value, Value]]:
    """x within the range that matters, the n nearest to x / ln 2, and two factors of 2**n, which may not be a float."""
    form = FORMATS[x.kind]
    limit = (form.bias + form.fraction_bits + 2) * math.log(2)
    x = clamp(x, -limit, limit)
    n, fields = _nearest(x, 1 / math.log(2), 2 * form.bias)
    first, second = ((field << form.fraction_bits).view(x.kind) for field in (fields >> 1, fields - (fields >> 1)))
    return x, n, (first, second)


def exp(x: Value) -> Value:
    x, n, (first, second) = _exp_reduced(x)
    r = less_octaves(x, n)
    return fma(fma(_exp_curve(r), r, 1.0), r, 1.0) * first * second


def _scaled_expm1(x: Value, exponent: int = 0) -> Value:
    """2**exponent * (exp(x) - 1), where 2**exponent * exp(x) is far from the ends of the range."""
    form = FORMATS[x.kind]
    n, field = _nearest(x, 1 / math.log(2), form.bias + exponent)
    r, scale = less_octaves(x, n), (field << form.fraction_bits).view(x.kind)
    return fma(fma(r * r, _exp_curve(r), r), scale, scale - 2.0**exponent)


def expm1(x: Value) -> Value:
    overflowing = (FORMATS[x.kind].bias + 1.25) * math.log(2)
    return select(abs(x) < 2.0**-60, x, 2 * _scaled_expm1(clamp(x, -40.0, overflowing), -1))


def tanh(x: Value) -> Value:
    grown = _scaled_expm1(2 * minimum(abs(x), 20.0))
    return _copysign(grown / (grown + 2), x)


def sigmoid(x: Value) -> Value:
    decay = exp_nonpositive(-abs(x))
    return select(x < 0, decay, 1.0) / (1 + decay)


def softplus(x: Value) -> Value:
    return maximum(x, 0.0) + log1p(exp_nonpositive(-abs(x)))


def _long_log(x: Value) -> tuple[Value, Value]:
    """log(x) as the sum of two float64, to 63 bits: 2 s + 2 s**3 / 3 + ... with the first two terms in pairs."""
    (n, f), (ln2_high, ln2_low) = octaves(x), FORMATS[F64].ln2
    divisor = 2 + f
    s = f / divisor
    s_low = ((f - s * divisor) - product_error(s, divisor) - s * (f - (divisor - 2))) / divisor
    square, two_thirds = s * s, constant(_TWO_THIRDS[0], F64, x.lanes)
    cube, cube_low = square * s, fma(product_error(s, s), s, product_error(square, s))
    low = fma(cube, _TWO_THIRDS[1], fma(cube_low, two_thirds, product_error(cube, two_thirds)))
    low = fma(s_low, 2 / (1 - square), fma(n, ln2_low, low))
    rest = cube * square * polynomial(square, [2 / odd for odd in range(5, 27, 2)])
    high = n * ln2_high
    for term in 2 * s, cube * two_thirds, rest:
        high, lost = _two_sum(high, term)
        low = low + lost
    high, low = _two_sum(high, low)
    return with_log_limits(x, high), low


def _long_power(x: Value, y: Value) -> Value:
    """exp(y log x) in float64. It errs by under half an ulp before the last rounding, so exact results are exact."""
    high, low = _long_log(x)
    exponent, n, (first, second) = _exp_reduced(y * high)
    low = select(exponent == y * high, fma(y, low, product_error(y, high)), 0.0)
    ln2_high, ln2_low = FORMATS[F64].ln2
    r, r_low = _two_sum(fma(n, -ln2_high, exponent), fma(n, -ln2_low, low))
    head = 1 + r
    return (head + fma(r * r, _exp_curve(r), fma(r_low, head, r - (head - 1)))) * first * second


def power(x: Float, y: Float) -> Value:
    """C's pow."""
    x, y = unify(x, y)
    bounded = clamp(y, -(2.0**70), 2.0**70)  # no result changes, and inf * log(1) stays away
    size = _long_power(abs(x), bounded) if x.kind == F64 else exp(bounded.to(F64) * log(abs(x).to(F64))).to(F32)
    is_whole = rint(y) == y
    signed = select(is_whole & (rint(y * 0.5) != y * 0.5), _copysign(size, x), size)
    return select((y == 0) | (x == 1), 1.0, select((x < 0) & is_finite(x) & ~is_whole, math.nan, signed))


def _reduce_large(angle: Value, digits: int) -> tuple[Value, Value]:
    """`_quarter_turns` by Payne and Hanek's method: exact products with each digit of 2 / pi, less the whole turns."""
    starts = range(0, digits * _DIGIT_BYTES, _DIGIT_BYTES)
    table = constant([int.from_bytes(_TWO_OVER_PI[at : at + _DIGIT_BYTES], "big") for at in starts], I32)
    upper = (angle.view(I64) & -(1 << 27)).view(F64)
    halves = Var(upper), Var(angle - upper)
    quarters, high, low = (Var(constant(0, F64, angle.lanes)) for _ in range(3))
    for place in loop(digits):
        digit = Value(builder().extract_element(table.node, place.node)).to(F64)
        for half in halves:
            half.set(half * 256.0**-_DIGIT_BYTES)
            product = half * digit
            total, lost = _two_sum(high.get(), product - 4 * rint(product * 0.25))
            quarters += rint(total)
            total, lost = _two_sum(total - rint(total), low + lost)
            high.set(total)
            low.set(lost)
    return _nearest(quarters, 1.0)[1], high * (math.pi / 2)


def _quarter_turns(angle: Value) -> tuple[Value, Value]:
    """For an angle >= 0: a word whose low bits count its quarter turns, and the rest, within pi / 4 of zero."""
    form, wide = FORMATS[angle.kind], angle.to(F64)
    n, word = _nearest(wide, 2 / math.pi)
    near = fma(n, -_HALF_PI[2], fma(n, -_HALF_PI[1], fma(n, -_HALF_PI[0], wide)))
    quarters, rest, is_large = Var(word.to(form.word)), Var(near.to(angle.kind)), angle > _LARGE_ANGLE
    with when(any_lane(is_large), likely=False):
        word, far = _reduce_large(wide, (form.bias + 3 * form.fraction_bits) // (8 * _DIGIT_BYTES) + 1)
        quarters.set(select(is_large, word.to(form.word), quarters))
        rest.set(select(is_large, far.to(angle.kind), rest))
    return quarters.get(), rest.get()


def _sine(quarters: Value, r: Value) -> Value:
    """sin(quarters * pi / 2 + r), by Taylor's series."""
    square, terms = r * r, range(1, 6 if r.kind == F32 else 9)
    odd, even = (polynomial(square, [(-1) ** k / math.factorial(2 * k + one) for k in terms]) for one in (1, 0))
    size = select(quarters & 1 == 0, fma(r * square, odd, r), fma(square, even, 1.0))
    return select(quarters & 2 == 0, size, -size)


def sin(x: Value) -> Value:
    quarters, rest = _quarter_turns(abs(x))
    return _sine(select(x.view(quarters.kind) < 0, quarters + 2, quarters), rest)


def cos(x: Value) -> Value:
    quarters, rest = _quarter_turns(abs(x))
    return _sine(quarters + 1, rest)


def atan(x: Value) -> Value:
    """Taylor's series about the nearest of the angles 0, pi / 4 and pi / 2."""
    a = abs(x)
    is_low, is_high = a < math.tan(math.pi / 8), a > math.tan(3 * math.pi / 8)
    t = select(is_low, a, select(is_high, -1.0, a - 1)) / select(is_low, 1.0, select(is_high, a, a + 1))
    centre = select(is_low, 0.0, select(is_high, constant(math.pi / 2, x.kind), math.pi / 4))
    series = polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(1, 9 if x.kind == F32 else 20)])
    return _copysign(centre + fma(t * (t * t), series, t), x)
