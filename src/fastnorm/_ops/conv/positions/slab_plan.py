"""Where a slab keeps what the taps read."""

from collections.abc import Sequence

from fastnorm._ops.conv.boxes import Boxes, Extent
from fastnorm._ops.conv.positions.slab import Axis, Slab
from fastnorm._ops.conv.positions.terms import Placement, TermList, list_terms
from fastnorm._ops.conv.taps_plan import Reach
from fastnorm._plan.blocks import even_block
from fastnorm._plan.operand import Operand, Shape, absent
from fastnorm._plan.plan import Plan, planned
from fastnorm._plan.size import choose, larger
from fastnorm._runtime import tuning
from fastnorm._simd.element import INDEX, Element
from fastnorm._simd.memory import Pointer, padded


def long_axes_last(*operands: Operand) -> list[int]:
    """An order of the spatial axes that moves those of size 1 out of the way of the vectors."""
    return sorted(range(3), key=lambda axis: any(operand.shape[2 + axis] > 1 for operand in operands))


def reordered(order: Sequence[int], *operands: Operand) -> list[Operand]:
    return [operand.transpose([0, 1, *(2 + axis for axis in order)]) for operand in operands]


class SlabLayout:
    """The slab of one input, for boxes of one size. Width taps at most `most_gap` slots apart share a run."""

    def __init__(self, x: Operand, axes: Sequence[Reach], block: Shape, element: Element, most_gap: int = 0) -> None:
        self._x, self._axes, self.block = x, axes, block
        samples, depth, height, width = block
        shapes = list(map(Reach.runs, axes, (depth, height, most_gap)))
        self.runs, self._extras = [runs for runs, _ in shapes], [extra for _, extra in shapes]
        self.gap = self._extras[2]
        self.row = samples * (width + self.gap)
        self._plane = padded((height + self._extras[1]) * self.row + 2 * element.lanes, element)
        self._depth_run = (depth + self._extras[0]) * self._plane
        self.width_run = self.runs[1] * self.runs[0] * self._depth_run
        self.pitch = padded(self.runs[2] * self.width_run, element)

    @property
    def boxes(self) -> Boxes:
        return Boxes(Extent(self._x.shape[0], *(axis.positions for axis in self._axes)), Extent(*self.block), self.gap)

    @property
    def slab(self) -> Slab:
        x = self._x
        fields = zip(x.shape[2:], x.strides[2:], self._axes, self.runs, self._extras, strict=True)
        depth, height, width = (
            Axis(size, choose(size > 1, stride, 1), axis.taps, runs, extra)
            for size, stride, axis, runs, extra in fields
        )
        return Slab(x.data, x.strides[0], x.strides[1], depth, height, width, self._plane, self.pitch)

    @property
    def placements(self) -> tuple[Placement, ...]:
        slab = self.slab
        return (
            Placement(slab.depth, self._depth_run, self._plane),
            Placement(slab.height, self.runs[0] * self._depth_run, self.row),
            Placement(slab.width, self.width_run, 1),
        )


def term_offsets(
    plan: Plan, axes: tuple[Placement, ...], channels: int, pitch: int, tap_table: Operand | None = None
) -> Pointer:
    """Where each k starts. A kernel lists them at each call, so that no plan grows with the filter."""
    depth, height, width = (planned(placement.axis.taps.number) for placement in axes)
    offsets = plan.temporary((channels, depth * height * width), INDEX)
    job = TermList(axes, channels, pitch, offsets.data, tap_table.data if tap_table else absent(INDEX))
    plan.run(list_terms, job, depth * height, depth * height * width * (tuning.Conv.TAP + channels))
    return offsets.data


def sheet_block(whole: Shape, positions: int, lanes: int) -> Shape:
    """The samples, height and width of a box whose sheets have about this many positions."""
    all_samples, _, all_rows, all_columns = whole
    width = choose(all_columns <= positions, all_columns, even_block(all_columns, positions, lanes))
    height = even_block(all_rows, larger(1, positions // width))
    samples = even_block(all_samples, larger(1, positions // (height * width)))
    return choose(height == all_rows, samples, 1), height, width
