"""Few rows by a large plain matrix, which is read once, a few whole rows at a time.

A register tile would walk down the matrix instead, and take one cache line from each of many pages.
"""

from fastnorm._ops.common.matrices import Block, View
from fastnorm._ops.gemm.tile import row_tiles
from fastnorm._runtime import target, tuning
from fastnorm._simd.control import loop
from fastnorm._simd.memory import Span, spans
from fastnorm._simd.value import Int, fma

TERMS = tuning.Gemm.STREAMED_TERMS


def _add_terms(rows: Int, columns: Int, terms: list[Int], a: View, b: View, sums: Block) -> None:
    wide, b_rows = sums.data.element, [b.at(k).data.opaque() for k in terms]
    # A row's factors and its sum stay in registers.
    tallest = (target.current.registers - 1) // (TERMS + 1) if len(terms) > 1 else 1
    for first, height in row_tiles(rows, min(tallest, 4)):
        lefts = [[a.at(first + i, k).data[0].to(wide.kind) for i in range(height)] for k in terms]
        totals = [sums.at(first + i).data.opaque() for i in range(height)]
        for span in spans(columns, wide.lanes, unroll=2):
            chains = [total[Span(span.at, span.lanes)] for total in totals]
            for factors, row in zip(lefts, b_rows, strict=True):
                right = row[span].to(wide.kind)
                chains = [fma(left, right, chain) for left, chain in zip(factors, chains, strict=True)]
            for total, chain in zip(totals, chains, strict=True):
                total[Span(span.at, span.lanes)] = chain


def add_streamed(rows: Int, columns: Int, depth: Int, a: View, b: View, sums: Block) -> None:
    """sums += a @ b. The rows of b are contiguous, and those of the sums have room for whole vectors."""
    run = depth // TERMS  # rows that are read side by side lie this far apart, so that each stream goes on in order
    for k in loop(run):
        _add_terms(rows, columns, [k + stream * run for stream in range(TERMS)], a, b, sums)
    for k in loop(run * TERMS, depth):
        _add_terms(rows, columns, [k], a, b, sums)
