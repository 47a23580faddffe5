"""Choices between sizes."""


def smaller(first: int, *others: int) -> int:
    return min(first, *others)


def larger(first: int, *others: int) -> int:
    return max(first, *others)


def choose(condition: bool, if_true: int, if_false: int) -> int:
    return if_true if condition else if_false


def floor_power(number: int) -> int:
    """The largest power of two up to a positive number."""
    return 1 << number.bit_length() - 1
