"""Simulate each workload on 8, 16 and 64 cores, from the times of its units on one. Rewrites docs/performance.md."""

from ..harness import contest, report
from ..harness.contest import OURS
from ..harness.simulation import Scaling, simulate_teams
from ..harness.timing import keep_freed_memory
from ..harness.workloads import FAMILIES, FEW_UNITS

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


def main() -> None:
    """Run the command."""
    families = FAMILIES | {"few-units": FEW_UNITS}
    parser = report.command_line(__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"print all their rows: {', '.join(families)}")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each team, of which its best counts")
    args = parser.parse_args()

    keep_freed_memory()
    rows = []
    for workload in (each for name in report.selection(parser, args.families, families) for each in families[name]):
        report.progress(workload.name)
        results = simulate_teams(contest.build(OURS, workload.draw()), TEAMS, args.rounds)
        alone = results[1].total_work
        if args.families or alone >= LONG_CALL:
            figures = [cell for threads in TEAMS for cell in cells(alone, threads, results[threads])]
            rows.append([workload.name, report.duration(alone), *figures])
    header = ["Workload", "One core", *(f"{title} on {threads}" for threads in TEAMS for title in ("Path", "Work"))]
    text = f"{report.provenance('benchmarks.commands.scaling')}\n\n{report.table(header, rows)}"
    print(text)
    if not args.families:
        report.publish(args.docs / "performance.md", "scaling", text)


if __name__ == "__main__":
    main()
