"""Planning NumPy's indexing by arrays. Indices are checked in launches of their own, before anything follows them."""

from collections.abc import Sequence

from fastnorm._ops.common.fault import Fault
from fastnorm._ops.common.layout_plan import as_rows, in_memory_order, walk_of
from fastnorm._ops.index.gathering import Gather, gather_runs
from fastnorm._ops.index.offsets import Count, Locate, count_up, locate
from fastnorm._ops.index.positions import Nonzero, count_true, list_true
from fastnorm._ops.index.scattering import Scatter, Slices, scatter_slices
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._plan.size import choose, larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import BYTE, INDEX, UINT16, UINT32, UINT64
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import ceil_div

_WORDS = {element.size: element for element in (BYTE, UINT16, UINT32, UINT64)}


def _bits(operand: Operand) -> Pointer:
    """For a kernel that only moves elements, and so serves all types of one size."""
    return operand.retyped(_WORDS[operand.element.size]).data


def checked_offsets(
    plan: Plan, x: Operand, indices: Sequence[Operand], order: Sequence[int], fault: Fault, wraps: bool
) -> Operand:
    """Where in `x` each tuple of indices points, with the indices' axes in this order in memory."""
    offsets = plan.temporary(indices[0].shape, INDEX, order)
    for axis, index in enumerate(indices if offsets.size else ()):
        (rows,), size = as_rows(index.transpose(order)), x.shape[axis]
        source = rows.data, walk_of(rows, 0, -1), rows.strides[-1], rows.shape[-1]
        job = Locate(*source, size, x.strides[axis], choose(wraps, size, 0), int(axis > 0), offsets.data, fault)
        plan.run(locate, job, offsets.size, offsets.size * tuning.Indexing.CYCLES_PER_INDEX, tuning.Copies.ALIGN)
    return offsets


def gather(plan: Plan, x: Operand, indices: Sequence[Operand], out: Operand, fault: Fault, wraps: bool) -> None:
    """out = x[*indices], for int64 indices of one shape. `out` is dense, with its axes in any order.

    A negative index counts from the end if `wraps`. One out of range is reported, and nothing is then written.
    """
    rank, order = indices[0].ndim, out.memory_order()
    offsets = checked_offsets(plan, x, indices, [axis for axis in order if axis < rank], fault, wraps)
    if out.size == 0:
        return
    x = x.view(out.shape, (0,) * rank + x.strides[len(indices) :])
    offsets = offsets.view(out.shape, offsets.strides + (0,) * (out.ndim - rank))
    x, offsets = as_rows(x.transpose(order), offsets.transpose(order))
    if offsets.strides[-1] != 0:  # each element has an offset of its own
        x, offsets = x.expand(x.ndim), offsets.expand(x.ndim)
    if x.ndim == 1:
        x, offsets = x.expand(0), offsets.expand(0)
    runs, length = x.shape[-2:]
    source = _bits(x), walk_of(x, 0, -2), x.strides[-2], x.strides[-1]
    job = Gather(*source, offsets.data, walk_of(offsets, 0, -2), offsets.strides[-2], runs, length, _bits(out), fault)
    singles = choose(x.strides[-1] == 1, out.size // length, out.size)
    cycles = memory_cycles(2 * out.nbytes) + singles * tuning.Indexing.CYCLES_PER_INDEX
    plan.run(gather_runs, job, out.size, cycles, tuning.Copies.ALIGN)


def scatter(
    plan: Plan, out: Operand, indices: Sequence[Operand], updates: Operand, combine: str, fault: Fault, wraps: bool
) -> None:
    """out[*indices] = combine(out[*indices], updates), in the C order of the indices, which are as for `gather`.

    `combine` is "set", "add", "mul", "max" or "min". The updates have the type of `out`, and broadcast.
    """
    rank, slices = indices[0].ndim, out.transpose(range(len(indices), out.ndim))
    offsets = checked_offsets(plan, out, indices, range(rank), fault, wraps)
    updates = updates.broadcast_to(offsets.shape + slices.shape)
    if updates.size == 0:
        return
    slices, sources = as_rows(*in_memory_order(slices, updates.transpose(range(rank, updates.ndim))))
    cycles = memory_cycles(3 * updates.nbytes) + offsets.size * tuning.Indexing.CYCLES_PER_UPDATE
    strips = larger(1, smaller(plan.team(cycles), slices.nbytes // tuning.Indexing.STRIP_BYTES))
    owners = plan.team(cycles) // strips
    data = _bits if combine == "set" else lambda operand: operand.data
    job = Scatter(
        combine,
        Slices(data(out), walk_of(slices, 0, -1), slices.strides[-1]),
        offsets.data,
        Slices(data(updates), walk_of(sources, 0, -1), sources.strides[-1]),
        walk_of(updates, 0, rank),
        offsets.size,
        slices.size,
        slices.shape[-1],
        ceil_div(slices.size, strips),
        owners,
        fault,
    )
    plan.run(scatter_slices, job, strips * owners, cycles)


def nonzero(plan: Plan, mask: Operand, out: Operand, count: Operand) -> None:
    """The positions of the true elements of a contiguous vector, at the start of `out`, and their `count`."""
    cycles = mask.size * tuning.Indexing.CYCLES_PER_INDEX
    parts = plan.team(cycles)
    counts = plan.temporary((parts,), INDEX)
    job = Nonzero(mask.data, mask.size, ceil_div(mask.size, parts), counts.data, parts, out.data, count.data)
    plan.run(count_true, job, parts, memory_cycles(mask.size))
    plan.run(list_true, job, parts, cycles)


def iota(plan: Plan, out: Operand) -> None:
    """0, 1, 2 ... in a contiguous int64 vector."""
    plan.run(count_up, Count(out.data), out.size, memory_cycles(out.nbytes), tuning.Copies.ALIGN)
