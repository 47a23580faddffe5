"""PyTorch models with fastnorm's one line, beside the other ways to run them. The allocator is left as it is."""

from ..harness import contest, report
from ..harness.contest import OURS, PEERS
from ..harness.models import Model, measure
from ..harness.pytorch_models import COMPILED, EAGER, MODELS, RUNTIMES
from .settings import Settings

_TITLES = {OURS: OURS, EAGER: "Eager", COMPILED: "`torch.compile`"} | {name: PEERS[name] for name in RUNTIMES}


def _row(model: Model, libraries: list[str], rounds: int) -> list[str]:
    report.progress(model.title)
    times, errors = measure(model, [library for library in libraries if library in model.precisions], rounds)
    leads = times[EAGER] / times[OURS], contest.lead(times)
    return [model.title, *report.library_cells(times, libraries), *map(report.lead_cell, leads), f"{errors[OURS]:.0e}"]


def tabulate(settings: Settings) -> str:
    """Check and time the models."""
    libraries = contest.present(library for library in _TITLES if library != COMPILED or settings.torch_compile)
    rows = [_row(model, libraries, settings.rounds or 4) for name, model in MODELS.items() if settings.selects(name)]
    header = ["Model", *(_TITLES[library] for library in libraries), "Lead over eager", "Over the fastest", "Error"]
    return report.table(header, rows)
