"""Whole programs simulated on 8, 16 and 64 cores, from the times of their units on one."""

from ..harness import contest, report
from ..harness.simulation import JOIN_SECONDS, simulate_teams
from .scaling import TEAMS
from .settings import Settings

_PROGRAMS = {
    "MiniLM, 1 x 13 tokens": ("minilm", 1, 13),
    "MiniLM, 16 x 64 tokens": ("minilm", 16, 64),
    "ResNet-50, 1 image": ("resnet", 1),
    "ResNet-50, 8 images": ("resnet", 8),
    "SmolLM2-135M in q4_0, one step after 256 tokens": ("decoding_step", 256),
}
_SHOWN = 16  # the team whose launches are counted


def tabulate(settings: Settings) -> str:
    """Simulate the programs."""
    tasks, rows = contest.optional("..contenders.torch_tasks"), []
    for title, (job, *arguments) in _PROGRAMS.items():
        if settings.selects(title):
            report.progress(title)
            task = getattr(tasks, job)(*arguments)
            results = simulate_teams(task.entry(task.with_fastnorm()).call, TEAMS, settings.rounds or 2, repeats=3)
            alone, shown = results[1].total_work, results[_SHOWN]
            paths = [(results[threads].critical_path, threads) for threads in TEAMS]
            cells = [f"{report.duration(path)}, {alone / (threads * path):.0%}" for path, threads in paths]
            joins = (shown.launches - shown.lone_launches) * JOIN_SECONDS / shown.critical_path
            rows.append(
                [title, report.duration(alone), *cells, f"{shown.lone_launches} of {shown.launches}", f"{joins:.0%}"]
            )
    header = ["Program", "One core", *(f"Path on {threads}" for threads in TEAMS)]
    return report.table([*header, f"Lone launches on {_SHOWN}", f"Joins on {_SHOWN}"], rows)
