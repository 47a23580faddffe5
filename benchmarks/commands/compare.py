"""Time every workload beside NumPy, PyTorch, ONNX Runtime and JAX, and print the tables.

A run of all families also writes them into docs/performance.md, and the plot into docs/performance.svg. A wrong result
ends the run.
"""

import statistics
from typing import NamedTuple

import fastnorm

from ..harness import contest, report, roofline
from ..harness.contest import OURS, PEERS
from ..harness.plot import draw_leads
from ..harness.problems import Workload
from ..harness.timing import interleave, keep_freed_memory
from ..harness.workloads import FAMILIES

_LEGEND = (
    "Lead is the fastest peer's time over ours, and a loss is in bold. Roofline is the least time for the row's flops "
    "or bytes on this machine, as a share of ours; a kernel that only reads, or skips padded taps, can pass 100%. "
    "A dash means that the peer was not run on that row."
)


class Row(NamedTuple):
    """The measurements of one workload."""

    name: str
    times: dict[str, float]
    least: float

    def cells(self) -> list[str]:
        """Format the row."""
        return [self.name, *report.duration_cells(self.times, report.LIBRARIES), f"{self.least / self.times[OURS]:.0%}"]


def measure(workload: Workload, rounds: int) -> Row:
    """Check and time every library that can run the workload."""
    problem = workload.draw()
    calls = {OURS: contest.build(OURS, problem)} | contest.build_available(PEERS, problem)
    contest.check(calls, problem)
    times = interleave(calls, rounds)
    report.progress(f"{contest.lead(times):6.2f}x  {workload.name}")
    return Row(workload.name, times, roofline.least_seconds(workload, problem, calls[OURS](), roofline.peak_flops()))


def summary(leads: dict[str, list[float]]) -> str:
    """Tabulate the leads of each family."""
    rows = [
        [
            family,
            *(f"{statistic(values):.2f}x" for statistic in (statistics.geometric_mean, min, max)),
            f"{sum(value < 1 for value in values)} of {len(values)}",
        ]
        for family, values in leads.items()
    ]
    return report.table(["Family", "Lead (geometric mean)", "Worst", "Best", "Rows lost"], rows)


def main() -> None:
    """Run the command."""
    parser = report.command_line(__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--rounds", type=int, default=8, help="turns of each library, of which its best counts")
    args = parser.parse_args()
    families = report.selection(parser, args.families, FAMILIES)
    try:
        for peer in PEERS:
            contest.contender(peer)
    except NotImplementedError as error:
        parser.error(f"a lead means little without every peer, and {error}: install the `bench` extra")

    keep_freed_memory()
    results = {family: [measure(workload, args.rounds) for workload in FAMILIES[family]] for family in families}
    leads = {family: [contest.lead(row.times) for row in rows] for family, rows in results.items()}
    sections = [report.provenance("benchmarks.commands.compare"), summary(leads), _LEGEND]
    for family, rows in results.items():
        sections.append(report.table([family, *report.LIBRARIES.values(), "Lead", "Roofline"], map(Row.cells, rows)))
    text = "\n\n".join(sections)
    print(text)
    if not args.families:
        report.publish(args.docs / "performance.md", "comparison", text)
        draw_leads(leads, f"{report.cpu_name()}, {fastnorm.get_num_threads()} threads", args.docs / "performance.svg")


if __name__ == "__main__":
    main()
