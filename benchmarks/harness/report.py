"""Format results as Markdown, and put them into the pages under docs/."""

import argparse
import importlib.metadata
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

import fastnorm

from .contest import OPTIONAL_PEERS, OURS, PEERS, lead

LIBRARIES = {OURS: OURS, **PEERS}
TITLES = LIBRARIES | OPTIONAL_PEERS
ABSENT = "-"


def command_line(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options of a command that writes into the docs."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    docs = Path(__file__).parents[2] / "docs"
    parser.add_argument("--docs", type=Path, default=docs, metavar="DIR", help="where to write (default: docs)")
    return parser


def selection(parser: argparse.ArgumentParser, given: list[str], known: Iterable[str]) -> list[str]:
    """Return the names given on the command line, or all if there were none."""
    known = list(known)
    if unknown := [name for name in given if name not in known]:
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    return given or known


def progress(message: str) -> None:
    """Print to stderr, so that stdout holds the table alone."""
    print(message, file=sys.stderr, flush=True)


def cpu_name() -> str:
    """Return the CPU's model, with LLVM's name for its generation, which virtual machines often leave out."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return f"{model[1] if model else platform.machine()} ({get_host_cpu_name()})"


def provenance(command: str) -> str:
    """Say which command, CPU and libraries made a table."""
    used = {"numba": "Numba"} | {name: title for name, title in (PEERS | OPTIONAL_PEERS).items() if name in sys.modules}
    versions = ", ".join(f"{title} {importlib.metadata.version(name)}" for name, title in used.items())
    return f"Made by `python -m {command}` on {cpu_name()}, {fastnorm.get_num_threads()} threads, with {versions}."


def duration(seconds: float) -> str:
    """Format a time to about three digits."""
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def duration_cells(times: dict[str, float], libraries: Iterable[str]) -> list[str]:
    """Return each library's time, and then our lead, in bold if it is a loss."""
    ratio = lead(times)
    cells = [duration(times[library]) if library in times else ABSENT for library in libraries]
    return [*cells, f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x**"]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a table whose first column is text and whose others are figures."""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def publish(page: Path, section: str, text: str) -> None:
    """Replace what stands between the section's marker comments, or append it with them if the page has none."""
    start, end = f"<!-- {section}:start -->", f"<!-- {section}:end -->"
    old = page.read_text(encoding="utf-8") if page.exists() else ""
    if start not in old and end not in old:
        old = f"{old}\n{start}{end}\n".lstrip()
    before, _, rest = old.partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} must have {start} and then {end}")
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(f"{before}{start}\n{text}\n{end}{after}", encoding="utf-8")
    progress(f"wrote {page}")
