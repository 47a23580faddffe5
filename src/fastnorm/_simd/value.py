"""Numbers and vectors of a kernel that is being traced.

A kernel is a Python function that runs once, to be compiled. Arithmetic on a `Value` emits the LLVM
instruction instead of computing it, so Python's own loops, lists and classes cost nothing at run time.
Python numbers and scalars are broadcast as needed. No operation is reordered or assumes that values are finite.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, overload

from llvmlite import ir
from numba.core import cgutils

from fastnorm._runtime import target

Kind: TypeAlias = Any  # the type of one lane
F32, F64 = ir.FloatType(), ir.DoubleType()
BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


_builders: list[Any] = []  # guarded by Numba's compiler lock


def builder() -> Any:
    return _builders[-1]


@contextlib.contextmanager
def tracing(into: Any) -> Iterator[None]:
    _builders.append(into)
    try:
        yield
    finally:
        _builders.pop()


def is_float(kind: Kind) -> bool:
    return not isinstance(kind, ir.IntType)


def bits_of(kind: Kind) -> int:
    return int({"half": 16, "float": 32, "double": 64}.get(str(kind)) or kind.width)


def lanes_of(kind: Kind) -> int:
    """The lanes of one register."""
    return target.current.vector_bytes * 8 // bits_of(kind)


def shaped(kind: Kind, lanes: int) -> Any:
    return ir.VectorType(kind, lanes) if lanes else kind


# Every broadcast uses these two, and llvmlite spells out a new constant lane by lane.
@functools.cache
def _undefined(kind: Kind, lanes: int) -> Any:
    return ir.Constant(shaped(kind, lanes), ir.Undefined)


@functools.cache
def _zeros(lanes: int) -> Any:
    return ir.Constant(shaped(I32, lanes), None)


def _arithmetic(on_floats: str, on_ints: str, reflected: bool = False) -> Callable[[Value, Float], Value]:
    def operate(self: Value, other: Float) -> Value:
        a, b = unify(other, self) if reflected else unify(self, other)
        return Value(getattr(builder(), on_floats if is_float(a.kind) else on_ints)(a.node, b.node))

    return operate


def _comparison(symbol: str) -> Callable[[Value, Float], Value]:
    def compare(self: Value, other: Float) -> Value:
        a, b = unify(self, other)
        on_floats = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        return Value((on_floats if is_float(a.kind) else builder().icmp_signed)(symbol, a.node, b.node))

    return compare


class Value:
    """A scalar (`lanes` is 0) or a vector. `//`, `%`, `>>` and widening treat integers as unsigned; see `Signed`."""

    def __init__(self, node: Any) -> None:
        self._node, self.type = node, node.type

    @property
    def node(self) -> Any:
        return self._node

    @property
    def lanes(self) -> int:
        return int(self.type.count) if isinstance(self.type, ir.VectorType) else 0

    @property
    def kind(self) -> Kind:
        return self.type.element if self.lanes else self.type

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", True)
    __floordiv__, __rfloordiv__ = _arithmetic("", "udiv"), _arithmetic("", "udiv", True)
    __mod__, __rmod__ = _arithmetic("", "urem"), _arithmetic("", "urem", True)
    __and__ = __rand__ = _arithmetic("", "and_")
    __or__ = __ror__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl"), _arithmetic("", "shl", True)
    __rshift__ = _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __divmod__(self, divisor: Int) -> tuple[Value, Value]:
        return self // divisor, self % divisor

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.node)) if is_float(self.kind) else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return _elementwise("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known yet: branch on it with `when` or `cases`")

    def to(self, kind: Kind) -> Value:
        """The same number in another type. To become a float, an unsigned integer must have its top bit clear."""
        if kind == self.kind:
            return Value(self.node)
        grows = bits_of(kind) > bits_of(self.kind)
        if is_float(self.kind):
            instruction = "fptosi" if not is_float(kind) else "fpext" if grows else "fptrunc"
        else:
            instruction = "sitofp" if is_float(kind) else "zext" if grows else "trunc"
        return self.converted(instruction, kind)

    def converted(self, instruction: str, kind: Kind) -> Value:
        """By one of LLVM's conversions."""
        return Value(getattr(builder(), instruction)(self.node, shaped(kind, self.lanes)))

    def view(self, kind: Kind) -> Value:
        """The same bits as another type."""
        lanes = self.lanes * bits_of(self.kind) // bits_of(kind)
        return Value(builder().bitcast(self.node, shaped(kind, lanes)))

    @property
    def signed(self) -> Signed:
        return Signed(self.node)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        empty = _undefined(self.kind, lanes)
        first = builder().insert_element(empty, self.node, I32(0))
        return Value(builder().shuffle_vector(first, empty, _zeros(lanes)))

    def lane(self, index: int) -> Value:
        return Value(builder().extract_element(self.node, I32(index)))


class Signed(Value):
    """An integer whose sign is kept by shifting, by widening and in a float. Other operations do not care."""

    def __rshift__(self, places: Float) -> Signed:
        return Signed(builder().ashr(*(value.node for value in unify(self, places))))

    def __abs__(self) -> Value:
        return select(self < 0, -self, self)

    def to(self, kind: Kind) -> Value:
        if is_float(kind) or bits_of(kind) <= bits_of(self.kind):
            return super().to(kind)
        return Signed(builder().sext(self.node, shaped(kind, self.lanes)))


# A planner fills a job with Python numbers; its kernel finds Values there.
Int: TypeAlias = int | Value
Float: TypeAlias = float | Value
Bool: TypeAlias = bool | Value


class Var(Value):
    """A value that loops and branches may change, by `set` or `+=`. It lives in a register all the same."""

    def __init__(self, initial: Float) -> None:
        first = as_value(initial)
        self.type = first.type
        self._cell = _stack_cell(self.type)
        self.set(first)

    @property
    def node(self) -> Any:
        return builder().load(self._cell)

    def get(self) -> Value:
        """The present value, which later changes leave alone."""
        return Value(self.node)

    def set(self, value: Float) -> None:
        builder().store(as_value(value, self.kind).splat(self.lanes).node, self._cell)

    def __iadd__(self, other: Float) -> Var:
        self.set(self + other)
        return self


def _stack_cell(kind: Any) -> Any:
    entry = ir.IRBuilder()
    entry.position_at_start(builder().function.entry_basic_block)
    cell = entry.alloca(kind)
    builder().position_at_end(builder().block)
    return cell


def constant(number: float | Sequence[int], kind: Kind, lanes: int = 0) -> Value:
    """`number` in every lane, or a sequence with one number for each."""
    if isinstance(number, Sequence):
        return Value(ir.Constant(shaped(kind, len(number)), list(number)))
    scalar = Value(kind(float(number) if is_float(kind) else int(number)))
    return scalar.splat(lanes)


def as_value(number: Float, kind: Kind = None) -> Value:
    if isinstance(number, Value):
        return number
    return constant(number, kind or {bool: BOOL, float: F64}.get(type(number), I64))


def unify(*numbers: Float) -> list[Value]:
    """The numbers in one type and shape."""
    traced = [number for number in numbers if isinstance(number, Value)] or [as_value(numbers[0])]
    lanes = max(value.lanes for value in traced)
    return [as_value(number, traced[0].kind).splat(lanes) for number in numbers]


def type_suffix(of: Any) -> str:
    """How the names of LLVM's intrinsics spell a type."""
    if isinstance(of, ir.VectorType):
        return f"v{of.count}{type_suffix(of.element)}"
    return f"{'f' if is_float(of) else 'i'}{bits_of(of)}"


def call_llvm(name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(cgutils.get_or_insert_function(builder().module, signature, f"llvm.{name}"), arguments)


def _elementwise(name: str, *numbers: Float) -> Value:
    values = unify(*numbers)
    return Value(call_llvm(f"{name}.{type_suffix(values[0].type)}", values[0].type, *(v.node for v in values)))


def fma(a: Float, b: Float, c: Float) -> Value:
    """a * b + c, rounded once where the CPU can."""
    a, b, c = unify(a, b, c)
    return _elementwise("fma", a, b, c) if target.current.fma else a * b + c


def instruction(name: str, a: Float, b: Float) -> Value:
    """One of LLVM's binary instructions that no operator spells."""
    return Value(getattr(builder(), name)(*(value.node for value in unify(a, b))))


def sqrt(value: Value) -> Value:
    return _elementwise("sqrt", value)


def select(condition: Bool, if_true: Float, if_false: Float) -> Value:
    a, b = unify(if_true, if_false)
    condition = as_value(condition)
    lanes = max(condition.lanes, a.lanes)
    return Value(builder().select(condition.node, a.splat(lanes).node, b.splat(lanes).node))


def minimum(value: Float, limit: Float) -> Value:
    """The smaller; `value` if either is NaN."""
    value, limit = unify(value, limit)
    return select(limit < value, limit, value)


def maximum(value: Float, limit: Float) -> Value:
    """The larger; `value` if either is NaN."""
    value, limit = unify(value, limit)
    return select(limit > value, limit, value)


def clamp(value: Float, low: Float, high: Float) -> Value:
    return minimum(maximum(value, low), high)


def is_finite(value: Value) -> Value:
    return abs(value) < float("inf")


@overload
def ceil_div(count: int, size: int) -> int: ...
@overload
def ceil_div(count: Int, size: Int) -> Int: ...
def ceil_div(count: Int, size: Int) -> Int:
    """Of Python integers or of Values."""
    return (count + (size - 1)) // size


@overload
def round_up(count: int, size: int) -> int: ...
@overload
def round_up(count: Int, size: Int) -> Int: ...
def round_up(count: Int, size: Int) -> Int:
    return ceil_div(count, size) * size


def unravel(index: Int, *sizes: Int) -> list[Value]:
    """`index` in C order, given the sizes of all axes but the first."""
    outer, position = as_value(index), []
    for size in reversed(sizes):
        outer, rest = divmod(outer, size)
        position.append(rest)
    return [outer, *reversed(position)]


def pairwise(values: Sequence[Value], combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Combine in a balanced tree, for the least rounding and latency."""
    if len(values) <= 2:
        return functools.reduce(combine, values)
    half = len(values) // 2
    return combine(pairwise(values[:half], combine), pairwise(values[half:], combine))
