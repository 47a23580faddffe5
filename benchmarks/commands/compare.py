"""Measure fastnorm beside its peers, and write the tables of docs/performance.md and of the README.

A table is written as soon as it is complete. One that meets a wrong result, or lacks a model or a peer that is not
optional, stays as it was.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..harness import report
from ..harness.workloads import FAMILIES
from ..tables import (
    headlines,
    kernels,
    numpy_models,
    onnx_models,
    padding,
    program_scaling,
    scaling,
    start_up,
    torch_models,
)
from ..tables.settings import Settings

TABLES: dict[str, Callable[[Settings], str]] = {
    "torch-models": torch_models.tabulate,
    "onnx-models": onnx_models.tabulate,
    "padding": padding.tabulate,
    "numpy-models": numpy_models.tabulate,
    **{family: partial(kernels.tabulate, family) for family in FAMILIES},
    "scaling": scaling.tabulate,
    "program-scaling": program_scaling.tabulate,
    "start-up": start_up.tabulate,
}
GROUPS = {"kernels": list(FAMILIES), "headlines": []}


def _make(name: str, settings: Settings, page: Path) -> None:
    try:
        table = TABLES[name](settings)
    except NotImplementedError as lack:
        sys.exit(f"{name}: {lack}")
    if not report.read_table(table):
        report.progress(f"{name} has no row that matches {settings.match!r}")
        return
    text = f"{report.provenance(f'benchmarks.commands.compare {name}')}\n\n{table}"
    print(f"{text}\n", flush=True)
    if not settings.match:
        report.publish(page, name, text)


def _make_apart(name: str, settings: Settings, page: Path) -> bool:
    """Use a new process, so that a table meets no other's threads, memory or settings. Return whether it succeeded."""
    process, start = (
        multiprocessing.get_context("spawn").Process(target=_make, args=(name, settings, page)),
        time.time(),
    )
    process.start()
    process.join()
    report.progress(f"{name} took {time.time() - start:.0f} s")
    return process.exitcode == 0


def main() -> None:
    """Run the command."""
    parser = report.command_line(__doc__)
    choices = f"{', '.join(TABLES)}; kernels for every family; headlines to rewrite only the summaries (default: all)"
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=choices)
    parser.add_argument("--rounds", type=int, help="turns of each library, of which its best counts")
    parser.add_argument("--match", default="", metavar="TEXT", help="print the rows named so, and write nothing")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    chosen = report.selection(parser, args.tables or list(TABLES), TABLES | GROUPS)
    settings, page = Settings(args.rounds, args.match, not args.no_compile), args.docs / "performance.md"

    names = dict.fromkeys(table for each in chosen for table in GROUPS.get(each, [each]))
    failed = [name for name in names if not _make_apart(name, settings, page)]
    if not args.match:
        headlines.refresh(page, args.docs.parent / "README.md")
    if failed:
        sys.exit(f"not made: {', '.join(failed)}")


if __name__ == "__main__":
    main()
