"""How many threads a call may use, and whose they are."""

import contextlib
import functools
import math
import operator
import os
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from threading import get_ident, local
from typing import Any, TypeVar

from fastnorm._runtime.quota import container_quota
from fastnorm._runtime.topology import usable_cores

MAX_THREADS = 512
_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Team:
    """The threads that a call may use. Its identity is part of a program's key."""

    threads: int
    is_chosen: bool = True  # by a setting of fastnorm's own, which also limits a borrowed team
    openmp: int = 0  # the runtime to borrow them from, or 0 for the pool
    is_rehearsal: bool = False  # calls are planned for the team, but run on the caller's thread


_team = functools.cache(Team)


_CORES = math.ceil(min(usable_cores(), container_quota()))


def _default_team() -> Team:
    count, is_chosen = _CORES, False
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "FASTNORM_NUM_THREADS"):
        text = os.environ.get(name, "").split(",")[0].strip()  # OpenMP lists one count for each level of nesting
        if text.isdecimal() and int(text) > 0:
            count, is_chosen = int(text), name.startswith("FASTNORM")
        elif text and name.startswith("FASTNORM"):
            warnings.warn(f"{name} is {text!r}, expected a positive integer: ignored", RuntimeWarning, stacklevel=2)
    return _team(min(count, MAX_THREADS), is_chosen, 0)


class _Process:
    team = _default_team()


@dataclass(slots=True)
class _Block:
    """A `num_threads` block. It names its thread, because a context may be copied to another."""

    team: Team
    thread: int | None  # None once it has ended, which need not be in order, nor in the context where it began
    outer: "_Block | None"


_innermost: ContextVar[_Block | None] = ContextVar("fastnorm.num_threads", default=None)


class _Loan(local):
    """The team of one call from an adapter. Setting this costs a third of what a context variable does."""

    team: Team | None = None


_loan = _Loan()


def current_team() -> Team:
    if team := _loan.team:
        return team
    block = _innermost.get()
    while block is not None:
        if block.thread == get_ident():
            return block.team
        block = block.outer
    return _Process.team


def compiler_threads() -> int:
    team = current_team()
    return min((_Process.team if team.is_rehearsal else team).threads, _CORES)


def borrower(openmp: Callable[[], int], count: Callable[[], int]) -> Callable[..., Any]:
    """Return `call(function, ...)`, which uses another library's count of threads, and its OpenMP runtime if any."""

    @functools.cache
    def borrowed(own: Team, threads: int) -> Team:
        return _team(min(threads, own.threads if own.is_chosen else MAX_THREADS), True, openmp())

    def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        outer = _loan.team
        try:
            _loan.team = borrowed(current_team(), count())
            return function(*arguments, **keywords)
        finally:
            _loan.team = outer

    return call


def on_team(team: Team, function: Callable[..., _Result], /, *arguments: Any, **keywords: Any) -> _Result:
    token = _innermost.set(_Block(team, get_ident(), None))
    try:
        return function(*arguments, **keywords)
    finally:
        _innermost.reset(token)


def _checked(n: int) -> int:
    try:
        count = operator.index(n)
    except TypeError:
        count = None
    if count is None or isinstance(n, bool):
        raise TypeError(f"n is {n!r}, expected an integer number of threads")
    if count < 1:
        raise ValueError(f"n is {count}, expected at least 1 thread")
    return min(count, MAX_THREADS)


def team_of(n: int) -> Team:
    return _team(_checked(n), True, 0)


def get_num_threads() -> int:
    """Return the most threads that a call from here uses.

    The default is the physical cores of the CPU affinity, within the container's quota. ``OMP_NUM_THREADS``,
    ``NUMBA_NUM_THREADS`` and ``FASTNORM_NUM_THREADS`` override it, the last one winning.

    Returns
    -------
    int

    Examples
    --------
    >>> fn.get_num_threads() >= 1
    True
    """
    return current_team().threads


def set_num_threads(n: int) -> None:
    """Set the most threads that a call uses, for the whole process. Results do not depend on it.

    Parameters
    ----------
    n : int
        At least 1; more than 512 counts as 512. A `num_threads` block overrides it.

    Examples
    --------
    >>> before = fn.get_num_threads()
    >>> fn.set_num_threads(1)
    >>> fn.get_num_threads()
    1
    >>> fn.set_num_threads(before)
    """
    _Process.team = team_of(n)


def num_threads(n: int) -> contextlib.AbstractContextManager[None]:
    """Set the most threads that a call uses, within a ``with`` block.

    It holds for the calling thread alone. Under asyncio, it holds for the calling task and for those that it starts
    within the block, until the block ends.

    Parameters
    ----------
    n : int
        At least 1.

    Returns
    -------
    context manager

    Examples
    --------
    >>> with fn.num_threads(3):
    ...     fn.get_num_threads()
    3
    """
    return _override(_checked(n))


@contextlib.contextmanager
def _override(n: int) -> Iterator[None]:
    block = _Block(_team(n, True, 0), get_ident(), _innermost.get())
    try:
        _innermost.set(block)
        yield
    finally:
        block.thread = None
        still_open = _innermost.get()
        while still_open is not None and still_open.thread is None:
            still_open = still_open.outer
        _innermost.set(still_open)
