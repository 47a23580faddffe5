"""Running one kernel over all its units: on a borrowed team, on the pool, or alone if that is busy."""

from fastnorm._runtime import openmp, pool
from fastnorm._runtime.board import JOB, KERNEL, THREADS, UNITS, post
from fastnorm._runtime.machine import WORD, call, words
from fastnorm._runtime.native import native


@native
def launch(own_pool: int, runtime: int, board: int, at: int, bases: int, scratch: int) -> None:
    threads = words(at)[THREADS]
    borrows = threads > 1 and openmp.can_lend(runtime)
    team = threads if borrows else pool.claim(own_pool, threads) if threads > 1 else 0
    if team == 0:
        call(words(at)[KERNEL], at + JOB * WORD, bases, 0, words(at)[UNITS], scratch)
        return
    post(board, at, bases, scratch, team)
    if borrows:
        openmp.run(runtime, board)
    else:
        pool.run(own_pool, board)
