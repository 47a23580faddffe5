"""Whole contiguous arrays through the kernels on the calling thread, for Numba functions to call."""

from typing import Any

from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.common.rows import Rows, Walk
from fastnorm._ops.common.sites import Grid
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.tile import Left, Right
from fastnorm._ops.norm.forward import Forward, normalise
from fastnorm._ops.norm.statistics import Formula
from fastnorm._ops.softmax.forward import Softmax, softmax
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.function import run_kernel, traced
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import Float, Int, as_value


def _norm(centred: bool) -> Any:
    def run(
        x: Pointer, weight: Pointer | None, bias: Pointer | None, y: Pointer, rows: Int, count: Int, eps: Float
    ) -> None:
        absent, unwanted = Pointer.null(x.element), Pointer.null(FLOAT64)
        formula, source = Formula(centred, as_value(1.0), eps), Rows(x, Walk(count))
        job = Forward(Grid(count), formula, source, None, weight or absent, bias or absent, y, unwanted, unwanted, 0)
        run_kernel(normalise, job, 0, rows, absent)

    return traced(run)


layer_norm_rows, rms_norm_rows = _norm(centred=True), _norm(centred=False)


@traced
def softmax_rows(x: Pointer, y: Pointer, rows: Int, count: Int) -> None:
    run_kernel(softmax, Softmax(Grid(count), Rows(x, Walk(count)), y, 0.0), 0, rows, Pointer.null(x.element))


@traced
def multiply_matrices(a: Pointer, b: Pointer, out: Pointer, rows: Int, depth: Int, columns: Int) -> None:
    """The depth is at least 1."""
    for k, count in blocks(0, depth, tuning.Gemm.DEPTH):
        right, addend = Right(b + k * columns, columns, panel_width(b.element)), Block(out.only_if(k != 0), columns)
        tile.multiply(rows, columns, count, Left(a + k, depth, 1), right, Block(out, columns), addend)
