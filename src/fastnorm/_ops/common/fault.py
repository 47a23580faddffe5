"""How a kernel, which cannot raise, tells its caller of a value that it must not use."""

from typing import NamedTuple

from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import Int

CODE, CULPRIT, STATUS_WORDS = range(3)


class Fault(NamedTuple):
    status: Pointer  # int64 words, zero at first. No later launch of the program runs once they hold a code
    code: Int  # not 0

    def report(self, culprit: Int) -> None:
        self.status[CULPRIT] = culprit
        self.status[CODE] = self.code
