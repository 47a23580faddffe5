"""Operations across the lanes of vectors."""

from collections.abc import Callable, Iterable, Sequence

from llvmlite import ir

from fastnorm._runtime import target
from fastnorm._simd.value import I32, Kind, Value, bits_of, builder, constant, lanes_of, pairwise, shaped


def iota(lanes: int, kind: Kind = I32) -> Value:
    return constant(range(lanes), kind)


def shuffle(a: Value, b: Value, picks: Iterable[int]) -> Value:
    """The picked lanes of `a` followed by `b`."""
    return Value(builder().shuffle_vector(a.node, b.node, constant(list(picks), I32).node))


def part(vector: Value, first: int, lanes: int) -> Value:
    return shuffle(vector, vector, range(first, first + lanes))


def split(vector: Value, lanes: int) -> list[Value]:
    return [part(vector, first, lanes) for first in range(0, vector.lanes, lanes)]


def join(vectors: Sequence[Value]) -> Value:
    """A power of two of equal vectors, end to end."""
    return pairwise(vectors, lambda a, b: shuffle(a, b, range(2 * a.lanes)))


def in_step(vector: Value) -> Value:
    """All its registers are complete at this point, at the cost of no instruction.

    LLVM would finish a long formula on one register before it starts on the next, and so wait out every latency.
    """
    count = vector.lanes * bits_of(vector.kind) // (8 * target.REGISTER_BYTES)
    if count not in (2, 4) or not (target.IS_X86 or target.IS_ARM):
        return vector
    parts, register = split(vector, vector.lanes // count), "w" if target.IS_ARM else "v"
    types = [each.type for each in parts]
    constraints = ",".join([f"={register}"] * count + [str(index) for index in range(count)])
    signature = ir.FunctionType(ir.LiteralStructType(types), types)
    tied = builder().asm(signature, "", constraints, [each.node for each in parts], side_effect=False)
    return join([Value(builder().extract_value(tied, index)) for index in range(count)])


def from_lanes(scalars: Sequence[Value]) -> Value:
    node = ir.Constant(shaped(scalars[0].kind, len(scalars)), ir.Undefined)
    for index, scalar in enumerate(scalars):
        node = builder().insert_element(node, scalar.node, I32(index))
    return Value(node)


def interleave(even: Value, odd: Value) -> Value:
    return shuffle(even, odd, (lane // 2 + lane % 2 * even.lanes for lane in range(2 * even.lanes)))


def every_other(vector: Value, first: int = 0) -> Value:
    return shuffle(vector, vector, range(first, vector.lanes, 2))


def fold(vector: Value, combine: Callable[[Value, Value], Value] = Value.__add__, lanes: int = 0) -> Value:
    """Combine halves until `lanes` are left; by default, a scalar."""
    while vector.lanes > max(lanes, 1):
        vector = combine(*split(vector, vector.lanes // 2))
    return vector if lanes else vector.lane(0)


def widened(vector: Value, kind: Kind) -> Value:
    """One register of `kind` with the same sum."""
    return fold(vector.to(kind), lanes=lanes_of(kind))


def to_bits(mask: Value) -> Value:
    """An integer with one bit for each lane, the first lane lowest."""
    return Value(builder().bitcast(mask.node, ir.IntType(mask.lanes)))


def from_bits(bits: Value, lanes: int, kind: Kind) -> Value:
    """The low bits of an integer as a mask, for selecting among lanes of `kind`."""
    if target.current.mask_registers:
        return Value(builder().bitcast(bits.to(ir.IntType(lanes)).node, shaped(ir.IntType(1), lanes)))
    word = ir.IntType(bits_of(kind))
    places = constant([1 << lane for lane in range(lanes)], word)
    return (bits.to(word) & places) == places


def any_lane(mask: Value) -> Value:
    return to_bits(mask) != 0 if mask.lanes else mask


def quad_lanes(kind: Kind) -> int:
    """The lanes of 128 bits, within which shuffles are cheapest on every CPU."""
    return 128 // bits_of(kind)


def _unpack(a: Value, b: Value, run: int) -> list[Value]:
    """Alternate runs of `a` and `b` within each 128 bits: the low halves, then the high ones."""
    quad = quad_lanes(a.kind)

    def pick(lane: int, half: int) -> int:
        turn, within = divmod(lane % quad, run)
        return lane // quad * quad + half * quad // 2 + turn // 2 * run + within + turn % 2 * a.lanes

    return [shuffle(a, b, (pick(lane, half) for lane in range(a.lanes))) for half in (0, 1)]


def transpose_quads(rows: Sequence[Value]) -> list[Value]:
    """Transpose the square that each 128 bits of these 4 (or, in float64, 2) vectors form."""
    if len(rows) == 2:
        return _unpack(rows[0], rows[1], 1)
    upper, lower = _unpack(rows[0], rows[1], 1), _unpack(rows[2], rows[3], 1)
    return [*_unpack(upper[0], lower[0], 2), *_unpack(upper[1], lower[1], 2)]


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """A vector of the folds of 4 vectors, in fewer shuffles than they would take apart."""
    quad = quad_lanes(vectors[0].kind)
    pairs = [combine(*_unpack(a, b, 1)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    squares = [combine(*_unpack(pairs[0], pairs[1], 2))] if quad == 4 else pairs
    return join([fold(square, combine, quad) for square in squares])
