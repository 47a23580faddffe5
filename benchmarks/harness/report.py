"""Format results as Markdown, and put them into the pages under docs/."""

import argparse
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

import fastnorm

from .contest import OURS, PEERS, lead

LIBRARIES = {OURS: OURS, **PEERS}
ABSENT = "-"

# The titles of the modules whose versions matter. oneDNN comes within PyTorch.
_VERSIONED = {
    "numba": "Numba",
    **PEERS,
    "llama_cpp": "llama-cpp-python",
    "transformers": "transformers",
    "monai": "MONAI",
}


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
    used = {title: sys.modules[name] for name, title in _VERSIONED.items() if name in sys.modules}
    versions = ", ".join(f"{title} {module.__version__.partition('-')[0]}" for title, module in used.items())
    return f"Made by `python -m {command}` on {cpu_name()}, {fastnorm.get_num_threads()} threads, with {versions}."


def machines(text: str) -> list[str]:
    """Return the CPUs and thread counts that the `provenance` lines of a text name."""
    return list(dict.fromkeys(re.findall(r"^Made by `.*` on (.*, \d+ threads), with ", text, re.MULTILINE)))


def duration(seconds: float) -> str:
    """Format a time to about three digits."""
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def lead_cell(ratio: float) -> str:
    """Format a lead, in bold if it is a loss."""
    return f"{ratio:.2f}x" if round(ratio, 2) >= 1 else f"**{ratio:.2f}x**"


def library_cells(times: dict[str, float], libraries: Iterable[str]) -> list[str]:
    """Return each library's time."""
    return [duration(times[library]) if library in times else ABSENT for library in libraries]


def duration_cells(times: dict[str, float], libraries: Iterable[str]) -> list[str]:
    """Return each library's time, and then our lead."""
    return [*library_cells(times, libraries), lead_cell(lead(times))]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a table whose first column is text and whose others are figures."""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def read_table(text: str) -> list[dict[str, str]]:
    """Return the rows of the one `table` in a text, by heading."""
    lines = [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return [dict(zip(lines[0], row, strict=True)) for row in lines[2:]]


def _split(page: Path, section: str) -> tuple[str, str, str]:
    """Cut a page inside the section's marker comments, which it gains at its end if it has none."""
    start, end = f"<!-- {section}:start -->", f"<!-- {section}:end -->"
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    if start not in text and end not in text:
        text = f"{text}\n{start}{end}\n".lstrip()
    before, _, rest = text.partition(start)
    within, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} must have {start} and then {end}")
    return before + start, within, end + after


def published(page: Path, section: str) -> str:
    """Return what stands between the section's markers."""
    return _split(page, section)[1].strip()


def publish(page: Path, section: str, text: str) -> None:
    """Replace what stands between the section's markers."""
    before, _, after = _split(page, section)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(f"{before}\n{text}\n{after}", encoding="utf-8")
    progress(f"wrote {section} in {page}")
