"""Loads and stores. None assumes alignment, and none touches a byte outside the lanes that it is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, overload

from llvmlite import ir

from fastnorm._runtime import target, tuning
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import cases, loop, when
from fastnorm._simd.element import Element
from fastnorm._simd.shuffle import iota, part
from fastnorm._simd.value import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Bool,
    Float,
    Int,
    Value,
    Var,
    as_value,
    bits_of,
    builder,
    call_llvm,
    ceil_div,
    constant,
    minimum,
    select,
    shaped,
    type_suffix,
)


class Span(NamedTuple):
    """`lanes` elements from index `at`, or only the first `count` of them (at least 1); the others load as zero."""

    at: Int
    lanes: int
    count: Int | None = None  # type: ignore[assignment]
    turn: int = 0  # its place in an unrolled loop
    streaming: bool = False  # aligned, and stored past the caches

    def moved(self, offset: Int) -> Span:
        return self._replace(at=self.at + offset)

    @property
    def length(self) -> Value:
        return as_value(self.lanes if self.count is None else self.count)

    @property
    def mask(self) -> Value:
        return iota(self.lanes) < self.length.to(I32)

    def keep(self, value: Value, spare: Float = 0) -> Value:
        """`value`, with `spare` in the lanes past the count."""
        return value if self.count is None else select(self.mask, value, spare)


def spans(count: Int, lanes: int, unroll: int = 1, start: Int = 0) -> Iterator[Span]:
    """Cover `count` elements: the body is emitted for the unrolled loop, for single vectors, and for the tail."""
    unrolled, whole = start + (count & -(lanes * unroll)), start + (count & -lanes)
    for at in loop(start, unrolled, lanes * unroll):
        for turn in range(unroll):
            yield Span(at + turn * lanes, lanes, turn=turn)
    if unroll > 1:
        for at in loop(unrolled, whole, lanes):
            yield Span(at, lanes)
    with when(count & (lanes - 1) != 0):
        yield Span(whole, lanes, count & (lanes - 1), turn=unroll - 1)


def vectors_then_scalars(start: Int, count: Int, lanes: int, is_dense: Bool = True) -> Iterator[Span | Value]:
    """Cover `count` elements with no mask, which few CPUs have for bytes. Unless `is_dense`, all come as scalars."""
    whole = start + select(is_dense, count & -lanes, 0)
    for at in loop(start, whole, lanes):
        yield Span(at, lanes)
    yield from loop(whole, start + count)


def output_spans(out: Pointer, count: Int, lanes: int, streaming: Int, unroll: int = 1) -> Iterator[Span]:
    """`spans` for writing `out`. If they are many, a short first one aligns the others, since NumPy's arrays are not.

    With `streaming`, whole cache lines go to memory without being read first.
    """
    size = out.element.size
    per_line = max(CACHE_LINE // size, lanes)
    is_long = (out.address & (size - 1) == 0) & (count >= tuning.Memory.ALIGNED_VECTORS * out.element.wide.lanes)
    streams = is_long & (as_value(streaming) != 0)
    boundary = select(streams, per_line * size, min(lanes * size, target.current.vector_bytes))
    head = select(is_long, (-out.address & (boundary - 1)) // size, 0)
    for at in loop(0, head, lanes):
        yield Span(at, lanes, minimum(head - at, lanes))
    done = select(streams, head + ((count - head) & -per_line), head)
    with when(streams, likely=False):
        for at in loop(head, done, per_line):
            for turn in range(per_line // lanes):
                yield Span(at + turn * lanes, lanes, turn=turn, streaming=True)
    yield from spans(count - done, lanes, unroll, done)


def finish_streaming(streaming: Int) -> None:
    """Streaming stores are not ordered with others until a fence."""
    with when(as_value(streaming) != 0):
        if target.IS_X86 and target.current.name != target.NEON.name:
            call_llvm("x86.sse.sfence", ir.VoidType())


def _fenced(loaded: Value) -> Value:
    """Keep a masked load apart from its use, at the cost of no instruction.

    For AVX-512, LLVM 22 folds the load into an operation with the same mask, and may unfold it again with none.
    """
    if loaded.lanes * bits_of(loaded.kind) < 128:
        return loaded
    floats = loaded.view(F64 if loaded.kind == F64 else F32)
    fence = call_llvm(f"arithmetic.fence.{type_suffix(floats.type)}", floats.type, floats.node)
    return Value(fence).view(loaded.kind)


class Pointer:
    """Elements in memory. Index it by an integer for a scalar, or by a `Span` for a vector."""

    def __init__(self, node: Any, element: Element) -> None:
        self.node, self.element = builder().bitcast(node, element.stored.as_pointer()), element

    @classmethod
    def at_address(cls, address: Int, element: Element) -> Pointer:
        return cls(builder().inttoptr(as_value(address).node, element.stored.as_pointer()), element)

    @classmethod
    def null(cls, element: Element) -> Pointer:
        return cls.at_address(0, element)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.node, I64))

    @property
    def present(self) -> Value:
        """An absent array is a null pointer."""
        return self.address != 0

    def view(self, element: Element) -> Pointer:
        return Pointer(self.node, element)

    def where(self, condition: Bool, otherwise: Pointer) -> Pointer:
        return Pointer(builder().select(as_value(condition).node, self.node, otherwise.node), self.element)

    def opaque(self) -> Pointer:
        """The same address, of which the optimiser knows nothing: it keeps a register instead of recomputing it."""
        signature = ir.FunctionType(self.node.type, [self.node.type])
        return Pointer(builder().asm(signature, "", "=r,0", [self.node], side_effect=False), self.element)

    def only_if(self, condition: Bool) -> Pointer:
        return self.where(condition, Pointer.null(self.element))

    def __add__(self, offset: Int) -> Pointer:
        return Pointer(builder().gep(self.node, [as_value(offset).node]), self.element)

    def __getitem__(self, index: Int | Span) -> Value:
        return self.element.decode(self.stored(index))

    def __setitem__(self, index: Int | Span, value: Float) -> None:
        self.store(index, self.element.encode(as_value(value, self.element.kind)))

    def get(self, index: Int | Span, default: float) -> Value:
        """`self[index]`, or `default` if the array is absent."""
        value = Var(constant(default, self.element.kind, index.lanes if isinstance(index, Span) else 0))
        with when(self.present):
            value.set(self[index])
        return value.get()

    def stored(self, index: Int | Span) -> Value:
        """`self[index]` as memory holds it."""
        if not isinstance(index, Span):
            return (self + index)._load(0)
        first = self + index.at
        if index.count is None:
            return first._load(index.lanes)
        if self._loads_by_pairs:
            return first._load_by_pairs(index)
        return first._masked_load(index.mask)

    def store(self, index: Int | Span, stored: Value) -> None:
        if not isinstance(index, Span):
            (self + index)._store(stored)
            return
        first, stored = self + index.at, stored.splat(index.lanes)
        if index.count is None:
            first._store(stored, index.streaming)
        elif target.current.mask_registers:
            name = f"masked.store.{type_suffix(stored.type)}.p0"
            call_llvm(name, ir.VoidType(), stored.node, first._typed(index.lanes), I32(1), index.mask.node)
        else:
            for whole in cases(index.length == index.lanes):
                first._store(stored) if whole else first._store_by_halves(stored, index.length)

    def masked(self, mask: Value) -> Value:
        """The first elements, with zeros where `mask` is false."""
        return self.element.decode(self._masked_load(mask))

    def between(self, low: Value, high: Value, lanes: int) -> Value:
        """The first elements, with zeros in the lanes before `low` and from `high` on. Both are I32."""
        if not self._loads_by_pairs:
            return self.masked((iota(lanes) >= low) & (iota(lanes) < high))
        pairs = iota(lanes // 2) * 2
        stored = Var(self._masked_load((pairs >= low) & (pairs + 1 < high), I32).view(I16))
        with when(low < high):
            for end in low, high - 1:
                stored.set(select(iota(lanes, I16) == end.to(I16), (self + end.to(I64))._load(0), stored))
        return self.element.decode(stored.get())

    def prefetch(self, offset: Int = 0, write: bool = False) -> None:
        """Ask for a cache line. Any address is safe."""
        address = builder().bitcast((self + offset).node, I8.as_pointer())
        call_llvm("prefetch.p0", ir.VoidType(), address, I32(int(write)), I32(3), I32(1))

    @property
    def _loads_by_pairs(self) -> bool:
        """AVX2 masks no load of 16 bits."""
        return self.element.stored == I16 and target.current.masked_loads and not target.current.mask_registers

    def _typed(self, lanes: int) -> Any:
        return builder().bitcast(self.node, shaped(self.element.stored, lanes).as_pointer())

    def _load(self, lanes: int) -> Value:
        return Value(builder().load(self._typed(lanes), align=1))

    def _store(self, stored: Value, streaming: bool = False) -> None:
        alignment = stored.lanes * bits_of(stored.kind) // 8 if streaming else 1
        instruction = builder().store(stored.node, self._typed(stored.lanes), align=alignment)
        if streaming:
            instruction.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))

    def _masked_load(self, mask: Value, stored: Any = None) -> Value:
        vector = shaped(stored or self.element.stored, mask.lanes)
        arguments = builder().bitcast(self.node, vector.as_pointer()), I32(1), mask.node, ir.Constant(vector, None)
        return _fenced(Value(call_llvm(f"masked.load.{type_suffix(vector)}.p0", vector, *arguments)))

    def _load_by_pairs(self, span: Span) -> Value:
        count = span.length
        pairs = self._masked_load(iota(span.lanes // 2) < (count >> 1).to(I32), I32).view(I16)
        return select(iota(span.lanes, I16) == (count - 1).to(I16), (self + (count - 1))._load(0), pairs)

    def _store_by_halves(self, stored: Value, count: Value) -> None:
        """AVX2's masked store is microcoded on AMD, and other CPUs have none."""
        while stored.lanes > 1:
            half = stored.lanes // 2
            rest = Var(part(stored, 0, half))
            with when(count & half != 0):
                (self + (count & -stored.lanes))._store(rest.get())
                rest.set(part(stored, half, half))
            stored = rest.get()


def advance(address: Var, element: Element, step: Int) -> Pointer:
    """`address++`, as one addition: unrolled, LLVM would keep a register for each multiple of the step."""
    pointer = Pointer.at_address(address, element)
    address.set((pointer + step).opaque().address)
    return pointer


def keep_order() -> None:
    """No load moves across this point. LLVM would hoist those of an unrolled loop until the registers spill."""
    builder().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


@overload
def padded(count: int, element: Element) -> int: ...
@overload
def padded(count: Int, element: Element) -> Int: ...
def padded(count: Int, element: Element) -> Int:
    """An odd number of cache lines, so that rows this far apart fall in different sets."""
    per_line = CACHE_LINE // element.size
    return (ceil_div(count, per_line) | 1) * per_line
