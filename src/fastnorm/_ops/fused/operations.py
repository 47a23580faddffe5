"""What each step of a fused loop computes. A bool is a mask here, and a 16-bit float a float32."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from fastnorm._simd import elementary, math
from fastnorm._simd.element import BOOLEAN, Element
from fastnorm._simd.value import I32, I64, Value, bits_of, instruction, is_float, select, sqrt

_Function = Callable[..., Value]


class Operation(NamedTuple):
    """A function for each class of operands that it takes."""

    floats: _Function | None = None
    signed: _Function | None = None
    unsigned: _Function | None = None
    bools: _Function | None = None
    cycles: int = 1  # for a vector

    def on(self, element: Element) -> _Function | None:
        if element is BOOLEAN:
            return self.bools
        return self.floats if is_float(element.kind) else self.unsigned if element.is_unsigned else self.signed


def _numbers(function: _Function, bools: _Function | None = None) -> Operation:
    return Operation(function, function, function, bools)


def _bits(function: _Function) -> Operation:
    return Operation(None, function, function, function)


def _ordered(compare: _Function, bools: _Function) -> Operation:
    return Operation(compare, compare, lambda a, b: compare(_as_signed(a), _as_signed(b)), bools)


def _as_signed(x: Value) -> Value:
    """In the same order as the unsigned `x`."""
    return x ^ -1 << bits_of(x.kind) - 1


def _extreme(wins: _Function, bools: _Function) -> Operation:
    return Operation(
        lambda a, b: select(wins(b, a) | (b != b), b, a),
        lambda a, b: select(wins(b, a), b, a),
        lambda a, b: select(wins(_as_signed(b), _as_signed(a)), b, a),
        bools,
    )


def _quotient(a: Value, b: Value) -> Value:
    """Towards zero. The CPU would trap on a divisor of 0, and on the least integer over -1."""
    return select((b == 0) | (b == -1), a * b, instruction("sdiv", a, select((b == 0) | (b == -1), 1, b)))


def _unsigned_quotient(a: Value, b: Value) -> Value:
    return select(b == 0, b, a // select(b == 0, 1, b))


def _remainder(quotient: _Function) -> _Function:
    return lambda a, b: select(b == 0, b, a - quotient(a, b) * b)


def _with_sign_of_divisor(remainder: _Function) -> _Function:
    def modulo(a: Value, b: Value) -> Value:
        rest = remainder(a, b)
        return select((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)

    return modulo


def _float_remainder(a: Value, b: Value) -> Value:
    return instruction("frem", a, b)


def _shift(move: _Function) -> _Function:
    """In two moves, so that a count of the whole width or more shifts everything out."""

    def shift(a: Value, count: Value) -> Value:
        last = bits_of(a.kind) - 1
        return select((count < 0) | (count > last), move(move(a, last), 1), move(a, count & last))

    return shift


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, x))


_UNSIGNED_REMAINDER = _remainder(_unsigned_quotient)
_LONG = {"erf": math.erf, "gelu": math.gelu, "gelu_tanh": math.gelu_tanh, "silu": math.silu} | {
    name: getattr(elementary, name)
    for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "sin", "cos", "atan")
}

OPERATIONS: dict[str, Operation] = {
    "add": _numbers(operator.add, operator.or_),
    "sub": _numbers(operator.sub),
    "mul": _numbers(operator.mul, operator.and_),
    "div": Operation(operator.truediv, _quotient, _unsigned_quotient, cycles=5),
    "rem": Operation(_float_remainder, _remainder(_quotient), _UNSIGNED_REMAINDER, cycles=50),
    "mod": Operation(
        _with_sign_of_divisor(_float_remainder),
        _with_sign_of_divisor(_remainder(_quotient)),
        _UNSIGNED_REMAINDER,
        cycles=50,
    ),
    "neg": _numbers(operator.neg),
    "abs": Operation(abs, lambda x: abs(x.signed), lambda x: x),
    "sign": Operation(_sign, _sign, lambda x: select(x != 0, 1, x)),
    "min": _extreme(operator.lt, operator.and_),
    "max": _extreme(operator.gt, operator.or_),
    "eq": _numbers(operator.eq, operator.eq),
    "lt": _ordered(operator.lt, lambda a, b: ~a & b),
    "le": _ordered(operator.le, lambda a, b: ~a | b),
    "and": _bits(operator.and_),
    "or": _bits(operator.or_),
    "xor": _bits(operator.xor),
    "not": _bits(operator.invert),
    "shift_left": Operation(None, _shift(operator.lshift), _shift(operator.lshift)),
    "shift_right": Operation(None, _shift(lambda a, count: a.signed >> count), _shift(operator.rshift)),
    "where": _numbers(select, select),
    "sqrt": Operation(sqrt, cycles=5),
    "pow": Operation(elementary.power, cycles=60),
    "relu": Operation(math.relu),
    "relu6": Operation(math.relu6),
    **{name: Operation(getattr(elementary, name)) for name in ("floor", "ceil", "trunc", "rint")},
    **{name: Operation(function, cycles=12) for name, function in _LONG.items()},
}
COMPARISONS = {"eq", "lt", "le"}


def _float_to_integer(x: Value, element: Element) -> Value:
    """What does not fit 64 bits gives the least integer, as on x86: LLVM would leave it undefined."""
    kind = I64 if element.size == 8 or (element.size == 4 and element.is_unsigned) else I32
    limit = 2.0 ** (bits_of(kind) - 1)
    if element.is_unsigned and element.size == 8:
        x = select(x >= limit, x - 2 * limit, x)
    return select(abs(x) < limit, x, -limit).to(kind).to(element.kind)


def cast(x: Value, source: Element, element: Element) -> Value:
    if element is BOOLEAN:
        return x if source is BOOLEAN else x != 0
    if not is_float(element.kind):
        if is_float(source.kind):
            return _float_to_integer(x, element)
        return Value((Value(x.node) if source.is_unsigned else x.signed).to(element.kind).node)
    x = x.converted("uitofp", element.kind) if source.is_unsigned else x.to(element.kind)
    return x if element is element.wide else element.decode(element.encode(x))
