"""ONNX files in our session, beside the graph runtimes."""

from ..harness import contest, report
from ..harness.contest import OURS, PEERS
from ..harness.models import measure
from ..harness.onnx_files import MODELS
from ..harness.pytorch_models import RUNTIMES
from .settings import Settings


def tabulate(settings: Settings) -> str:
    """Check and time the files."""
    libraries, rows = contest.present([OURS, *RUNTIMES]), []
    for model in (each for name, each in MODELS.items() if settings.selects(name)):
        report.progress(model.title)
        times, errors = measure(model, libraries, settings.rounds or 4)
        lead = report.lead_cell(contest.lead(times))
        rows.append([model.title, *report.library_cells(times, libraries), lead, f"{errors[OURS]:.0e}"])
    return report.table(["Model", *(PEERS.get(each, each) for each in libraries), "Lead", "Error"], rows)
