"""Sweep float32 `matmul` over consecutive sizes beside NumPy, and list the sizes at which its speed dips."""

import argparse
import math
from collections.abc import Iterator

from ..harness import contest, report
from ..harness.contest import OURS
from ..harness.problems import Workload, matmul
from ..harness.timing import keep_freed_memory, seconds, settle

LIBRARIES = (OURS, "numpy")
SERIES = {
    "rows": [matmul("f32", (), rows, 576, 1536) for rows in range(1, 65)],
    "rows-transposed": [matmul("f32", (), rows, 576, 1536, "NT") for rows in range(1, 65)],
    "squares": [matmul("f32", (), n, n, n) for n in (*range(2, 301), 511, 512, 513, 1023, 1024, 1025)],
}

LEAST_LEAD = 0.9
# Below this time of NumPy's the cost is that of the call itself, where C has an edge on Python.
CALL_OVERHEAD, LEAST_LEAD_ON_OVERHEAD = 3e-6, 0.7
CLIFF = 1.3
# The libraries take turns by groups of sizes: waiting for BLAS to stop spinning after each size would take minutes.
GROUP = 16


def measure(group: list[Workload], rounds: int) -> list[dict[str, float]]:
    """Return the best time of both libraries on each workload."""
    problems = [workload.draw() for workload in group]
    calls = [contest.build_available(LIBRARIES, problem) for problem in problems]
    for call, problem in zip(calls, problems, strict=True):
        contest.check(call, problem)
    times = [dict.fromkeys(LIBRARIES, math.inf) for _ in group]
    for library in LIBRARIES * rounds:
        settle()
        for call, best in zip(calls, times, strict=True):
            best[library] = min(best[library], seconds(call[library], duration=0.005))
    return times


def dips(series: list[Workload], times: list[dict[str, float]], i: int) -> Iterator[str]:
    """Name the ways in which size `i` of the series is slow."""
    ours = times[i][OURS]
    if contest.lead(times[i]) < (LEAST_LEAD if times[i]["numpy"] >= CALL_OVERHEAD else LEAST_LEAD_ON_OVERHEAD):
        yield "behind NumPy"
    if i > 0 and ours / series[i].flops > CLIFF * times[i - 1][OURS] / series[i - 1].flops:
        yield "slower per flop than the size before"
    if i + 1 < len(series) and ours > CLIFF * times[i + 1][OURS]:
        yield "slower than the next size"


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", nargs="*", metavar="SERIES", help=", ".join(SERIES))
    parser.add_argument("--rounds", type=int, default=3, help="turns of each library, of which its best counts")
    parser.add_argument("--all", action="store_true", help="list every size, not only the dips")
    args = parser.parse_args()

    keep_freed_memory()
    print(report.provenance("benchmarks.commands.sweep"))
    for name in report.selection(parser, args.series, SERIES):
        series = SERIES[name]
        times = [row for i in range(0, len(series), GROUP) for row in measure(series[i : i + GROUP], args.rounds)]
        found = [", ".join(dips(series, times, i)) for i in range(len(series))]
        print(f"\n{name}: dips at {sum(map(bool, found))} of {len(series)} sizes", flush=True)
        rows = [
            [workload.size, *report.duration_cells(row, LIBRARIES), f"{workload.flops / row[OURS] / 1e9:.1f}", dip]
            for workload, row, dip in zip(series, times, found, strict=True)
            if dip or args.all
        ]
        if rows:
            print("\n" + report.table(["Size", OURS, "NumPy", "Lead", "GFLOP/s", "Dip"], rows), flush=True)


if __name__ == "__main__":
    main()
