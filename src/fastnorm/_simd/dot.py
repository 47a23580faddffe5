"""The dot product of bytes: each 32-bit lane sums the products of four weights with four values.

Every lowering gives the same exact integers. Values are signed, and never -128 unless `is_one_instruction`. Weights
are signed too, unless `needs_unsigned_weights`. Where `can_limit_pairs`, they may be unsigned if no two neighbouring
values add up to more than 128 in size, which saves a third of the instructions.
"""

from llvmlite import ir

from fastnorm._runtime import target
from fastnorm._simd.shuffle import every_other
from fastnorm._simd.value import I8, I16, I32, Value, Var, builder, call_llvm, constant, select

LARGEST_VALUE = 127


def needs_unsigned_weights() -> bool:
    return target.current.byte_dot == "vpdpbusd"


def can_limit_pairs() -> bool:
    return target.current.byte_dot == "vpmaddubsw"


def is_one_instruction() -> bool:
    return target.current.byte_dot in ("vpdpbusd", "sdot")


def _x86(avx2: str, avx512: str, result: Value, *operands: Value) -> Value:
    name = f"x86.avx512.{avx512}.512" if target.current.vector_bytes == 64 else f"x86.avx2.{avx2}"
    return Value(call_llvm(name, result.type, *(operand.node for operand in operands)))


def _vnni(total: Value, weights: Value, values: Value) -> Value:
    """LLVM picks the encoding of AVX-VNNI or of AVX-512, whichever the CPU has."""
    name = f"x86.avx512.vpdpbusd.{32 * total.lanes}"
    return Value(call_llvm(name, total.type, total.node, weights.node, values.node))


def _sdot(total: Value, weights: Value, values: Value) -> Value:
    features = ",".join(filter(None, [target.FEATURES, "+dotprod"]))  # LLVM knows it only of the CPUs that it can name
    set.add(builder().function.attributes, f'"target-features"="{features}"')
    operands = total, weights.view(I8), values.view(I8)
    return Value(call_llvm("aarch64.neon.sdot.v4i32.v16i8", total.type, *(operand.node for operand in operands)))


def _halves(vector: Value, bits: int) -> tuple[Value, Value]:
    return (vector << bits).signed >> bits, vector.signed >> bits


def _pair_products(weights: Value, values: Value, may_be_negative: bool) -> Value:
    """The sums of two neighbouring products, in 16 bits: at most 128 * 2 * 127, or 255 * 128, so none saturates."""
    if target.current.byte_dot == "plain":
        (low, high), (low_values, high_values) = _halves(weights.view(I16), 8), _halves(values.view(I16), 8)
        return low * low_values + high * high_values
    weights, values = weights.view(I8), values.view(I8)
    if may_be_negative:  # the instruction wants one side unsigned, so the sign moves to the other
        has_vpsignb = target.current.vector_bytes == 32
        values = _x86("psign.b", "", values, values, weights) if has_vpsignb else select(weights < 0, -values, values)
        weights = abs(weights.signed)
    return _x86("pmadd.ub.sw", "pmaddubs.w", weights.view(I16), weights, values)


def _add_pairs(total: Value, pairs: Value) -> Value:
    if target.current.byte_dot == "plain":
        return sum(_halves(pairs.view(I32), 16), total)
    return total + _x86("pmadd.wd", "pmaddw.d", total, pairs, constant(1, I16, pairs.lanes))


def _settled(total: Value) -> Value:
    """The sum, made here and now. LLVM would put off or regroup a chain of additions until the registers spill."""
    if target.current.byte_dot == "plain":
        return total
    register = "w" if target.IS_ARM or target.current.byte_dot == "sdot" else "v"
    signature = ir.FunctionType(total.type, [total.type])
    return Value(builder().asm(signature, "", f"={register},0", [total.node], side_effect=True))


class ByteDot:
    """A vector of sums that grow from `start`, by at most `terms` products with weights in the range `weights`."""

    def __init__(self, start: Value, weights: range, terms: int, is_unrolled: bool = False) -> None:
        self._total, self._may_be_negative, self._is_unrolled = Var(start), weights.start < 0, is_unrolled
        # Small weights are summed in 16 bits, which saves widening each pair of products.
        fits = max(-weights.start, weights.stop - 1) * LARGEST_VALUE * terms // 2 < 1 << 15
        self._pairs = Var(constant(0, I16, 2 * start.lanes)) if fits and not is_one_instruction() else None

    def add(self, weights: Value, values: Value) -> None:
        """Both hold four bytes in each 32-bit lane. `values` may be a scalar."""
        values = values.splat(weights.lanes)
        if is_one_instruction():
            total = (_vnni if needs_unsigned_weights() else _sdot)(self._total, weights, values)
            self._total.set(_settled(total) if self._is_unrolled else total)
        elif self._pairs is None:
            self._total.set(_add_pairs(self._total, _pair_products(weights, values, self._may_be_negative)))
        else:
            self._pairs += _pair_products(weights, values, self._may_be_negative)

    @property
    def total(self) -> Value:
        return (self._total.get() if self._pairs is None else _add_pairs(self._total, self._pairs)).signed


class ShortDot:
    """A `ByteDot` of unsigned weights in half the instructions, where `can_limit_pairs`.

    Each half of a lane sums its own pairs in 16 bits, from that half of `start`. It may wrap on the way, but the caller
    must know that it ends in range.
    """

    def __init__(self, start: Value) -> None:
        self._pairs = Var(start.view(I16))

    def add(self, weights: Value, values: Value) -> None:
        pairs = _pair_products(weights, values.splat(weights.lanes), may_be_negative=False)
        self._pairs.set(_settled(self._pairs + pairs))

    @property
    def total(self) -> Value:
        return _add_pairs(constant(0, I32, self._pairs.lanes // 2), self._pairs).signed


def halves_dot(a: Value, b: Value) -> Value:
    """In each 32-bit lane, the sum of the two products of its signed halves."""
    if can_limit_pairs() and a.lanes * 4 == target.current.vector_bytes:
        return _x86("pmadd.wd", "pmaddw.d", a, a.view(I16), b.view(I16))
    products = a.view(I16).signed.to(I32) * b.view(I16).signed.to(I32)
    return every_other(products) + every_other(products, 1)


class HalvesDot:
    """A vector of sums that grow from `start` by a `halves_dot` at a time, which is exact for any bytes."""

    def __init__(self, start: Value) -> None:
        self._total = Var(start)

    def add(self, weights: Value, values: Value) -> None:
        self._total.set(_settled(self._total + halves_dot(weights, values.splat(weights.lanes))))

    @property
    def total(self) -> Value:
        return self._total.signed


Dot = ByteDot | ShortDot | HalvesDot
