"""Dropout of attention's weights. No mask is stored: any tile draws its own part of it.

One word of the mask covers 32 keys of a query. Its counter is its query, its place along the keys and its head, so the
mask follows from the seed and p alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._simd.control import loop, when
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.random import kept_bits
from fastnorm._simd.shuffle import iota
from fastnorm._simd.value import (
    F64,
    I32,
    Float,
    Int,
    Kind,
    Value,
    Var,
    as_value,
    ceil_div,
    constant,
    maximum,
    minimum,
    select,
)

_WORD = 32  # keys


class Dropout(NamedTuple):
    seed: Pointer  # two words; null for no dropout
    threshold: Int
    factor: Float  # of a weight that is kept

    def words(self, head: Int, query: Int, word: Int, lanes: int) -> Value:
        """`query` or `word` may differ from lane to lane."""
        query, word, head = map(as_value, (query, word, head))
        return kept_bits(self.threshold, [self.seed[0], self.seed[1]], lambda draw: (query, word, draw, head), lanes)

    def factors(self, is_kept: Value, kind: Kind) -> Value:
        return select(is_kept, as_value(self.factor).to(kind), 0)


def factor_of(dropout: Dropout, head: Int, query: Int, key: Int) -> Value:
    """Of one weight, in float64."""
    factor = Var(1.0)
    with when(dropout.seed.present):
        word = dropout.words(head, query, key // _WORD, 2).lane(0)
        factor.set(dropout.factors(word >> as_value(key % _WORD).to(I32) & 1 != 0, F64))
    return factor.get()


def factors_by_key(
    dropout: Dropout, head: Int, first_query: Int, first_key: Int, keys: Int, lanes: int, kind: Kind
) -> Iterator[tuple[Value, Value]]:
    """Each key, counted from the first, and its factors with a query in each lane."""
    queries, end = iota(lanes) + as_value(first_query).to(I32), first_key + keys
    for word in loop(first_key // _WORD, ceil_div(end, _WORD)):
        first = maximum(word * _WORD, first_key)
        bits = Var(dropout.words(head, queries, word, lanes) >> (first % _WORD).to(I32))
        for key in loop(first - first_key, minimum((word + 1) * _WORD, end) - first_key):
            yield key, dropout.factors(bits & 1 != 0, kind)
            bits.set(bits >> 1)


@outlined
def drop_in_block(
    dropout: Dropout, head: Int, first_query: Int, queries: Int, first_key: Int, keys: Int, weights: Block
) -> None:
    """`weights` has a row for each key."""
    lanes, kind = 2 * weights.data.element.lanes, weights.data.element.kind
    for at in loop(0, queries, lanes):
        for key, factors in factors_by_key(dropout, head, first_query + at, first_key, keys, lanes, kind):
            weights.at(key).data[Span(at, lanes)] *= factors


@outlined
def drop_in_row(dropout: Dropout, head: Int, query: Int, first_key: Int, keys: Int, weights: Pointer) -> None:
    """One query's weights, which start at a whole word and have room for whole words."""
    together, kind = 4, weights.element.kind
    for first in loop(0, keys, together * _WORD):
        words = dropout.words(head, query, iota(together) + ((first_key + first) // _WORD).to(I32), together)
        for index in range(together):
            with when(first + index * _WORD < keys):
                is_kept = words.lane(index) & constant([1 << bit for bit in range(_WORD)], I32) != 0
                weights[Span(first + index * _WORD, _WORD)] *= dropout.factors(is_kept, kind)
