"""The integers that a planner computes with. Each records how it follows from the call's shapes and strides.

A planner is ordinary Python, and takes a `Size` for an `int`. Arithmetic adds an instruction to the `Trace`. Anything
that needs the value itself, such as `if`, `range` or `float`, adds a branch, so the trace holds for exactly those calls
for which the planner would go the same way. Any planner is therefore right; one that prefers `smaller`, `larger` and
`choose` to `min`, `max` and `if` has fewer ways to go, and so is run less often.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, cast

from fastnorm._runtime import replay

Instruction: TypeAlias = tuple[int, int, int, int]


class Trace:
    """One path of a recipe."""

    def __init__(self) -> None:
        self.code: list[Instruction] = []
        self.branches: list[int] = []
        self.sizes: dict[int, Size] = {}  # by register
        self._results: dict[tuple[Any, ...], Any] = {}

    def follow(self, other: Trace) -> None:
        """Hold the same path as `other`, with the same `Size` objects."""
        self.code, self.branches = other.code.copy(), other.branches.copy()
        self.sizes, self._results = other.sizes.copy(), other._results.copy()

    def read(self, word: int, value: int) -> int:
        """The size that this word of the call's description holds."""
        return cast("int", self.record(Size, value, (replay.READ, 0, word, 1)))

    def record(self, kind: type[Size], value: int, instruction: Instruction) -> Size:
        """An instruction that is recorded already is not recorded again."""
        result: Size | None = self._results.get(instruction)
        if result is None:
            result = self._results[instruction] = kind(self, len(self.code), value)
            self.code.append(instruction)
        return result

    def register(self, number: Size | int) -> int:
        size = number if isinstance(number, Size) else self.record(Size, number, (replay.COPY, 0, number, 1))
        return size.register

    def select(self, condition: Size, if_true: Size | int, if_false: Size | int) -> Size:
        left, right = self.register(if_true), operand(if_false)
        key = replay.SELECT, condition.register, left, right
        if key not in self._results:
            if condition.register != len(self.code) - 1:
                self.code.append((replay.COPY, 0, condition.register, 0))
            self._results[key] = Size(self, len(self.code), value_of(if_true if condition.value else if_false))
            self.code.append((replay.SELECT, left, *right))
        return cast("Size", self._results[key])

    def branch(self, size: Size) -> int:
        """The value, which the rest of the path may then assume."""
        if not size.is_known:
            size.is_known = True
            self.branches.append(len(self.code))
            self.code.append((replay.BRANCH, size.register, size.value, 0))
        return size.value

    def factors(self, number: Size | int) -> list[Size | int]:
        """The numbers that were multiplied to make this one."""
        if not isinstance(number, Size) or number.is_known:
            return [value_of(number)]
        opcode, left, right, is_constant = self.code[number.register]
        if opcode != replay.MULTIPLY:
            return [number]
        parts = self.sizes[left], right if is_constant else self.sizes[right]
        return [factor for part in parts for factor in self.factors(part)]


def value_of(number: Size | int) -> int:
    """Unrecorded, and so not for planners."""
    return number.value if isinstance(number, Size) else int(number)


def operand(number: Size | int) -> tuple[int, int]:
    """The last two words of an instruction that reads this number."""
    if isinstance(number, Size) and not number.is_known:
        return number.register, 0
    return value_of(number), 1


def _operation(
    opcode: int, compute: Callable[[int, int], int], neutral: int | None = None, reflected: bool = False
) -> Callable[[Size, Any], Any]:
    """Written out in one piece, since a convolution's planner passes through here some thousand times."""
    is_comparison, is_logical = opcode in _COMPARISONS, opcode in (replay.AND, replay.OR)
    zero_absorbs = opcode in (replay.MULTIPLY, replay.AND)

    def operate(self: Size, other: Any) -> Any:
        if isinstance(other, Size):
            value, is_constant = other.value, other.is_known
        elif isinstance(other, int):
            value, is_constant = int(other), True
        else:
            return NotImplemented
        result = compute(value, self.value) if reflected else compute(self.value, value)
        is_truth = is_comparison or (is_logical and type(self) is Condition and isinstance(other, (bool, Condition)))
        if is_constant and (self.is_known or (zero_absorbs and value == 0)):
            return bool(result) if is_truth else result
        if is_constant and value == neutral and type(self) is Size:
            return self
        if reflected:
            instruction = opcode, self.trace.register(other), self.register, 0
        else:
            instruction = (
                (opcode, self.register, value, 1) if is_constant else (opcode, self.register, other.register, 0)
            )
        return self.trace.record(Condition if is_truth else Size, int(result), instruction)

    return operate


_COMPARISONS = replay.LESS, replay.GREATER, replay.EQUAL, replay.UNEQUAL


class Size:
    __slots__ = ("is_known", "register", "trace", "value")

    def __init__(self, trace: Trace, register: int, value: int) -> None:
        self.trace, self.register, self.value, self.is_known = trace, register, value, False
        trace.sizes[register] = self

    __add__ = __radd__ = _operation(replay.ADD, operator.add, 0)
    __mul__ = __rmul__ = _operation(replay.MULTIPLY, operator.mul, 1)
    __sub__ = _operation(replay.SUBTRACT, operator.sub, 0)
    __rsub__ = _operation(replay.SUBTRACT, operator.sub, reflected=True)
    _divide = _operation(replay.DIVIDE, operator.floordiv)
    __rfloordiv__ = _operation(replay.DIVIDE, operator.floordiv, reflected=True)
    _modulo = _operation(replay.MODULO, operator.mod)
    __rmod__ = _operation(replay.MODULO, operator.mod, reflected=True)
    __rshift__ = _operation(replay.SHIFT, operator.rshift, 0)
    __and__ = __rand__ = _operation(replay.AND, operator.and_)
    __or__ = __ror__ = _operation(replay.OR, operator.or_, 0)
    __lt__, __gt__ = _operation(replay.LESS, operator.lt), _operation(replay.GREATER, operator.gt)
    __eq__, __ne__ = _operation(replay.EQUAL, operator.eq), _operation(replay.UNEQUAL, operator.ne)
    smaller, larger = _operation(replay.SMALLER, min), _operation(replay.LARGER, max)

    def __floordiv__(self, divisor: Any) -> Any:
        return self >> divisor.bit_length() - 1 if _is_power_of_two(divisor) else self._divide(divisor)

    def __mod__(self, divisor: Any) -> Any:
        return self & divisor - 1 if _is_power_of_two(divisor) else self._modulo(divisor)

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __rdivmod__(self, dividend: Any) -> tuple[Any, Any]:
        return dividend // self, dividend % self

    def __le__(self, other: Any) -> Any:
        return self < other + 1

    def __ge__(self, other: Any) -> Any:
        return self > other - 1

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self.larger(-self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return self.trace.branch(self)

    def __hash__(self) -> int:
        return hash(self.trace.branch(self))

    def __repr__(self) -> str:
        """For the messages of errors, which end the trace."""
        return repr(self.value)


class Condition(Size):
    """Stands for a bool."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return bool(self.trace.branch(self))


def _is_power_of_two(number: Any) -> bool:
    return type(number) is int and number > 0 and number.bit_count() == 1


def _extreme(pick: Callable[[int, int], int], method: Callable[[Size, Any], Any]) -> Callable[..., int]:
    def of_two(a: Any, b: Any) -> Any:
        return method(a, b) if isinstance(a, Size) else method(b, a) if isinstance(b, Size) else pick(a, b)

    return lambda *numbers: functools.reduce(of_two, numbers)


smaller, larger = _extreme(min, Size.smaller), _extreme(max, Size.larger)


def choose(condition: bool, if_true: int, if_false: int) -> int:
    recorded: Any = condition
    if not isinstance(recorded, Size) or recorded.is_known or operand(if_true) == operand(if_false):
        return if_true if value_of(condition) else if_false
    return cast("int", recorded.trace.select(recorded, if_true, if_false))


def flag(condition: bool) -> int:
    """A job's run-time 1 or 0, where a bool would be fixed at compile time."""
    return choose(condition, 1, 0)


def floor_power(number: int) -> int:
    """The largest power of two up to a positive number."""
    power, size = 1 << value_of(number).bit_length() - 1, cast("Any", number)
    if not isinstance(size, Size):
        return power
    return cast("int", size.trace.record(Size, power, (replay.FLOOR_POWER, size.register, 0, 1)))
