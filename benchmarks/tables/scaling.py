"""Each long workload simulated on 8, 16 and 64 cores, from the times of its units on one."""

import fastnorm

from ..harness import contest, report
from ..harness.contest import OURS
from ..harness.simulation import Scaling, simulate_teams
from ..harness.timing import keep_freed_memory, seconds
from ..harness.workloads import FEW_UNITS, WORKLOADS
from .settings import Settings

TEAMS = 8, 16, 64
LONG_CALL = 2e-3  # seconds on one core: a shorter call is not expected to fill a large machine
LEAST_EFFICIENCY, MOST_WORK = {8: 0.8, 16: 0.8, 64: 0.6}, 1.25


def cells(alone: float, threads: int, scaling: Scaling) -> list[str]:
    """Return the critical path with its efficiency, and the total work. A long call's shortfall is in bold."""
    efficiency, work = alone / (threads * scaling.critical_path), scaling.total_work / alone
    figures = [
        (f"{report.duration(scaling.critical_path)}, {efficiency:.0%}", efficiency < LEAST_EFFICIENCY[threads]),
        (f"{work:.2f}x", work > MOST_WORK),
    ]
    return [f"**{text}**" if is_short and alone >= LONG_CALL else text for text, is_short in figures]


def tabulate(settings: Settings) -> str:
    """Simulate the long workloads, or all that the settings name."""
    keep_freed_memory()
    rows = []
    for workload in (each for each in (*WORKLOADS.values(), *FEW_UNITS) if settings.selects(each.name)):
        call = contest.build(OURS, workload.draw())
        with fastnorm.num_threads(1):
            call()
            if not settings.match and seconds(call) < LONG_CALL:
                continue
        report.progress(workload.name)
        results = simulate_teams(call, TEAMS, settings.rounds or 3)
        alone = results[1].total_work
        figures = [cell for threads in TEAMS for cell in cells(alone, threads, results[threads])]
        rows.append([workload.name, report.duration(alone), *figures])
    header = ["Workload", "One core", *(f"{title} on {threads}" for threads in TEAMS for title in ("Path", "Work"))]
    return report.table(header, rows)
