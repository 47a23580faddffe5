"""Planning a convolution with vectors along the channels: its boxes, its chunks, and what they cost."""

import itertools
import math
import operator
from collections.abc import Iterator

from fastnorm._ops.common.copy_plan import contiguous, dense, parameter
from fastnorm._ops.common.epilogue import CLAMPS
from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.conv.boxes import Boxes, Extent
from fastnorm._ops.conv.channels.expansion import Expansion
from fastnorm._ops.conv.channels.filter_plan import FilterLayout, KeptLayouts, gauges_of, laid_out
from fastnorm._ops.conv.channels.forward import Convolution, Winograd, convolve_pixels
from fastnorm._ops.conv.channels.pixels import Strides
from fastnorm._ops.conv.channels.pixels_plan import (
    box_of,
    extents,
    fill_cycles,
    in_lines,
    lines_of,
    needs_no_slab,
    offsets_of,
    pitches_of,
    pixel_pitch,
    pixels_job,
    product_cycles,
    without_gaps,
)
from fastnorm._ops.conv.channels.products import Matrix
from fastnorm._ops.conv.channels.results import Results
from fastnorm._ops.conv.channels.squares import FORMS
from fastnorm._ops.conv.minimal_filters import PLAIN
from fastnorm._ops.conv.problem_plan import Problem, has_channels_last, with_cache_misses
from fastnorm._ops.conv.taps_plan import Reach, tap_count
from fastnorm._plan.blocks import cheapest, even_block, up_to
from fastnorm._plan.operand import Operand, Shape, absent
from fastnorm._plan.plan import Plan
from fastnorm._plan.size import choose, flag, larger, smaller
from fastnorm._runtime import target, tuning
from fastnorm._runtime.tuning import ConvChannels
from fastnorm._simd.element import INDEX
from fastnorm._simd.memory import padded
from fastnorm._simd.value import ceil_div, round_up

CHANNELS_LAST = 0, 2, 3, 4, 1


class ChannelMethod:
    """One form of Winograd's method, or the direct one, for one problem."""

    def __init__(self, problem: Problem, form: int) -> None:
        self._problem, self._form, self._wide = problem, form, problem.out.element.wide
        self._x, self._axes = without_gaps(problem.x, problem.whole_reaches())
        self._is_depthwise = problem.groups > 1 and problem.channels == (1, 1)
        self._groups, self._out_channels, self._in_channels = (
            (1, problem.groups, 1) if self._is_depthwise else (problem.groups, *problem.channels)
        )
        filters = PLAIN, *FORMS[form]
        self._square = 1, *(each.size for each in filters)
        self._components = filters[1].points * filters[2].points
        self._left = [axis if each is PLAIN else Reach(1, 1) for axis, each in zip(self._axes, filters, strict=True)]
        self._terms = self._in_channels * tap_count(self._left)
        self._whole = problem.x.shape[0], *(axis.positions for axis in self._axes)
        self._squares = tuple(map(ceil_div, self._whole, self._square))
        self._lines = 0 if self._is_depthwise else lines_of(self._x, self._in_channels, self._wide)
        if self._is_depthwise:
            self._in_place = self._x.element is self._wide and has_channels_last(self._x)
        else:
            self._in_place = not form and needs_no_slab(self._x, self._axes, self._wide)

    @staticmethod
    def forms(problem: Problem, most_outputs: int) -> list[int]:
        """Those that can serve, with squares of at most this side."""
        axes = problem.whole_reaches()
        if any(axis.phases > ConvChannels.MOST_PHASES or axis.leaders < axis.phases for axis in axes):
            return []
        if any(larger(axis.hop, axis.dilation, abs(axis.offset)) > ConvChannels.MOST_SPAN for axis in axes):
            return []
        if any(axis.phases > 1 for axis in axes) or problem.channels[1] < problem.out.element.lanes:
            return [0]
        fits = [(axis.hop, axis.dilation, axis.number) == (1, 1, 3) for axis in axes[1:]]
        return [
            index
            for index, form in enumerate(FORMS)
            if all(each is PLAIN or (fit and each.size <= most_outputs) for each, fit in zip(form, fits, strict=True))
        ]

    def _block(self, squares: Shape) -> Shape:
        return tuple(map(operator.mul, squares, self._square))

    def _chunk(self, rows: int, channels: int) -> int:
        width = panel_width(self._wide)
        if self._is_depthwise and self._in_place and self._can_close():
            return even_block(channels, ConvChannels.SLIDING_COLUMNS, width)
        most = ConvChannels.SUMS_BYTES // (rows * self._components * self._axes[2].phases * self._wide.size)
        return even_block(channels, larger(2 * width, smaller(most, ConvChannels.MOST_COLUMNS) // width * width), width)

    def _filter_bytes(self, channels: int) -> int:
        return self._components * self._terms * round_up(channels, panel_width(self._wide)) * self._wide.size

    def _unit_cycles(self, squares: Shape, channels: int) -> int:
        wide, rows, block = self._wide, math.prod(squares), self._block(squares)
        inputs, phases = (
            channels if self._is_depthwise else self._in_channels,
            math.prod(axis.phases for axis in self._axes),
        )
        sizes, vectors = extents(self._axes, block), ceil_div(channels, wide.lanes)
        if self._is_depthwise and self._in_place:
            sizes = 0, 0, 0, 0
        cycles = ConvChannels.UNIT + fill_cycles(self._x, sizes, inputs, wide, self._lines)  # in place too
        cycles += (
            self._components
            * phases
            * product_cycles(rows, channels, ceil_div(self._terms, phases), wide, tuning.Gemm.DEPTH)
        )
        if self._is_depthwise:
            cycles += math.prod(block[:3]) * tap_count(self._axes[:2]) * self._axes[2].phases * ConvChannels.ROW
        nbytes = self._filter_bytes(channels)
        cycles += (nbytes > tuning.Gemm.DIRECT_BYTES) * nbytes // ConvChannels.FILTER_BYTES_PER_CYCLE
        if self._problem.out.strides[1] == 1:
            write = vectors * ConvChannels.WRITE + (channels < self._out_channels) * ConvChannels.SEAM
        else:
            turn = ConvChannels.TURN if self._form or self._is_depthwise else ConvChannels.TURN_SUMS
            write = vectors * (ConvChannels.WRITE + turn)
        cycles += math.prod(block) * phases * write
        if not self._form:
            passes = smaller(ceil_div(channels, self._chunk(rows, channels)), ConvChannels.SLAB_WEIGHT)
            return with_cache_misses(cycles, math.prod(sizes) * inputs * wide.size * passes)
        transformed = self._components * math.prod(extents(self._left, squares)) * ceil_div(inputs, wide.lanes)
        cycles += (
            transformed * ConvChannels.TRANSFORM_IN + self._components * rows * vectors * ConvChannels.TRANSFORM_OUT
        )
        return with_cache_misses(cycles, transformed * target.current.vector_bytes)

    def _boxes(self, whole: Shape) -> Iterator[Shape]:
        """In squares."""
        depths = list(up_to((1, 4, 8), whole[1])) if self._axes[0].span else [1]
        sizes, widest = ConvChannels.ROWS, ConvChannels.WIDEST // self._square[3]
        if self._is_depthwise:
            sizes = sizes if self._in_place else ConvChannels.LIGHT_ROWS
        elif not self._form and self._terms <= ConvChannels.FEW_TERMS:
            sizes, widest = ConvChannels.LIGHT_ROWS, ConvChannels.LIGHT_WIDEST
        for rows, depth in itertools.product(up_to(sizes, math.prod(whole)), depths):
            yield box_of(whole, rows, depth, widest)

    def _units(self, whole: Shape, squares: Shape, channels: int) -> int:
        return self._groups * math.prod(map(ceil_div, whole, squares)) * ceil_div(self._out_channels, channels)

    def cycles(self, samples: int, is_kept: bool) -> int:
        """For this many samples on one thread, with the filter's preparation unless its layouts are kept."""
        whole, channels = (samples, *self._squares[1:]), self._out_channels
        costs = [self._units(whole, box, channels) * self._unit_cycles(box, channels) for box in self._boxes(whole)]
        if is_kept:
            return smaller(*costs)
        vectors = self._groups * self._filter_bytes(channels) // target.current.vector_bytes
        packing = self._problem.weight.size // self._wide.lanes * ConvChannels.TURN
        return smaller(*costs) + packing + (vectors * ConvChannels.TRANSFORM_FILTER if self._form else 0)

    def _cut(self, plan: Plan) -> list[int]:
        """The squares and the output channels of a unit, for which the team ends soonest."""
        team = plan.team(self._unit_cycles(self._squares, self._out_channels) * self._groups)
        ways = range((2 * plan.threads if team > 1 else 1).bit_length() + 2 * self._is_depthwise)
        blocks = [
            even_block(self._out_channels, ceil_div(self._out_channels, 2**power), panel_width(self._wide))
            for power in ways
        ]

        def cost(box: Shape, channels: int) -> int:
            turns = ceil_div(self._units(self._squares, box, channels), team)
            return (100 * turns + ConvChannels.STRAGGLE_PERCENT * (team > 1)) * self._unit_cycles(box, channels)

        return cheapest(
            (cost(box, channels), (*box, channels)) for box in self._boxes(self._squares) for channels in blocks
        )

    def _can_close(self) -> bool:
        """Whether a tile can do the epilogue. A product's stores whole vectors, and a sliding one adds nothing."""
        problem, wide, beside = self._problem, self._wide, self._problem.residual or self._problem.out
        if self._form or problem.activation not in CLAMPS or not problem.out.element is beside.element is wide:
            return False
        return not problem.residual if self._is_depthwise else self._out_channels % wide.lanes == 0

    def _results(self, plan: Plan, block: Shape) -> Results:
        out, residual, phases = self._problem.out, self._problem.residual, [axis.phases for axis in self._axes]
        is_last = has_channels_last(out)
        unit_axis, order = (1, CHANNELS_LAST) if is_last else (4, range(5))
        if out.shape[unit_axis] > 1 and out.strides[unit_axis] != 1:
            out = dense(plan, out)
        if residual and residual.shape[unit_axis] > 1 and residual.strides[unit_axis] != 1:
            residual = contiguous(plan, residual.transpose(order)).transpose([order.index(axis) for axis in range(5)])
        if residual and (residual.element, residual.strides) == (out.element, out.strides):
            plan.in_place.add((out.base, residual.base))
        beside = residual or out
        joins_rows = (phases[1] == 1) & (block[3] * phases[2] == out.shape[4])
        for array in out, beside:
            joins_rows &= array.strides[3] == array.shape[4] * (array.strides[4] if is_last else 1)
        from_registers = is_last and self._can_close()
        if from_registers and not self._is_depthwise:
            run = choose(joins_rows, block[2], 1) * block[3]
            from_registers = (run == math.prod(block)) | (
                (run >= ConvChannels.RUN) & (self._terms <= tuning.Gemm.DEPTH)
            )
        return Results(
            out=out.data,
            strides=Strides(*out.strides),
            residual=residual.data if residual else absent(out.element),
            residual_strides=Strides(*beside.strides),
            sizes=out.shape[2:],
            activation=self._problem.activation,
            is_last=flag(is_last),
            joins_rows=flag(joins_rows),
            from_registers=flag(from_registers),
        )

    def _winograd(self, plan: Plan, squares: Shape, transformed: Operand) -> Winograd:
        sizes, pitch = extents(self._left, squares), pixel_pitch(self._in_channels, self._wide)
        pitches = pitches_of(sizes, pitch)
        return Winograd(
            form=self._form,
            square=(self._square[2], self._square[3]),
            components=self._components,
            axes=tuple(axis.taps for axis in self._left),
            pitches=pitches,
            component=padded(math.prod(sizes) * pitch, self._wide),
            offsets=offsets_of(plan, self._left, self._in_channels, pitches).data if self._form else absent(INDEX),
            terms=self._terms,
            filter=transformed.data,
            gauges=gauges_of(transformed, self._groups, self._out_channels)
            if self._form
            else Block(absent(self._wide), 0),
        )

    def _expansion(self, block: Shape, channels: int) -> Expansion | None:
        return None

    def run(self, plan: Plan, kept: KeptLayouts | None) -> None:
        problem, wide = self._problem, self._wide
        layout = FilterLayout(wide, tuple(axis.period for axis in self._axes), bool(self._is_depthwise), self._form)
        filters = laid_out(plan, problem, layout, kept)
        *counts, channel_block = self._cut(plan)
        squares = tuple(counts)
        block, inputs = self._block(squares), channel_block if self._is_depthwise else self._in_channels
        pixels = pixels_job(self._x, self._axes, block, inputs, wide, self._in_place)
        if self._lines and not self._in_place:
            pixels = in_lines(pixels, extents(self._axes, block), inputs, self._lines)
        units, nbytes = self._units(self._squares, squares, channel_block), self._filter_bytes(self._out_channels)
        job = Convolution(
            x=pixels,
            boxes=Boxes(Extent(*self._whole), Extent(*block)),
            offsets=absent(INDEX) if self._is_depthwise else offsets_of(plan, self._axes, inputs, pixels.pitches).data,
            filter=Matrix(filters[0].data, self._in_channels * tap_count(self._axes) * panel_width(wide)),
            bias=parameter(plan, problem.bias, wide),
            results=self._results(plan, block),
            groups=self._groups,
            in_channels=self._in_channels,
            out_channels=self._out_channels,
            channel_block=channel_block,
            chunk=self._chunk(math.prod(squares), channel_block),
            cold_boxes=choose(nbytes > tuning.Gemm.BLOCK_BYTES, units, flag(nbytes > tuning.Gemm.DIRECT_BYTES)),
            winograd=self._winograd(plan, squares, filters[-1]),
            is_depthwise=self._is_depthwise,
            expansion=self._expansion(block, channel_block),
        )
        plan.run(convolve_pixels, job, units, units * self._unit_cycles(squares, channel_block))
