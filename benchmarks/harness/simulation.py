"""How a call would scale: plan it for a large team, time its grains on one core, and schedule them as the pool does.

This leaves out memory bandwidth, and the traffic between the cores' caches.
"""

import ctypes
import heapq
import time
from typing import Any, NamedTuple
from unittest import mock

import numba
import numpy as np

import fastnorm
from fastnorm._graph.executable import Executable
from fastnorm._plan import recipes
from fastnorm._plan.plan import Plan
from fastnorm._plan.size import value_of
from fastnorm._runtime import machine
from fastnorm._runtime.board import JOB, Launch
from fastnorm._runtime.threads import Team

from .timing import Call

JOIN_SECONDS = 1e-6  # assumed for waking and joining the team of one launch

_Kernel = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * 5)
_CLOCK = time.CLOCK_MONOTONIC


class Scaling(NamedTuple):
    """The times are in seconds."""

    critical_path: float
    total_work: float
    launches: int
    lone_launches: int  # which stay on one thread


@numba.njit
def _time_grains(clock: int, kernel: int, job: int, bases: int, units: int, grain: int, scratch: int) -> np.ndarray:
    stamps = np.zeros((-(-units // grain) + 1, 2), np.int64)
    machine.call(clock, _CLOCK, stamps.ctypes.data)
    for index, start in enumerate(range(0, units, grain)):
        machine.call(kernel, job, bases, start, min(start + grain, units), scratch)
        machine.call(clock, _CLOCK, stamps[index + 1].ctypes.data)
    return np.diff((stamps[:, 0] - stamps[0, 0]) + stamps[:, 1] * 1e-9)


class _TimedLaunch:
    """Stands in for a launch's kernel, and keeps the best time of each grain."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.seconds, self._entry = launch, np.array(np.inf), _Kernel(self._run)
        self.address = ctypes.cast(self._entry, ctypes.c_void_p).value

    def _run(self, job: int, bases: int, start: int, stop: int, scratch: int) -> int:
        clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value
        seconds = _time_grains(clock, self.launch.kernel, job, bases, stop, self.launch.grain, scratch)
        self.seconds = np.minimum(self.seconds, seconds)
        return 0

    def makespan(self) -> float:
        """Each thread works through its own stretch, and then through the next that has any grain left."""
        team, count = self.launch.threads, len(self.seconds)
        stretches = [list(self.seconds[count * i // team : count * (i + 1) // team]) for i in range(team)]
        free = [(0.0, thread) for thread in range(team)]
        for _ in range(count):
            now, thread = heapq.heappop(free)
            victim = next(filter(None, stretches[thread:] + stretches[:thread]))
            heapq.heappush(free, (now + victim.pop(0), thread))
        return max(free)[0] + JOIN_SECONDS * (team > 1)


def timed_launches(call: Call, threads: int, repeats: int = 5) -> list[_TimedLaunch]:
    """Make the call as planned for this team, but on the calling thread."""

    def intercept(self: Plan, *arguments: Any) -> list[int]:
        words = assemble(self, *arguments)
        at = len(words) - sum(map(len, self._launches))
        while at < len(words):
            launches.append(_TimedLaunch(launch := Launch(*map(value_of, words[at : at + JOB]))))
            words[at : at + JOB] = launch._replace(kernel=launches[-1].address, threads=1)
            at += launch.words
        return words

    launches: list[_TimedLaunch] = []
    assemble = Plan.assemble
    team, program = Team(threads), Executable.program  # a graph keeps the programs of a new team apart
    for_graphs = mock.patch.object(Executable, "program", lambda self, description, _: program(self, description, team))
    recipes.forget()
    try:
        with fastnorm.num_threads(threads), mock.patch.object(Plan, "assemble", intercept), for_graphs:
            for _ in range(repeats):
                call()
    finally:
        recipes.forget()
    return launches


def _scaling(launches: list[_TimedLaunch]) -> Scaling:
    path, work = sum(each.makespan() for each in launches), sum(each.seconds.sum() for each in launches)
    return Scaling(path, work, len(launches), sum(each.launch.threads == 1 for each in launches))


def simulate_teams(call: Call, teams: tuple[int, ...], rounds: int = 3, repeats: int = 5) -> dict[int, Scaling]:
    """For one thread and for each team. They take turns, so that a slow spell of the machine meets them all."""
    call()  # which may prepare something once, such as a layout of a packed filter
    best = {threads: timed_launches(call, threads, repeats) for threads in (1, *teams)}
    for _ in range(rounds - 1):
        for threads, launches in best.items():
            for launch, again in zip(launches, timed_launches(call, threads, repeats), strict=True):
                launch.seconds = np.minimum(launch.seconds, again.seconds)
    return {threads: _scaling(launches) for threads, launches in best.items()}
