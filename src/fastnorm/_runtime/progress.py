"""Telling the user of a long wait for the compiler: on a terminal in one line, and elsewhere through `logging`."""

import contextlib
import logging
import sys
import time

_PATIENCE = 2.0  # seconds
_PAUSE = 2.0  # without compiling, after which a new wait begins
_LOG_INTERVAL = 10.0

log = logging.getLogger("fastnorm")


def _write_to_terminal(text: str) -> bool:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # no stream, or a closed one
        if sys.stderr.isatty():
            sys.stderr.write(text)
            sys.stderr.flush()
            return True
    return False


class Progress:
    def __init__(self) -> None:
        self._start = self._latest = self._logged = -float("inf")
        self._count = self._width = 0

    def begin(self) -> None:
        """A kernel is missing."""
        if (now := time.monotonic()) - self._latest > _PAUSE:
            self._start, self._count, self._logged = now, 0, -float("inf")
        self._count += 1
        self.show()

    def show(self) -> None:
        self._latest = now = time.monotonic()
        if now - self._start < _PATIENCE:
            return
        text = f"compiling kernels for this CPU ({self._count} so far, {now - self._start:.0f} s)"
        if _write_to_terminal("\r" + (line := f"fastnorm: {text}".ljust(self._width))):
            self._width = len(line)
        elif now - self._logged > _LOG_INTERVAL:
            self._logged = now
            log.info(text)

    def hide(self) -> None:
        if self._width:
            _write_to_terminal(f"\r{' ' * self._width}\r")
            self._width = 0
