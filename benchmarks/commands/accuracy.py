"""Tabulate our error beside PyTorch's and NumPy's against float64, and write the tables into docs/accuracy.md."""

import math
from collections.abc import Iterator

import numpy as np

from ..harness import contest, report
from ..harness.contest import OURS
from ..harness.problems import DTYPES, Problem, attention, convolution, matmul, streaming

LIBRARIES = (OURS, "torch", "numpy")
_LEGEND = (
    "Each figure is the largest error as a share of the largest exact value; for gradients, that of the worst one. "
    "The exact result is `fastnorm.reference` on the same rounded inputs. NumPy's column is the usual formula, with a "
    "two-pass variance and 16-bit norms and products computed in float32. A dash means that there is no such call."
)

Cases = Iterator[tuple[str, Problem]]


def _rows() -> dict[tuple[str, str], np.ndarray]:
    """Return inputs for a norm, by type and kind."""
    noise = np.random.default_rng(1).standard_normal((64, 768))
    outlier = noise.copy()
    outlier[:, 0] = 1e6
    return {
        ("f32", "standard normal"): noise,
        ("f16", "standard normal"): noise,
        ("bf16", "standard normal"): noise,
        ("f32", "mean 1e3, deviation 1"): 1e3 + noise,
        ("f32", "mean 1e6, deviation 1"): 1e6 + noise,
        ("f32", "constant 1234.567"): np.full_like(noise, 1234.567),
        ("f32", "one outlier of 1e6"): outlier,
        ("f32", "deviation 1e25 (squares overflow)"): 1e25 * noise,
        ("f16", "deviation 1e4 (squares overflow)"): 1e4 * noise,
    }


def norms() -> Cases:
    """Yield the norms on ordinary and hard rows."""
    for op, position in (("layer_norm", 0), ("rms_norm", 0), ("layer_norm_backward", 1)):
        for (dtype, kind), x in _rows().items():
            args = list(streaming(op, dtype, x.shape).draw().args)
            args[position] = x.astype(DTYPES[dtype])
            yield f"{op} {dtype}, {kind}", Problem(op, tuple(args), {})


def sums() -> Cases:
    """Yield long sums of positive terms, whose rounding errors pile up."""
    rng = np.random.default_rng(2)
    for op, dtype, shape in (
        ("sum", "f32", (10_000_000,)),
        ("sum", "f32", (2_000_000, 4)),
        ("mean", "f32", (20_000, 256)),
        ("sum", "f16", (50_000,)),
        ("sum", "f16", (50_000, 16)),
        ("sum", "bf16", (50_000, 16)),
    ):
        label = f"{streaming(op, dtype, shape, axis=0).name}, uniform in [0, 1)"
        yield label, Problem(op, (rng.random(shape).astype(DTYPES[dtype]),), {"axis": (0,)})


def products() -> Cases:
    """Yield products and convolutions of standard normal values."""
    for workload in (
        *(matmul(dtype, (), 128, 1024, 128) for dtype in ("f32", "f16", "bf16")),
        matmul("f32", (), 16, 100_000, 16),
        convolution("conv3d", "f32", (1, 64, 12, 12, 12), 32, 3, padding=1),
        convolution("conv3d_backward", "f32", (2, 16, 24, 24, 24), 16, 3, padding=1),
        convolution("conv_transpose3d", "f32", (1, 64, 8, 8, 8), 32, 4, stride=2, padding=1),
        convolution("conv_transpose3d", "f16", (1, 16, 6, 6, 6), 16, 4, stride=2, padding=1),
        attention("f32", (1, 4, 512, 64), 4, 512, causal=True),
    ):
        yield workload.name, workload.draw()


def activations() -> Cases:
    """Yield each activation over its usual range, and over the tail whose small values that range would hide."""
    for op, low, high in (
        ("gelu", -6, 6),
        ("gelu", -8, -4),
        ("silu", -10, 10),
        ("silu", -80, -20),
        ("softmax", -10, 10),
        ("softmax", 9_990, 10_010),
    ):
        x = np.random.default_rng(3).uniform(low, high, (100, 1000)).astype(np.float32)
        yield f"{op} f32, uniform in [{low}, {high})", Problem(op, (x,), {})


def errors(problem: Problem) -> list[str]:
    """Format each library's error."""
    expected = contest.exact(problem)
    cells = dict.fromkeys(LIBRARIES, report.ABSENT)
    for library, call in contest.build_available(LIBRARIES, problem).items():
        with np.errstate(all="ignore"):  # overflow is what some rows are there to show
            error = contest.relative_error(call(), expected)
        cells[library] = "0" if error == 0 else f"{error:.1e}" if math.isfinite(error) else "NaN or inf"
    return list(cells.values())


def main() -> None:
    """Run the command."""
    args = report.command_line(__doc__).parse_args()
    titles = [report.LIBRARIES[library] for library in LIBRARIES]
    tables = [
        report.table([cases.__name__.capitalize(), *titles], ([label, *errors(problem)] for label, problem in cases()))
        for cases in (norms, sums, products, activations)
    ]
    text = "\n\n".join([report.provenance("benchmarks.commands.accuracy"), _LEGEND, *tables])
    print(text)
    report.publish(args.docs / "accuracy.md", "accuracy", text)


if __name__ == "__main__":
    main()
