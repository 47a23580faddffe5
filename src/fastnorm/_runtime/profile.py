"""`fastnorm.profile`."""

import collections
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from fastnorm._runtime import observing
from fastnorm._runtime.observing import Event, Work

_MOST_ROWS = 20  # of a table; the rest are summed
_WIDEST_NAME = 72
_PRODUCT = re.compile("linear|matmul|conv|attention")


def _row(name: str, events: list[Event], total: int, width: int) -> str:
    duration = max(sum(each.duration for each in events), 1)
    flops, nbytes = sum(each.work.flops for each in events), sum(each.work.nbytes for each in events)
    # Below two operations a byte, even a product is bound by memory.
    rate = f"{flops / duration:.1f} GFLOP/s" if flops > 2 * nbytes else f"{nbytes / duration:.1f} GB/s   "
    if not flops and all(_PRODUCT.search(each.work.operation) for each in events):
        rate = ""  # its operations are not counted, and its bytes would make it look slow
    name = name if len(name) <= width else f"...{name[3 - width :]}"
    return f"{name:<{width}}{len(events):>8}{duration / 1e6:>11.3f} ms{duration / total:>8.1%}{rate:>17}".rstrip()


def _table(title: str, events: list[Event], name_of: Callable[[Work], str], total: int) -> Iterator[str]:
    groups = collections.defaultdict(list)
    for event in events:
        groups[name_of(event.work)].append(event)
    rows = sorted(groups.items(), key=lambda item: -sum(each.duration for each in item[1]))
    if len(rows) > _MOST_ROWS:
        rest = rows[_MOST_ROWS - 1 :]
        rows[_MOST_ROWS - 1 :] = [(f"{len(rest)} others", [event for _, own in rest for event in own])]
    width = min(max(len(name) for name in (title, *dict(rows))), _WIDEST_NAME)
    yield f"\n{title:<{width}}{'calls':>8}{'time':>14}{'share':>8}{'rate':>14}"
    yield from (_row(name, own, total, width) for name, own in rows)


def _layer_name(work: Work) -> str:
    name = re.sub(r"(?<=[./_])\d+\b", "*", work.layer)
    return name if name.endswith(f": {work.operation}") else f"{name} ({work.operation})"


class Profile:
    """Where the time went within a ``with fastnorm.profile()`` block. Printing it gives tables by operation and layer.

    Numbered layers, such as ``layers.0.mlp`` and ``layers.1.mlp``, share a row. The trace has each by itself. A
    profile that is entered again adds to what it holds.
    """

    __module__ = "fastnorm"

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._start = self._entered = self._elapsed = 0

    def __enter__(self) -> Self:
        observing.listen(self._events)
        self._entered = time.perf_counter_ns()
        self._start = self._start or self._entered
        return self

    def __exit__(self, *_: object) -> None:
        self._elapsed, self._entered = self._so_far(), 0
        observing.stop_listening(self._events)

    def _so_far(self) -> int:
        return self._elapsed + (time.perf_counter_ns() - self._entered if self._entered else 0)

    def __repr__(self) -> str:  # so that a notebook shows the tables too
        events, elapsed = self._events.copy(), self._so_far()
        if not events:
            return "No kernel of fastnorm ran."
        total, layers = max(sum(each.duration for each in events), 1), [each for each in events if each.work.layer]
        lines = [f"The kernels took {total / 1e6:.3f} ms of the block's {elapsed / 1e6:.3f} ms."]
        lines += _table("operation", events, lambda work: work.operation, total)
        if layers:
            lines += _table("layer", layers, _layer_name, total)
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace in Chrome's format, which Perfetto opens.

        Parameters
        ----------
        path : str or path
        """
        process, spans = os.getpid(), []
        for work, start, duration, thread in self._events.copy():
            times = {"ts": (start - self._start) / 1e3, "dur": duration / 1e3, "pid": process, "tid": thread}
            details = {"layer": work.layer, "flops": work.flops, "bytes": work.nbytes}
            spans.append({"name": work.operation, "cat": "fastnorm", "ph": "X", **times, "args": details})
        Path(path).write_text(json.dumps({"traceEvents": spans, "displayTimeUnit": "ms"}), encoding="utf-8")


def profile() -> Profile:
    """Time the kernels within a ``with`` block: array calls, sessions and optimised models, on every thread.

    Returns
    -------
    Profile

    Examples
    --------
    >>> with fn.profile() as profile:
    ...     y = fn.silu(np.ones(8, np.float32))
    >>> "silu" in str(profile)
    True
    """
    return Profile()
