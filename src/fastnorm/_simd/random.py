"""Philox 4x32 (Salmon, Moraes, Dror and Shaw, 2011): random words as a pure function of a counter and a key."""

from collections.abc import Callable, Sequence

from fastnorm._simd.control import repeat_while
from fastnorm._simd.shuffle import any_lane, shuffle
from fastnorm._simd.value import I32, I64, Int, Value, Var, constant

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


def kept_bits(threshold: Int, key: Sequence[Value], counter: Callable[[Value], Sequence[Value]], lanes: int) -> Value:
    """Words whose bits are set where a random 64-bit fraction is at least p, for a `threshold` of p * 2**64.

    The 32 fractions of a word compare at once, a binary digit at a time, highest first: random word d holds digit d of
    all 32, and `counter(n)` names the nth four of those. Each digit settles half of those still tied with p, so about
    12 random bits for each give p to 64 bits. Stopping early changes nothing, so the bits are the same on every CPU.
    """
    below, tied = Var(constant(0, I32, lanes)), Var(constant(-1, I32, lanes))
    digits, draw = Var(threshold), Var(0)
    with repeat_while(lambda: (digits != 0) & any_lane(tied != 0)):
        for random in philox([word.to(I32).splat(lanes) for word in counter(draw.get())], key):
            digit = -(digits >> 63).to(I32)  # p's, in all 32 places
            below.set(below | tied & ~random & digit)
            tied.set(tied & ~(random ^ digit))
            digits.set(digits << 1)
        draw += 1
    return ~below


def threshold_of(p: float) -> int:
    """As a signed word. It is 0 for a p of 1, which the caller handles."""
    threshold = int(p * 2**64) % 2**64
    return threshold - (threshold >> 63 << 64)
