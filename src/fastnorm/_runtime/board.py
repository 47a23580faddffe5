"""How the threads of a team, ours or borrowed, divide the units of one launch among themselves.

Each starts on a stretch of its own, which keeps data in its cache from call to call, and then steals. A bit for each
stretch says whether any of it is left, so a thief finds a victim in one read, and stops at once when there is none.
The board lies at the start of the calling thread's workspace. Posting to it does not touch the stretches.
"""

from typing import NamedTuple

from fastnorm._runtime.machine import (
    WORD,
    atomic_add,
    atomic_load,
    atomic_replace,
    call,
    float_mode,
    trailing_zeros,
    words,
)
from fastnorm._runtime.native import native
from fastnorm._runtime.threads import MAX_THREADS

RECORD_BYTES = 128  # a pair of cache lines, which some CPUs fetch together


class Launch(NamedTuple):
    """One kernel over all its units, as words of a program. Its job follows."""

    kernel: int
    units: int
    grain: int
    threads: int
    cycles: int
    scratch_bytes: int
    words: int  # with the job's
    origin: int  # the node of a graph, for a profile


KERNEL, UNITS, GRAIN, THREADS, CYCLES, SCRATCH_BYTES, LAUNCH_WORDS, ORIGIN, JOB = range(len(Launch._fields) + 1)


# The board's first record. The second has the bits, and one for each stretch follows.
LAUNCH, BASES, SCRATCH, TEAM, MODE, SERIAL, MAY_WAKE, OPENMP = range(8)
BOARD_BYTES = (2 + MAX_THREADS) * RECORD_BYTES
_TAKEN_BITS = 16  # a stretch's word counts the grains taken, below the serial number of the launch that took them


@native
def post(board: int, launch: int, bases: int, scratch: int, team: int) -> None:
    notice = words(board)
    notice[LAUNCH], notice[BASES], notice[SCRATCH], notice[TEAM], notice[MODE] = (
        launch,
        bases,
        scratch,
        team,
        float_mode(),
    )
    notice[SERIAL] += 1 << _TAKEN_BITS
    for word in range((team + 63) >> 6):
        members = team - 64 * word
        words(board + RECORD_BYTES)[word] = -1 if members >= 64 else (1 << members) - 1


@native
def _drain(board: int, stretch: int, scratch: int) -> None:
    """Run grains of one stretch until all are taken. Whoever takes the last clears its bit."""
    launch, team, serial = words(board)[LAUNCH], words(board)[TEAM], words(board)[SERIAL]
    units, grain = words(launch)[UNITS], words(launch)[GRAIN]
    grains = (units + grain - 1) // grain
    first, end = grains * stretch // team, grains * (stretch + 1) // team
    counter, taken = board + (2 + stretch) * RECORD_BYTES, 0
    while first + taken < end:
        seen = atomic_load(counter)
        taken = seen - serial if seen >= serial else 0
        if first + taken < end and atomic_replace(counter, seen, serial + taken + 1):
            start = (first + taken) * grain
            taken += 1
            if first + taken == end:
                atomic_add(board + RECORD_BYTES + (stretch >> 6) * WORD, -(1 << (stretch & 63)))
            stop = min(units, start + grain)
            call(words(launch)[KERNEL], launch + JOB * WORD, words(board)[BASES], start, stop, scratch)


@native
def work(board: int, thread: int) -> None:
    """Returns when every grain is taken, which is not when all are done."""
    scratch = words(board)[SCRATCH] + thread * words(words(board)[LAUNCH])[SCRATCH_BYTES]
    count = (words(board)[TEAM] + 63) >> 6
    for turn in range(count):
        word = ((thread >> 6) + turn) % count
        left = atomic_load(board + RECORD_BYTES + word * WORD)
        while left:
            onwards = left & -1 << (thread & 63)  # from its own, so that thieves spread out
            bit = trailing_zeros(onwards or left)
            _drain(board, 64 * word + bit, scratch)
            left &= ~(1 << bit) & atomic_load(board + RECORD_BYTES + word * WORD)
