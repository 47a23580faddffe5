"""GGUF's Q5_K: Q4_K with a fifth bit for each code."""

from fastnorm._ops.gemm.quantized.formats.q4_k import HEADER, Q4K
from fastnorm._ops.gemm.quantized.parts import Plane


class Q5K(Q4K):
    name = "q5_k"
    stored_zero = 16  # about which a block's sums fit in 16 bits
    parts = *HEADER, Plane(1, run=32, lowest=4), Plane(4, run=32)


FORMAT = Q5K()
