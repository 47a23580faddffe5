"""What the CPU that Numba compiles for offers: vectors, registers and caches."""

import ctypes
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from llvmlite import binding
from numba.core import codegen, config


@dataclass(frozen=True)
class Target:
    """The facts that shape a kernel. Any of them gives right results on any CPU, but for the two dots."""

    name: str
    vector_bytes: int
    registers: int
    fma: bool = True
    converts_float16: bool = True
    masked_loads: bool = False  # of 32 and 64 bits
    mask_registers: bool = False  # masked loads and stores of every width, all fast
    bfloat16_dot: bool = False
    byte_dot: Literal["vpdpbusd", "vpmaddubsw", "sdot", "plain"] = "plain"  # the instruction that multiplies bytes


AVX512 = Target("AVX-512", 64, 32, masked_loads=True, mask_registers=True, byte_dot="vpmaddubsw")
AVX512_BF16 = replace(AVX512, name="AVX-512 with BF16", bfloat16_dot=True)
AVX2 = Target("AVX2", 32, 16, masked_loads=True, byte_dot="vpmaddubsw")
NEON = Target("NEON", 16, 32)
GENERIC = Target("generic", 16, 16, fma=False, converts_float16=False)

TRIPLE: str = binding.get_process_triple()
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))
CPU: str = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _has_sdot() -> bool:
    """The system is asked, since LLVM leaves this feature out of the host's list."""
    hardware_capabilities, dot_product = 16, 1 << 20
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(hardware_capabilities) & dot_product)
    return sys.platform == "darwin"


def _detect() -> Target:
    present = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
    if IS_ARM:
        return replace(NEON, byte_dot="sdot") if _has_sdot() else NEON
    if not IS_X86 or not present >= {"avx2", "fma", "f16c"}:
        return GENERIC
    if present >= {"avx512f", "avx512bw", "avx512vl", "avx512dq"}:
        vectors, vnni = AVX512_BF16 if "avx512bf16" in present else AVX512, "avx512vnni"
    else:
        vectors, vnni = AVX2, "avxvnni"
    return replace(vectors, byte_dot="vpdpbusd") if vnni in present else vectors


def _cache_bytes(level: int, default: int) -> int:
    try:
        for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            if int((index / "level").read_text()) == level and (index / "type").read_text().strip() != "Instruction":
                return int((index / "size").read_text().strip().removesuffix("K")) * 1024 or default
    except (OSError, ValueError):
        pass
    return default


def model_name() -> str:
    """The name that the CPU gives itself."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


current = _detect()

REGISTER_BYTES = current.vector_bytes  # of this CPU, whichever shape the kernels are given
CACHE_LINE = 64
L2_BYTES = _cache_bytes(2, 512 << 10)
# A core can count on no more of a large shared cache than this.
L3_BYTES = min(_cache_bytes(3, 8 << 20), 32 << 20)
