"""Philox 4x32 (Salmon, Moraes, Dror and Shaw, 2011): random words as a pure function of a counter and a key."""

from collections.abc import Sequence

from fastnorm._simd.shuffle import shuffle
from fastnorm._simd.value import I32, I64, Value

ROUNDS = 7  # the fewest that its authors found to pass BigCrush
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85


def _multiply(words: Value, factor: int) -> tuple[Value, Value]:
    """The high and the low halves of the 64-bit products."""
    pairs, lanes = words.view(I64), words.lanes
    even, odd = (((pairs & 0xFFFFFFFF) * factor).view(I32), ((pairs >> 32) * factor).view(I32))
    high, low = (
        shuffle(even, odd, (lane // 2 * 2 + half + lane % 2 * lanes for lane in range(lanes))) for half in (1, 0)
    )
    return high, low


def philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Four vectors of random words, from four vectors of counter words and two scalar key words."""
    words = list(counter)
    for _ in range(ROUNDS):
        high0, low0 = _multiply(words[0], _MULTIPLIERS[0])
        high2, low2 = _multiply(words[2], _MULTIPLIERS[1])
        words = [high2 ^ (words[1] ^ key[0]), low2, high0 ^ (words[3] ^ key[1]), low0]
        key = [word + increment for word, increment in zip(key, _KEY_INCREMENTS, strict=True)]
    return words
