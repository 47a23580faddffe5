"""The gradient of flash attention. As in the forward pass, a block of scores has a query in each lane.

    weights = exp(scale * k @ q.T + mask - logsumexp)       dv += weights @ dy
    slopes = v @ dy.T                                       dk += dscores @ q
    dscores = scale * weights * (slopes - sum(dy * y))      dq += dscores.T @ k

A unit is one part of a key head's blocks of queries, on one range of its keys. With all the keys, it makes all three
gradients in one pass. Heads that would leave some of a team idle take two passes in one launch: dk and dv by short
ranges, and dq by single blocks. Either way each sum has the same terms in the same order, and so the same bits.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.attention.careful_backward import (
    LARGEST_LOGSUMEXP,
    Targets,
    careful_backward_scratch,
    pull_carefully,
)
from fastnorm._ops.attention.dropping import Dropout, factors_by_key
from fastnorm._ops.attention.heads import HIDDEN, Attention, Heads
from fastnorm._ops.attention.queries import Queries, hide, pack_scaled, widened_rows
from fastnorm._ops.common.matrices import Block, Panels, View, pack, panel_width
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.tile import Left, Right
from fastnorm._runtime import tuning
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import cases, loop, repeat_while, when
from fastnorm._simd.element import Element
from fastnorm._simd.function import outlined
from fastnorm._simd.math import exp_nonpositive
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import any_lane, fold
from fastnorm._simd.value import (
    F64,
    Bool,
    Int,
    Value,
    Var,
    as_value,
    ceil_div,
    clamp,
    constant,
    fma,
    is_finite,
    maximum,
    minimum,
    round_up,
    select,
    unravel,
)

KEYS = tuning.Attention.BACKWARD_KEY_TILES * tile.ROWS
_LEFT_OUT = float("inf")  # as a logsumexp, it makes all of a query's weights zero


def backward_queries(element: Element) -> int:
    return round_up(tuning.Attention.BACKWARD_QUERIES, 4 * element.lanes)


def _weighed_together(element: Element) -> int:
    """Queries, whose registers take turns at each operation, since the exponential is one long chain."""
    return min(4 * element.lanes, 32)


class Pull(NamedTuple):
    attention: Attention
    dy: Heads
    dq: Heads  # like the next two: in the working type, with contiguous rows, and null if it is not wanted
    dk: Heads  # a matrix for each part of each key head
    dv: Heads
    group: Int  # query heads of a key head
    parts: Int
    range_keys: Int
    key_units: Int  # which come first
    splits_dq: Int = 0  # they leave it to further units, one for each block of queries
    first_head: Int = 0  # of the key heads

    def block_shapes(self) -> list[tuple[Int, Int]]:
        """Of the fields of `_Blocks`."""
        job, lanes = self.attention, backward_queries(self.attention.wide)
        depth, width = (round_up(size, CACHE_LINE // job.wide.size) for size in (job.depth, job.width))
        rows = (lanes, depth), (lanes, width), (KEYS, depth), (KEYS, width)
        return [*rows, *((count, lanes) for count in (job.depth, job.width, KEYS, KEYS, 3))]

    def scratch(self) -> list[Buffer]:
        buffers = [Buffer(self.attention.wide, rows * stride) for rows, stride in self.block_shapes()]
        return buffers + careful_backward_scratch(self.attention, self.dy)


class _Blocks(NamedTuple):
    """Scratch, in the working type."""

    q: Block
    dy: Block
    k: Block
    v: Block
    turned_q: Block  # scaled
    turned_dy: Block
    scores: Block  # which become the weights
    slopes: Block  # which become the gradient of the scores
    statistics: Block  # three rows: the logsumexp, what rounding took from it, and scale * sum(dy * y)


def _multiply(rows: Int, columns: Int, depth: Int, a: View, b: Block, c: Block, adds: Bool = False) -> None:
    """c = a @ b, or c += a @ b. All five products share one variant of the micro-kernel, which prefetches c."""
    right = Right(*b, panel_width(b.data.element), ahead=tuning.Gemm.ROWS_AHEAD * b.row_stride)
    tile.multiply(rows, columns, depth, Left(*a), right, c, Block(c.data.only_if(adds), c.row_stride))


@outlined
def _clear(block: Block, first_row: Int, end_row: Int, columns: Int) -> None:
    with when(block.data.present):
        for row in loop(first_row, end_row):
            for span in spans(columns, block.data.element.lanes):
                block.at(row).data[span] = 0


def _load_statistics(job: Attention, queries: Queries, held: _Blocks, y_buffer: Pointer) -> None:
    """A query whose numbers the tiles cannot take is left out of them, with zeros for its q and dy."""
    kind, lanes, scale = job.wide.kind, job.wide.lanes, as_value(job.scale).to(job.wide.kind)
    high, low, mean_slopes = (held.statistics.at(row).data for row in range(3))
    for query in loop(queries.number):
        y, sums = job.out.row(queries.head, queries.first + query, job.width, y_buffer), Var(constant(0, kind, lanes))
        for span in spans(job.width, lanes):
            y.prefetch(span.at + tuning.Copies.ROWS_AHEAD * job.out.row_stride)
            sums.set(fma(held.dy.at(query).data[span], y[span].to(kind), sums))
        for span in spans(job.depth, lanes):
            sums.set(fma(held.q.at(query).data[span] * scale, 0, sums))  # NaN unless the scaled query is finite
        mean_slope, logsumexp = fold(sums) * scale, job.logsumexp[queries.head * job.queries + queries.first + query]
        rounded = logsumexp.to(kind)
        high[query], low[query], mean_slopes[query] = rounded, logsumexp - rounded.to(F64), mean_slope
        with when(~(is_finite(mean_slope) & (abs(logsumexp) < LARGEST_LOGSUMEXP)), likely=False):
            high[query], low[query] = _LEFT_OUT, 0
            _clear(held.q, query, query + 1, job.depth)
            _clear(held.dy, query, query + 1, job.width)


def _load_queries(pull: Pull, queries: Queries, held: _Blocks, y_buffer: Pointer) -> None:
    job = pull.attention
    pack(queries.number, job.depth, job.q.view(queries.head).at(queries.first), Panels.plain(held.q))
    pack(queries.number, job.width, pull.dy.view(queries.head).at(queries.first), Panels.plain(held.dy))
    _load_statistics(job, queries, held, y_buffer)
    pack_scaled(job, queries.number, View(*held.q, 1), held.turned_q)
    pack(job.width, queries.number, View(*held.dy, 1).transposed, Panels.plain(held.turned_dy))


@outlined
def _weigh(
    dropout: Dropout,
    scale: Value,
    queries: Queries,
    first_key: Int,
    keys: Int,
    scores: Block,
    slopes: Block,
    statistics: Block,
) -> None:
    """Turn scores into weights, and slopes into the gradient of the scores."""
    lanes, kind = _weighed_together(scores.data.element), scores.data.element.kind
    for at in loop(0, queries.number, lanes):
        span = Span(at, lanes)
        high, low, mean_slope = (statistics.at(row).data[span] for row in range(3))
        for drops in cases(dropout.seed.present):
            kept = factors_by_key(dropout, queries.head, queries.first + at, first_key, keys, lanes, kind)
            for key, factor in kept if drops else ((key, 1.0) for key in loop(keys)):
                weight = exp_nonpositive(minimum(scores.at(key).data[span] - high - low, 0))
                dscore = weight * fma(slopes.at(key).data[span], scale * factor, -mean_slope)
                slopes.at(key).data[span] = select(weight == 0, 0, dscore)  # a hidden key's slope may be NaN
                scores.at(key).data[span] = weight * factor


def _key_blocks(job: Attention, queries: Queries, first_key: Int, end_key: Int) -> Iterator[tuple[Value, Value, Value]]:
    """The first key and the length of each block, and how many of the first queries it may skip as blind to it."""
    short, first = min(tuning.Attention.DIAGONAL_KEYS, KEYS), Var(first_key)
    diagonal = queries.first + job.lead - 1  # the last key of the first query
    with repeat_while(lambda: first < end_key):
        left = end_key - first
        before = select(end_key <= diagonal + short, left, maximum(diagonal + short - first, short))
        even = round_up(ceil_div(before, ceil_div(before, KEYS)), tile.ROWS)
        keys = minimum(minimum(even, before), left)
        skipped = select(first == 0, 0, maximum(first - diagonal, 0) & -_weighed_together(job.wide))
        yield first.get(), keys, skipped
        first += keys


def _pass_over_keys(
    job: Attention, block: Queries, first_key: Int, end_key: Int, held: _Blocks, targets: Targets, adds: Value
) -> None:
    scale, dq, dk, dv = as_value(job.scale).to(job.wide.kind), *targets
    weights, dscores, k = View(*held.scores, 1), View(*held.slopes, 1), View(*held.k, 1)
    for first, keys, skipped in _key_blocks(job, block, first_key, end_key):
        queries = Queries(block.head, block.first + skipped, block.number - skipped)
        columns = round_up(queries.number, job.wide.lanes)
        pack(keys, job.depth, job.k.view(block.head).at(first), Panels.plain(held.k))
        _multiply(keys, columns, job.depth, k, held.turned_q.at(0, skipped), held.scores)
        hide(job, queries, first, keys, held.scores)
        with when(dq.data.present | dk.data.present):
            v = widened_rows(job.v.view(block.head).at(first), keys, job.width, held.v)
            _multiply(keys, columns, job.width, v, held.turned_dy.at(0, skipped), held.slopes)
        _weigh(job.dropout, scale, queries, first, keys, held.scores, held.slopes, held.statistics.at(0, skipped))
        with when(dv.data.present):
            _multiply(keys, job.width, queries.number, weights, held.dy.at(skipped), dv.at(first), adds)
        with when(dk.data.present):
            _multiply(keys, job.depth, queries.number, dscores, held.q.at(skipped), dk.at(first), adds)
        with when(dq.data.present):
            _multiply(queries.number, job.depth, keys, dscores.transposed, held.k, dq.at(queries.first), first != 0)


def _mend(
    pull: Pull, queries: Queries, keys: tuple[Int, Int], held: _Blocks, targets: Targets, careful: Sequence[Pointer]
) -> None:
    """Add the queries that were left out, and redo each row of dq that a hidden key may have spoilt."""
    job, wide = pull.attention, pull.attention.wide
    for index in loop(queries.number):
        query, witness = queries.first + index, Var(constant(0, wide.kind, wide.lanes))
        with when(targets.dq.data.present):
            for span in spans(job.depth, wide.lanes):
                witness += targets.dq.at(query).data[span] * 0
        is_blind = job.logsumexp[queries.head * job.queries + query] == HIDDEN
        is_missing = (held.statistics.data[index] == _LEFT_OUT) & ~is_blind
        with when(is_missing | any_lane(witness != 0), likely=False):
            dk, dv = (Block(each.data.only_if(is_missing), each.row_stride) for each in targets[1:])
            pull_carefully(job, pull.dy, queries.head, query, keys, Targets(targets.dq, dk, dv), *careful)


def _target(heads: Heads, index: Int) -> Block:
    """A null one has no strides, and so stays null."""
    return Block(heads.view(index).data, heads.row_stride)


def _only_if(heads: Heads, is_wanted: Bool) -> Heads:
    walk = heads.walk
    walk = walk._replace(stride=select(is_wanted, walk.stride, 0), inner_axes=select(is_wanted, walk.inner_axes, 0))
    return heads._replace(
        data=heads.data.only_if(is_wanted), walk=walk, row_stride=select(is_wanted, heads.row_stride, 0)
    )


def _share_of(pull: Pull, unit: Value) -> tuple[Pull, Value]:
    """What a unit makes, and its index among its like."""
    job, is_for_keys = pull.attention, unit < pull.key_units
    own = pull._replace(
        dq=_only_if(pull.dq, ~is_for_keys | (pull.splits_dq == 0)),
        dk=_only_if(pull.dk, is_for_keys),
        dv=_only_if(pull.dv, is_for_keys),
        parts=select(is_for_keys, pull.parts, pull.group * ceil_div(job.queries, backward_queries(job.wide))),
        range_keys=select(is_for_keys, pull.range_keys, job.keys),
    )
    return own, select(is_for_keys, unit, unit - pull.key_units)


def _turns(part: Value, parts: Int, blocks: Int) -> Iterator[Value]:
    """The parts take the blocks from the last to the first, to and fro: a causal mask then gives them equal work."""
    turn, step = Var(part), Var(2 * (parts - part) - 1)
    with repeat_while(lambda: turn < blocks):
        yield turn.get()
        turn += step
        step.set(2 * parts - step)


def pull_back(whole: Pull, start: Value, stop: Value, *scratch: Pointer) -> None:
    job, lanes, shapes = whole.attention, backward_queries(whole.attention.wide), whole.block_shapes()
    held = _Blocks(*(Block(buffer, stride) for buffer, (_, stride) in zip(scratch, shapes, strict=False)))
    careful, query_blocks = scratch[len(shapes) :], ceil_div(job.queries, lanes)
    *_, y_buffer, _ = careful
    for unit in loop(start, stop):
        pull, index = _share_of(whole, unit)
        key_head, part, key_range = unravel(index, pull.parts, ceil_div(job.keys, pull.range_keys))
        key_head += pull.first_head
        first_key = key_range * pull.range_keys
        end_key = minimum(first_key + pull.range_keys, job.keys)
        dk, dv = (_target(heads, key_head * pull.parts + part) for heads in (pull.dk, pull.dv))
        for turn in _turns(part, pull.parts, pull.group * query_blocks):
            from_last, member = divmod(turn, pull.group)
            first_query = (query_blocks - 1 - from_last) * lanes
            queries = Queries(key_head * pull.group + member, first_query, minimum(job.queries - first_query, lanes))
            targets = Targets(_target(pull.dq, queries.head), dk, dv)
            seen = clamp(first_query + queries.number - 1 + job.lead, first_key, end_key)
            with when(turn == part):  # which overwrites the rows that it sees
                _clear(dk, seen, end_key, job.depth)
                _clear(dv, seen, end_key, job.width)
            for sees_any in cases(seen > first_key):
                if sees_any:
                    _load_queries(pull, queries, held, y_buffer)
                    _pass_over_keys(job, queries, first_key, seen, held, targets, turn != part)
                    _mend(pull, queries, (first_key, end_key), held, targets, careful)
                else:
                    _clear(targets.dq, first_query, first_query + queries.number, job.depth)
