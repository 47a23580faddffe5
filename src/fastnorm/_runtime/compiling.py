"""The queue of what is to be compiled. Helper threads work on it while the caller makes more IR, and then it joins in.

They live only while there is work, and take none of our locks. Whoever calls this module holds the compiler's.
"""

import collections
import contextlib
import threading
from collections.abc import Callable

_MOST_HELPERS = 8  # one thread makes the IR, and cannot feed more
_TICK = 0.25  # seconds


class Task:
    def __init__(self, work: Callable[[], bytes]) -> None:
        self._work: Callable[[], bytes] | None = work
        self.outcome: bytes | BaseException = b""
        self.done = threading.Event()

    def run(self) -> None:
        work, self._work = self._work, None
        assert work
        try:
            self.outcome = work()
        except BaseException as error:  # for the thread that waits to raise
            self.outcome = error
        self.done.set()


_queue: collections.deque[Task] = collections.deque()
_helpers: list[threading.Thread] = []


def _run_next() -> bool:
    try:
        task = _queue.popleft()
    except IndexError:
        return False
    task.run()
    return True


def _help() -> None:
    while threading.main_thread().is_alive() and _run_next():  # an exit waits for one task at most
        pass


def submit(work: Callable[[], bytes], threads: int) -> Task:
    """`threads` counts the caller's."""
    _queue.append(task := Task(work))
    _helpers[:] = [each for each in _helpers if each.is_alive()]
    if len(_helpers) < min(threads - 1, _MOST_HELPERS):
        with contextlib.suppress(RuntimeError):  # the system allows no more, or Python is ending
            (helper := threading.Thread(target=_help, name="fastnorm compiler", daemon=False)).start()
            _helpers.append(helper)
    return task


def wait(task: Task, tick: Callable[[], None]) -> None:
    while not task.done.is_set():
        if not _run_next():
            task.done.wait(_TICK)
        tick()


def join_helpers() -> None:
    """Take what is queued away from them meanwhile, so that this waits for one task at most."""
    held = []
    with contextlib.suppress(IndexError):
        while True:
            held.append(_queue.popleft())
    try:
        while _helpers:
            _helpers[-1].join()
            _helpers.pop()
    finally:
        _queue.extend(held)
