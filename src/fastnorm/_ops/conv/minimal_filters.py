"""Winograd's minimal filters F(m, 3): m outputs of 3 taps from m + 2 products, as outputs(inputs(d) * taps(g))."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from fastnorm._simd.value import Value, fma

Transform: TypeAlias = Callable[[Sequence[Value]], list[Value]]


class MinimalFilter(NamedTuple):
    size: int  # m
    taps_used: int
    inputs: Transform
    taps: Transform
    outputs: Transform
    gains: tuple[
        float, ...
    ]  # of each output: the norm of the products that make it, for inputs of 1 and taps of norm 1

    @property
    def points(self) -> int:
        return self.size + self.taps_used - 1


PLAIN = MinimalFilter(1, 1, list, list, list, (1.0,))  # for an axis that stays direct

# Each output meets only the inputs that it depends on, and small integers stay exact.
F2 = MinimalFilter(
    2,
    3,
    lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]],
    lambda g: [g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]],
    lambda m: [m[0] + m[1] + m[2], m[1] - m[2] - m[3]],
    (1.3, 1.3),
)

# F(4, 3) interpolates at 0, at infinity, and at plus and minus these. The textbook's 1 and 2 lose more bits.
_A, _B = 0.625, 1.5


def _inputs_of_4(d: Sequence[Value]) -> list[Value]:
    first, last = (fma(d[i], (_A * _B) ** 2, fma(d[i + 2], -(_A**2 + _B**2), d[i + 4])) for i in (0, 1))
    middle = []
    for point, other in (_A, _B), (_B, _A):
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    return [first, *middle, last]


def _taps_of_4(g: Sequence[Value]) -> list[Value]:
    middle = [
        (g[0] + g[1] * (sign * point) + g[2] * point**2) * (1 / (2 * point**2 * (point**2 - other**2)))
        for point, other in ((_A, _B), (_B, _A))
        for sign in (1, -1)
    ]
    return [g[0] * (_A * _B) ** -2, *middle, g[2]]


def _outputs_of_4(m: Sequence[Value]) -> list[Value]:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        fma(odd_a, _A, odd_b * _B),
        fma(even_a, _A**2, even_b * _B**2),
        fma(odd_a, _A**3, fma(odd_b, _B**3, m[5])),
    ]


F4 = MinimalFilter(4, 3, _inputs_of_4, _taps_of_4, _outputs_of_4, (2.9, 1.5, 1.5, 2.6))
