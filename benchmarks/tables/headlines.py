"""The summaries, the plot and the README's tables. They are read off the full tables, and so follow any one of them."""

import statistics
from pathlib import Path

from ..harness import report
from ..harness.contest import PEERS
from ..harness.plot import draw_leads
from ..harness.workloads import FAMILIES

_METHOD = "Each library's best round counts. A lead is the peer's time over ours, and a loss is in bold."
_WAYS_IN = {"torch-models": "PyTorch", "onnx-models": "ONNX"}
_NOT_PEERS = "Model", "fastnorm", "Lead", "Lead over eager", "Over the fastest", "Error"
_SECONDS = {"µs": 1e-6, "ms": 1e-3, "s": 1.0}


def _machines(text: str) -> str:
    return " and on ".join(report.machines(text))


def _beside_the_fastest(way_in: str, row: dict[str, str]) -> list[str]:
    times = {peer: cell.split() for peer, cell in row.items() if peer not in _NOT_PEERS and cell != report.ABSENT}
    peer = min(times, key=lambda each: float(times[each][0]) * _SECONDS[times[each][1]])
    return [row["Model"], way_in, row["fastnorm"], f"{peer}: {row[peer]}", row.get("Lead") or row["Over the fastest"]]


def _copy_models(page: Path, readme: Path) -> None:
    texts = {way_in: report.published(page, section) for section, way_in in _WAYS_IN.items()}
    rows = [_beside_the_fastest(way_in, row) for way_in, text in texts.items() for row in report.read_table(text)]
    table = report.table(["Model", "Way in", "fastnorm", "Fastest peer", "Lead"], rows)
    report.publish(readme, "models", f"Whole models on {_machines(''.join(texts.values()))}.\n{_METHOD}\n\n{table}")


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
    for target, parts in (page, [caption, table]), (readme, [caption]):
        image = f"![Lead over the fastest peer, by family]({plot.relative_to(target.parent).as_posix()})"
        report.publish(target, "kernels", "\n\n".join([*parts, image]))


def refresh(page: Path, readme: Path) -> None:
    """Rewrite them from what the page holds."""
    _copy_models(page, readme)
    _summarise_kernels(page, readme)
