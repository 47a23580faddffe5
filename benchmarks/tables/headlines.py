"""The summaries, the plot and the README's tables. They are read off the full tables, and so follow any one of them."""

import statistics
from pathlib import Path

from ..harness import report
from ..harness.contest import PEERS
from ..harness.plot import draw_leads
from ..harness.workloads import FAMILIES

_METHOD = "Each library's best round counts. A lead is the peer's time over ours, and a loss is in bold."
# For each table of models: what it shows, and the columns that the README leaves out.
_MODELS = {
    "torch-models": (
        "PyTorch models in float32, with `fastnorm.torch.optimize`, or `convert` for training,",
        {"Error"},
    ),
    "numpy-models": (
        "Models written in NumPy with fastnorm, each time with the format of its weights,",
        {"Other peers", "Our error", "Fastest peer's error"},
    ),
}


def _machines(text: str) -> str:
    return " and on ".join(report.machines(text))


def _copy_models(page: Path, readme: Path) -> None:
    for section, (subject, left_out) in _MODELS.items():
        text = report.published(page, section)
        if rows := report.read_table(text):
            header = [heading for heading in rows[0] if heading not in left_out]
            table = report.table(header, ([row[heading] for heading in header] for row in rows))
            report.publish(readme, section, f"{subject} on {_machines(text)}.\n{_METHOD}\n\n{table}")


def _summary_row(family: str, leads: list[float]) -> list[str]:
    figures = (report.lead_cell(statistic(leads)) for statistic in (statistics.geometric_mean, min, max))
    return [family, *figures, f"{sum(lead < 1 for lead in leads)} of {len(leads)}"]


def _summarise_kernels(page: Path, readme: Path) -> None:
    texts = {family: text for family in FAMILIES if (text := report.published(page, family))}
    if not texts:
        return
    tables = {family: report.read_table(text) for family, text in texts.items()}
    leads = {family: [float(row["Lead"].strip("*x")) for row in rows] for family, rows in tables.items()}
    peers = ", ".join(title for title in PEERS.values() if any(title in rows[0] for rows in tables.values()))
    machines, plot = _machines("\n".join(texts.values())), page.with_suffix(".svg")
    draw_leads(leads, machines, plot)
    header = ["Family", "Lead (geometric mean)", "Worst", "Best", "Rows lost"]
    table = report.table(header, map(_summary_row, leads, leads.values()))
    caption = f"Single operations on {machines}, each beside the fastest peer that runs it\n({peers})."
    for target in (page, readme):
        image = f"![Lead over the fastest peer, by family]({plot.relative_to(target.parent).as_posix()})"
        report.publish(target, "kernels", f"{caption}\n\n{table}\n\n{image}")


def refresh(page: Path, readme: Path) -> None:
    """Rewrite them from what the page holds."""
    _copy_models(page, readme)
    _summarise_kernels(page, readme)
