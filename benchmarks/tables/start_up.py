"""Start-up and sharing the machine, as the asv suites measure them."""

from collections.abc import Callable, Iterable
from typing import Any

from ..bench_programs import InsidePyTorch, NewShapes
from ..bench_runtime import Callers, Idle, Neighbour, Start
from ..harness import report
from .settings import Settings


def _ratios(suite: Any, track: str, cases: Iterable[str] = ()) -> str:
    """Give the range over these cases of an asv suite, by default all."""
    values = []
    for case in cases or suite.params[0]:
        if hasattr(suite, "setup"):
            suite.setup(case)
        values.append(getattr(suite, track)(case))
    return " to ".join(dict.fromkeys(f"{value:.2f}" for value in (min(values), max(values))))


_FIGURES: dict[str, Callable[[], str]] = {
    "From starting Python to a result each of `layer_norm`, `matmul`, `conv_transpose3d` and `dropout_backward`, with "
    "an empty cache": lambda: f"{Start().track_cold():.1f} s",
    "The same with a filled cache": lambda: f"{Start().track_warm():.1f} s",
    "Time of calls on new shapes, over that on known ones": lambda: _ratios(NewShapes(), "track_first_sight"),
    "Time of calls from eight Python threads, over that from one": lambda: _ratios(Callers(), "track_eight"),
    "CPU that idle workers use": lambda: f"{Idle().track_cpu():.2f} cores",
    "Time in turns with NumPy's BLAS, over the sum of the times apart": lambda: _ratios(
        Neighbour(), "track_alternating", ["numpy"]
    ),
    "The same with PyTorch, for the array functions": lambda: _ratios(Neighbour(), "track_alternating", ["torch"]),
    "The same with PyTorch, for `fastnorm.torch`": lambda: _ratios(InsidePyTorch(), "track_alternating"),
}


def tabulate(settings: Settings) -> str:
    """Measure each figure once."""
    rows = [[title, measure()] for title, measure in _FIGURES.items() if settings.selects(title)]
    return report.table(["Figure", "Measured"], rows)
