"""The example models beside their peers, each with the format of its weights and its error."""

from ..harness import contest, report
from ..harness.contest import OURS, PEERS
from ..harness.example_models import MODELS
from ..harness.models import Model, measure
from ..harness.report import ABSENT
from ..harness.timing import keep_freed_memory
from .settings import Settings

HEADER = ["Model", OURS, "Fastest peer", "Lead", "Other peers", "Our error", "Fastest peer's error"]


def _row(model: Model, rounds: int) -> list[str]:
    report.progress(f"{model.title}, {model.precisions[OURS]}")
    times, errors = measure(model, contest.present(model.precisions), rounds)

    def described(library: str) -> str:
        figure = f"{model.precisions[library]}: {report.duration(times[library])}"
        return figure if library == OURS else f"{PEERS[library]}, {figure}"

    def error(library: str) -> str:
        return "reference" if library == model.reference else f"{errors[library]:.0e}"

    peers = sorted((library for library in times if library != OURS), key=times.__getitem__)
    if not peers:
        return [model.title, described(OURS), ABSENT, ABSENT, ABSENT, error(OURS), ABSENT]
    lead, others = report.lead_cell(contest.lead(times)), "; ".join(map(described, peers[1:])) or ABSENT
    return [model.title, described(OURS), described(peers[0]), lead, others, error(OURS), error(peers[0])]


def tabulate(settings: Settings) -> str:
    """Check and time the models."""
    keep_freed_memory()
    rows = [_row(model, settings.rounds or 4) for name, model in MODELS.items() if settings.selects(name)]
    return report.table(HEADER, rows)
