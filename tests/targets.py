"""Running kernels in the shape that they have on another CPU. LLVM splits or joins the vectors to fit this one."""

import dataclasses

from fastnorm._ops.gemm import tile
from fastnorm._plan import recipes
from fastnorm._runtime import target
from fastnorm._simd import dot
from fastnorm._simd.value import F32, fma, select

HOST = target.current
STAND_INS = {"avx512": target.AVX512, "avx512-bf16": target.AVX512_BF16, "neon": target.NEON}
# Those that this CPU can execute, and VNNI's by hand if need be, since it alone lays its weights out unsigned.
BYTE_DOTS = sorted({"plain", "vpdpbusd", HOST.byte_dot, *(["vpmaddubsw"] if HOST.byte_dot == "vpdpbusd" else [])})


def dot_pairs_by_hand(a, b, total):
    """What VDPBF16PS does: the upper pair first, with subnormal inputs and sums taken for zero."""

    def flushed(value):
        return select(abs(value) < 2.0**-126, value * 0, value)

    for half in (lambda word: word & -0x10000), (lambda word: word << 16):
        total = flushed(fma(flushed(half(a).view(F32)), flushed(half(b).view(F32)), total))
    return total


def vnni_by_hand(total, weights, values):
    """What VPDPBUSD does: unsigned bytes times signed ones."""
    for shift in 0, 8, 16, 24:
        total = total + (weights >> shift & 0xFF) * ((values << 24 - shift).signed >> 24)
    return total


def use_byte_dot(patch, name):
    changed = dataclasses.replace(HOST, byte_dot=name)
    if name == "vpdpbusd" != HOST.byte_dot:
        changed = dataclasses.replace(changed, name=f"{HOST.name} with VNNI by hand")
        patch.setattr(dot, "_vnni", vnni_by_hand)
    patch.setattr(target, "current", changed)
    recipes.forget()


def stand_in(patch, name):
    # Only what LLVM can do on any CPU is borrowed. The new name keeps these kernels apart in the cache.
    runnable = {"fma": HOST.fma, "converts_float16": HOST.converts_float16, "byte_dot": "plain"}
    patch.setattr(target, "current", dataclasses.replace(STAND_INS[name], name=f"{name} stand-in", **runnable))
    patch.setattr(tile, "dot_pairs", dot_pairs_by_hand)
    recipes.forget()
