"""Laying out `x` for the exact product of bytes. A tile's rows become a list of legs, each some pieces of the depth.

A narrow leg holds a byte for each element, and a wide one 16 bits. Where the byte dot is one instruction, a tile is one
narrow leg, and where it is plain, one wide leg. With `vpmaddubsw`, a leg is narrow only if that is proved exact in 16
bits: `x` less its zero point must keep each pair of products from saturating, and by Cauchy and Schwarz a sum is in
range if the energies (the sums of squares) of its two factors are small enough. Real activations lie near their zero
point, so most legs are narrow, and those take half the instructions.
"""

from typing import NamedTuple

from fastnorm._ops.common.rows import Rows, fill
from fastnorm._ops.gemm.integer.dynamic import steps_from_zero
from fastnorm._ops.gemm.tile import ROWS
from fastnorm._runtime import tuning
from fastnorm._simd import dot
from fastnorm._simd.control import cases, loop, when
from fastnorm._simd.element import BYTE, FLOAT32, INT8, INT16, INT32
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import any_lane, every_other, fold, shuffle, split
from fastnorm._simd.value import (
    I8,
    I16,
    I32,
    Bool,
    Int,
    Value,
    Var,
    as_value,
    ceil_div,
    constant,
    minimum,
    pairwise,
    select,
)

GROUP = 4  # elements along the depth that share a lane
PIECE = 32
PIECE_WORDS = PIECE // GROUP  # of one row of a narrow leg
LENGTH, IS_WIDE, HEADER = range(ROWS, ROWS + 3)  # a leg's first words, after the one that starts each row's sums
TOO_MUCH = 1 << 26  # energy for any narrow leg
_TALLIES = 2 * HEADER  # of a piece: one for each half of each row's lanes


class Tiles(NamedTuple):
    """The rows of `x` in tiles of about one height, and their legs."""

    legs: Pointer
    stride: Int
    height: Int
    taller: Int  # the first so many have one more row
    totals: Pointer  # of each row, as the legs hold it

    def first_row(self, tile: Value) -> Value:
        return tile * self.height + minimum(tile, self.taller)

    def rows(self, tile: Value) -> Value:
        return select(tile < self.taller, 1, 0) + self.height


def tile_words(pieces: int) -> int:
    """The most that a tile's legs take."""
    return pieces * (HEADER + ROWS * 2 * PIECE_WORDS)


def integer_at(scalar: Pointer) -> Value:
    return (scalar[0].signed if scalar.element is INT8 else scalar[0]).to(I32)


def origin(x: Pointer, zero: Pointer) -> Value:
    """What the legs take from each element: the zero point, unless all must fit a byte."""
    return constant(0 if x.element is INT8 else 128, I32) if dot.is_one_instruction() else integer_at(zero)


def is_wide(flag: Value) -> Bool:
    return flag if dot.can_limit_pairs() else not dot.is_one_instruction()


class Legs(NamedTuple):
    x: Rows
    zero: Pointer
    scale: Pointer  # for a float x
    depth: Int
    centre: Int  # of the weight's codes, whose products each sum starts by taking away
    limits: Pointer  # the most energy for a narrow leg of 1, 2, ... pieces; the last is negative
    tiles: Tiles

    @property
    def pieces(self) -> Int:
        return ceil_div(self.depth, PIECE)

    def scratch(self) -> list[Buffer]:
        tallies = Buffer(INT32, self.pieces * _TALLIES)
        return [self.x.buffer(self.depth), Buffer(INT16, self.pieces * ROWS * PIECE), tallies, tallies]


def _read_row(job: Legs, row: Pointer, values: Pointer, sums: Pointer, energies: Pointer) -> None:
    zero, taken = integer_at(job.zero), origin(row, job.zero)
    floats = (job.scale[0], zero.to(FLOAT32.kind)) if row.element is FLOAT32 else None
    for span in spans(job.depth, PIECE):
        if floats:
            piece = (steps_from_zero(row[span], *floats) + (zero - taken)).to(I16)
        else:
            piece = (row[span].signed if row.element is INT8 else row[span]).to(I16) - taken.to(I16)
        piece, tally = span.keep(piece), Span(span.at // PIECE * _TALLIES, 2)
        values[Span(span.at * ROWS, PIECE)] = piece
        parts = split(piece, INT16.lanes)
        sums[tally] = fold(_pair_sums(pairwise(parts)), lanes=2)
        if dot.can_limit_pairs():
            energies[tally] = fold(pairwise([_pair_energies(part) for part in parts]), lanes=2)


def _pair_sums(values: Value) -> Value:
    return dot.halves_dot(values.view(I32), constant(1, I16, values.lanes).view(I32))


def _pair_energies(values: Value) -> Value:
    may_saturate = _pair_sums(abs(values.signed)) > dot.LARGEST_VALUE
    return dot.halves_dot(values.view(I32), values.view(I32)) | select(may_saturate, constant(TOO_MUCH, I32), 0)


def _write_piece(values: Pointer, rows: Value, wide: bool, out: Pointer) -> None:
    for i in loop(rows):
        piece = values[Span(i * PIECE, PIECE)]
        if wide:  # a group's even elements, and then its odd ones, as a mask and a shift part the weight's
            order = (first + k for first in range(0, PIECE, GROUP) for k in (0, 2, 1, 3))
            out.view(INT16)[Span(i * PIECE, PIECE)] = shuffle(piece, piece, order)
        else:
            out.view(BYTE)[Span(i * PIECE, PIECE)] = piece.to(I8)


def _both_halves(tallies: Value) -> Value:
    return every_other(tallies) + every_other(tallies, 1)


def _write_legs(job: Legs, tile: Value, values: Pointer, sums: Pointer, energies: Pointer) -> None:
    """Each piece joins the leg before it if it can."""
    legs, rows = job.tiles.legs + tile * job.tiles.stride, job.tiles.rows(tile)
    header, end, length, was_wide = Var(0), Var(0), Var(0), Var(False)
    leg_sums, leg_energies, totals = (Var(constant(0, I32, _TALLIES)) for _ in range(3))
    for piece in loop(job.pieces):
        tally, joins = Span(piece * _TALLIES, _TALLIES), piece > 0
        wide = is_wide(any_lane(energies[tally] > job.limits[0]))
        if dot.can_limit_pairs():
            fits = ~any_lane(leg_energies + energies[tally] > job.limits[minimum(length, tuning.Integer.LONGEST_LEG)])
            joins &= (was_wide == wide) & (fits | wide)
        with when(~joins):
            header.set(end)
            end += HEADER
            for counter in length, leg_sums, leg_energies:
                counter.set(0)
        was_wide.set(wide)
        length += 1
        leg_sums += sums[tally]
        leg_energies += energies[tally]
        totals += sums[tally]
        starts = leg_sums * -as_value(job.centre).to(I32)
        for is_wide_now in cases(wide):
            legs[Span(header.get(), HEADER)] = _both_halves(starts) if is_wide_now else starts.to(I16).view(I32)
            legs[header + LENGTH], legs[header + IS_WIDE] = length.to(I32), int(is_wide_now)
            _write_piece(values + piece * ROWS * PIECE, rows, is_wide_now, legs + end)
            end += rows * (PIECE_WORDS << is_wide_now)
    job.tiles.totals[Span(job.tiles.first_row(tile), HEADER, rows)] = _both_halves(totals.get())


def make_legs(
    job: Legs, start: Value, stop: Value, buffer: Pointer, values: Pointer, sums: Pointer, energies: Pointer
) -> None:
    """A unit is a tile."""
    for tile in loop(start, stop):
        for tallies in sums, energies:
            fill(tallies, job.pieces * _TALLIES)
        for i in loop(job.tiles.rows(tile)):
            row = job.x.row(job.tiles.first_row(tile) + i, job.depth, buffer)
            _read_row(job, row, values + i * PIECE, sums + 2 * i, energies + 2 * i)
        _write_legs(job, tile, values, sums, energies)
