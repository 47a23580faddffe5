"""A family's workloads beside every peer that can run them, and beside the roofline."""

from typing import NamedTuple

from ..harness import contest, report
from ..harness.contest import KERNEL_PEERS, OURS
from ..harness.problems import Workload
from ..harness.roofline import Roofline, Share
from ..harness.timing import interleave, keep_freed_memory
from ..harness.workloads import FAMILIES
from .settings import Settings


class _Row(NamedTuple):
    name: str
    times: dict[str, float]
    share: Share

    def cells(self, libraries: list[str]) -> list[str]:
        return [self.name, *report.duration_cells(self.times, libraries), str(self.share)]


def _measure(workload: Workload, peers: list[str], rounds: int) -> _Row:
    problem = workload.draw()
    calls = {OURS: contest.build(OURS, problem)} | contest.build_available(peers, problem)
    contest.check(calls, problem)
    roofline = Roofline(workload, problem, calls[OURS]())
    times = interleave(roofline.probes | calls, rounds)  # the probes come right before us
    row = _Row(workload.name, {library: times[library] for library in calls}, roofline.share(times))
    report.progress(f"{contest.lead(row.times):6.2f}x  {workload.name}")
    return row


def tabulate(family: str, settings: Settings) -> str:
    """Check and time the family's workloads."""
    workloads = [workload for workload in FAMILIES[family] if settings.selects(workload.name)]
    peers = contest.present(KERNEL_PEERS if workloads else [])
    for peer in peers:
        contest.contender(peer)  # a lead would mean little without it
    keep_freed_memory()
    rows = [_measure(workload, peers, settings.rounds or 5) for workload in workloads]
    libraries = [library for library in (OURS, *peers) if any(library in row.times for row in rows)]
    header = ["Workload", *(report.LIBRARIES[library] for library in libraries), "Lead", "Roofline"]
    return report.table(header, (row.cells(libraries) for row in rows))
