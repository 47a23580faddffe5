"""Packing a graph's constant weights, once for a model. The packed form then stands in for the plain one."""

import numpy as np

from fastnorm._graph.constant import Constant
from fastnorm._graph.layers import Blocks
from fastnorm._graph.packed import packed_narrowly
from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.common.stored import aligned_zeros
from fastnorm._ops.conv.channels.filter_plan import FilterLayout, plan_layout
from fastnorm._ops.gemm.integer.packed_integers import IntegerWeight, pack_integers
from fastnorm._ops.gemm.packed_weight import PackedWeight, joined
from fastnorm._ops.gemm.quantized.packed_n_bits import BlockWeight, pack_blocks
from fastnorm._plan.operation import operation
from fastnorm._simd.element import FLOAT32

_lay_out = operation(plan_layout)
_LEAST_NORMAL = 0x00800000  # the bits of a float32 that any copy keeps


def _is_joinable(part: Constant, first: Constant, whole: Constant) -> bool:
    if not part.packed or part.shape[1] != whole.shape[1] or part.shape[0] % panel_width(FLOAT32):
        return False
    return bool((part.packed.dtype, part.packed.quantize) == (first.packed.dtype, first.packed.quantize))


def packed_weight(weight: Constant) -> PackedWeight:
    def pack() -> PackedWeight:
        parts = weight.sources
        if (
            len(parts) > 1
            and all(_is_joinable(part, parts[0], weight) for part in parts)
            and len(set(parts)) == len(parts)
        ):
            return joined([part.packed for part in parts], weight.shape[0])
        if weight.quantize:
            return PackedWeight(weight.array(), quantize=weight.quantize)
        packed = packed_narrowly(weight.array())
        weight.surrender(lambda: packed.unpack().astype(weight.dtype, copy=False))
        return packed

    packed: PackedWeight = weight.packed or weight.form("panels", pack)
    weight.packed_bytes = packed.nbytes
    return packed


def packed_integers(weight: Constant, zero: Constant) -> IntegerWeight:
    def pack() -> IntegerWeight:
        packed = pack_integers(weight.array(), zero.array())
        weight.surrender(packed.unpack)
        return packed

    return weight.form(("integers", zero.key), pack)


def packed_blocks(codes: Constant, scales: Constant, zeros: Constant, blocks: Blocks) -> BlockWeight:
    def pack() -> BlockWeight:
        packed = pack_blocks(codes.array(), scales.array(), zeros.array(), blocks.bits, blocks.block, blocks.rounds_x)
        codes.surrender(packed.codes)
        return packed

    return codes.form(("blocks", scales.key, zeros.key, blocks), pack)


class Filter:
    """The layouts of a convolution's weight that its programs have needed."""

    def __init__(self, weight: Constant, groups: int, transposed: bool) -> None:
        self._weight, self._meaning = weight, (groups, transposed)
        self.layouts: dict[FilterLayout, np.ndarray] = weight.form(("filter", groups, transposed), dict)

    def _laid_out(self, weight: np.ndarray, layout: FilterLayout, size: int) -> np.ndarray:
        return _lay_out((*self._meaning, layout), weight, aligned_zeros((size,), layout.element.dtype))

    def add(self, layout: FilterLayout, size: int) -> None:
        self.layouts[layout] = self._laid_out(self._weight.array(), layout, size)

    def surrender(self) -> None:
        """Panels only move the weights, so laying out their positions shows where each has gone."""
        layout = next((each for each in self.layouts if not each.form and each.element is FLOAT32), None)
        if layout is None or self._weight.dtype != FLOAT32.dtype or self._weight.size >= 1 << 30:
            return
        panels, shape, count = self.layouts[layout], self._weight.shape, self._weight.size

        def restore() -> np.ndarray:
            marks = np.arange(_LEAST_NORMAL, _LEAST_NORMAL + count, dtype=np.int32).view(np.float32).reshape(shape)
            places = self._laid_out(marks, layout, len(panels)).view(np.int32) - _LEAST_NORMAL
            weight = np.empty(count, np.float32)
            weight[places[places >= 0]] = panels[places >= 0]
            return weight.reshape(shape)

        self._weight.surrender(restore)
