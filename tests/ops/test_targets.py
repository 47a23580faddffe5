"""Kernels compile to the full-width vector instructions of each target, whether or not this machine can run them."""

import re
from dataclasses import replace

import numpy as np
import pytest
import targets
from llvmlite import binding, ir
from ml_dtypes import bfloat16

import fastnorm as fn
from fastnorm import reference as ref
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.tile import dot_pairs
from fastnorm._plan import plan, recipes
from fastnorm._runtime import target
from fastnorm._simd.control import loop
from fastnorm._simd.element import FLOAT32
from fastnorm._simd.function import define_entry
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.shuffle import fold
from fastnorm._simd.value import F32, I64, Value, Var, builder, constant, fma, tracing

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
BF16_CPU = "znver4" if binding.llvm_version_info >= (16,) else "cooperlake"  # LLVM aborts on a name that it lacks
# The target, LLVM's names for it, a multiplication of whole registers, and its float16 conversion.
MACHINES = {
    "AVX2": (target.AVX2, X86, "haswell", r"v(fmadd\d+|mul)ps\s.*%ymm", r"vcvtph2ps\s.*%ymm"),
    "AVX-512": (target.AVX512, X86, "skylake-avx512", r"v(fmadd\d+|mul)ps\s.*%zmm", r"vcvtph2ps\s.*%zmm"),
    "NEON": (target.NEON, ARM, "neoverse-n1", r"f(mla|mul)\s+v\d+\.4s", r"fcvtl\s+v\d+\.4s"),
}
# The target, LLVM's names for it, and its dot product of whole registers of bytes.
BYTE_DOTS = {
    "AVX2": (target.AVX2, X86, "haswell", r"vpmaddubsw\s.*%ymm"),
    "AVX-VNNI": (replace(target.AVX2, byte_dot="vpdpbusd"), X86, "alderlake", r"\{vex\}\s+vpdpbusd\s.*%ymm"),
    "AVX-512": (target.AVX512, X86, "skylake-avx512", r"vpmaddubsw\s.*%zmm"),
    "AVX-512 VNNI": (replace(target.AVX512, byte_dot="vpdpbusd"), X86, "cascadelake", r"vpdpbusd\s.*%zmm"),
    # A core that lacks it by name, as one does that LLVM cannot identify.
    "NEON": (replace(target.NEON, byte_dot="sdot"), ARM, "generic", r"sdot\s+v\d+\.4s"),
}


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


# The kernel's name, and a call that plans it.
KERNELS = {
    "normalise": lambda: fn.layer_norm(ones(2, 300)),
    "apply_mask": lambda: fn.dropout_backward(ones(128), ones(16, dtype=np.uint8), 2),
    "multiply_blocks": lambda: fn.matmul(ones(20, 300), ones(300, 20)),
    "correlate": lambda: fn.conv3d_backward(
        *[ones(1, 1, 2, 2, 2)] * 2, ones(1, 1, 1, 1, 1), needs=(False, True, False)
    ),
}


class Planned(Exception):
    """Stops a call before it runs code that is meant for another CPU."""


@pytest.fixture
def assembly(monkeypatch):
    def of(name, call, vectors, triple, cpu):
        def intercept(kernel, form):
            if kernel.__name__ == name:
                raise Planned(*define_entry(kernel, form, name))
            return 0

        fn.silu(ones(1))  # loads the runtime for the real CPU
        recipes.forget()
        monkeypatch.setattr(target, "current", vectors)
        monkeypatch.setattr(target, "FEATURES", "")  # this CPU's mean nothing to another
        monkeypatch.setattr(target, "REGISTER_BYTES", vectors.vector_bytes)
        monkeypatch.setattr(target, "IS_X86", triple == X86)
        monkeypatch.setattr(target, "IS_ARM", triple == ARM)
        monkeypatch.setattr(tile, "dot_pairs", dot_pairs)  # which --vectors does by hand
        monkeypatch.setattr(plan, "kernel_address", intercept)
        with pytest.raises(Planned) as planned:
            call()
        return compile_for(*planned.value.args, triple, cpu)

    return of


def compile_for(text, triple, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu)
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot compile for {triple}")
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = triple, str(machine.target_data)
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("machine", MACHINES)
def test_kernels_use_whole_registers(assembly, machine, kernel):
    *names, multiplication, _ = MACHINES[machine]
    assert re.search(multiplication, assembly(kernel, KERNELS[kernel], *names))


@pytest.mark.parametrize("machine", MACHINES)
def test_float16_is_converted_by_an_instruction(assembly, machine):
    *names, _, conversion = MACHINES[machine]
    assert re.search(conversion, assembly("map_rows", lambda: fn.silu(ones(3, dtype=np.float16)), *names))


def test_the_generic_target_calls_no_helper_for_float16(assembly):
    text = assembly("map_rows", lambda: fn.silu(ones(3, dtype=np.float16)), target.GENERIC, X86, "x86-64")
    assert "mulps" in text
    assert not re.search(r"hfsf|sfhf|h2f|f2h|fmaf", text)


def test_a_masked_load_keeps_its_mask_before_an_operation_with_the_same_mask():
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64, I64, I64]), "accumulate")
    with tracing(ir.IRBuilder(function.append_basic_block())):
        address, count, rows = map(Value, function.args)
        data, total = Pointer.at_address(address, FLOAT32), Var(constant(0, F32, 16))
        scale, shift = data[0], data[1]
        for row in loop(rows):
            span = Span(row * count, 16, count)
            total += span.keep(fma(data[span], scale, shift))
        data[0] = fold(total)
        builder().ret_void()
    loads = re.findall(r"vmovups\s.*\), %zmm.*", compile_for(str(module), X86, BF16_CPU))
    assert loads
    assert [load for load in loads if "{%k" not in load] == []


def test_bfloat16_products_use_the_dot_instruction(assembly):
    def call():
        fn.matmul(ones(20, 20, dtype=bfloat16), ones(20, 20, dtype=bfloat16))

    assert re.search(r"vdpbf16ps\s.*%zmm", assembly("multiply_blocks", call, target.AVX512_BF16, X86, BF16_CPU))


@pytest.mark.parametrize(
    ("machine", "format"),
    [*((machine, "q8_0") for machine in BYTE_DOTS), ("AVX2", "q4_0"), ("AVX-VNNI", "q4_0"), ("NEON", "q4_0")],
)
def test_quantised_products_use_the_byte_dot_and_keep_their_sums_in_registers(assembly, machine, format):
    def call():
        fn.linear(ones(2, 64), fn.pack_weight(ones(2, 64), quantize=format))

    *names, instruction = BYTE_DOTS[machine]
    blocks = re.split(r"^\.LBB\w+:", assembly("multiply_quantized", call, *names), flags=re.MULTILINE)
    loops = [block for block in blocks if re.search(instruction, block)]
    assert loops
    assert not re.findall(r"%[yz]mm\d+, -?\d*\(%rsp\)|st[rp]\s+q\d+.*\[sp", "".join(loops))


def test_bfloat16_products_in_pairs(monkeypatch, rng):
    targets.stand_in(monkeypatch, "avx512-bf16")
    try:
        for rows, depth, columns in (13, 1, 2), (14, 2, 65), (50, 33, 64), (19, 515, 130), (101, 1024, 17):
            a, b = (rng.integers(-3, 4, shape).astype(bfloat16) for shape in ((rows, depth), (depth, columns)))
            a[0, -1] = np.inf  # which the zero that pads an odd depth must not meet
            with np.errstate(invalid="ignore"):
                want = ref.matmul(a, b).astype(bfloat16).astype(np.float32)
            for left, right in (a, b), (np.asfortranarray(a), np.asfortranarray(b)):
                np.testing.assert_array_equal(fn.matmul(left, right).astype(np.float32), want)
    finally:
        recipes.forget()
