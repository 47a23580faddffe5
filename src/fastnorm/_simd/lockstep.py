"""Rounds of work within one launch, each of which needs all of the round before it.

A launch cannot count on any thread but one, so none has a duty. A thread claims its own part of a round, and then those
after it that nobody has claimed. It waits only for parts that have begun, and may leave between any two, since whoever
ends a round goes on to the next.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._runtime.board import RECORD_BYTES
from fastnorm._runtime.machine import WORD, emit_pause
from fastnorm._simd.control import repeat_while
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import I64, Int, Value, Var, builder, select

COUNTER_WORDS = RECORD_BYTES // WORD  # from one counter to the next


class Lockstep(NamedTuple):
    counters: Pointer  # zero at first: the parts that are done, and then for each part the rounds that were claimed
    rounds: Int
    parts: Int
    patience: Int  # in pauses, after which a thread frees its core for the one that it waits for

    def _done(self) -> Value:
        return Value(builder().load_atomic(self.counters.node, "acquire", WORD, typ=I64))

    def _claim(self, turn: Value, part: Value) -> Value:
        claims = self.counters + (1 + part) * COUNTER_WORDS
        exchange = builder().cmpxchg(claims.node, turn.node, (turn + 1).node, "monotonic", "monotonic")
        return Value(builder().extract_value(exchange, 1))

    def tasks(self, own: Value) -> Iterator[tuple[Value, Value]]:
        """The round and the part of each that falls to this thread."""
        done, is_stuck = Var(self._done()), Var(False)
        with repeat_while(lambda: (done < self.rounds * self.parts) & ~is_stuck):
            turn, part, pauses = done // self.parts, Var(own), Var(0)
            with repeat_while(lambda: self._claim(turn, part)):
                yield turn, part.get()
                builder().atomic_rmw("add", self.counters.node, I64(1), "release")
                part.set(select(part + 1 == self.parts, 0, part + 1))

            def must_wait() -> Value:
                done.set(self._done())
                is_stuck.set(done < (turn + 1) * self.parts)
                return is_stuck & (pauses < self.patience)

            with repeat_while(must_wait):
                emit_pause(builder())
                pauses += 1
