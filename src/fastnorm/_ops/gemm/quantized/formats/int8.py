"""8-bit integers with one float32 scale for each output feature."""

import numpy as np

from fastnorm._ops.gemm.quantized.format import RoundingFormat, nearest
from fastnorm._ops.gemm.quantized.parts import Numbers, Plane
from fastnorm._simd import dot
from fastnorm._simd.element import FLOAT32

_SPARE_BITS = 0x7F  # of a scale, which are cleared so that its product with an integer is exact


class Int8(RoundingFormat):
    name, parts, block = "int8", (Numbers(FLOAT32), Plane(8)), None

    @property
    def limits_pairs(self) -> bool:
        return dot.can_limit_pairs()  # it serves batches, whose time is arithmetic

    def round(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bits = (np.abs(blocks).max(-1, initial=0) / np.float32(127)).view(np.int32)
        scales = (bits + _SPARE_BITS & ~_SPARE_BITS).view(np.float32)
        return scales, nearest(blocks, scales, -127, 127)


FORMAT = Int8()
