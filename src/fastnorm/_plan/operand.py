"""An array as a planner sees it: a type and a layout, without the data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fastnorm._plan.size import larger, smaller
from fastnorm._runtime.program import NULL_BASE
from fastnorm._simd.element import INDEX, Element
from fastnorm._simd.memory import Pointer

Shape: TypeAlias = tuple[int, ...]


def contiguous_strides(shape: Sequence[int], axes: Sequence[int] = ()) -> Shape:
    """With the axes in this order in memory, the outermost first; by default in C order."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(axes or range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def merge_axes(shape: Iterable[int], *strides: Iterable[int]) -> list[Shape]:
    """The fewest axes that visit the same elements in the same order, each as (size, stride of each array)."""
    axes: list[Shape] = []
    for size, *inner in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if axes and all(outer == size * stride for outer, stride in zip(axes[-1][1:], inner, strict=True)):
            size *= axes.pop()[0]
        axes.append((size, *inner))
    return axes


class Address(Pointer):
    """What stands for a pointer in a job until it runs: an offset from one of the call's bases."""

    def __init__(self, base: int, offset: int, element: Element) -> None:
        self.base, self.offset, self.element = base, offset, element


class Table(Pointer):
    """What stands for a pointer to a few integers, which live in the program itself."""

    def __init__(self, numbers: Sequence[int], element: Element = INDEX) -> None:
        self.numbers, self.element = numbers, element


def absent(element: Element) -> Pointer:
    """A pointer that is null at run time."""
    return Address(NULL_BASE, 0, element)


@dataclass(frozen=True)
class Operand:
    base: int  # the memory that it lies in, as a program names it
    element: Element
    shape: Shape
    strides: Shape  # in elements
    offset: int = 0  # in bytes

    @classmethod
    def null(cls, element: Element) -> Operand:
        """An array that is absent at run time."""
        return cls(NULL_BASE, element, (), ())

    @property
    def data(self) -> Pointer:
        return Address(self.base, self.offset, self.element)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.element.size

    @property
    def is_contiguous(self) -> bool:
        return self.size == 0 or self.step() == 1

    @property
    def extent(self) -> tuple[int, int]:
        """Its first byte and the one past its last."""
        reaches = [
            (size - 1) * stride * self.element.size for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        low, high = sum(smaller(reach, 0) for reach in reaches), sum(larger(reach, 0) for reach in reaches)
        return self.offset + low, self.offset + high + self.element.size

    def memory_order(self) -> list[int]:
        """Its axes, the outermost first. One with a stride of 0 stays beside the one before it."""
        strides = list(itertools.accumulate(map(abs, self.strides), lambda before, own: own or before, initial=1 << 61))
        return sorted(range(self.ndim), key=lambda axis: (-strides[axis + 1], bool(self.shape[axis] == 1)))

    def step(self, start: int = 0, stop: int | None = None) -> int | None:
        """The one stride that runs through these axes in C order, if there is one."""
        axes = merge_axes(self.shape[start:stop], self.strides[start:stop]) or [(1, 1)]
        return axes[0][1] if len(axes) == 1 else None

    def view(self, shape: Iterable[int], strides: Iterable[int] | None = None, skip: int = 0) -> Operand:
        """Another layout, contiguous by default, that starts `skip` elements further on."""
        shape = tuple(shape)
        strides = contiguous_strides(shape) if strides is None else tuple(strides)
        return Operand(self.base, self.element, shape, strides, self.offset + skip * self.element.size)

    def retyped(self, element: Element) -> Operand:
        """Its start as another type, for a job whose kernel tells the two apart at run time."""
        return Operand(self.base, element, (), (), self.offset)

    def transpose(self, axes: Sequence[int]) -> Operand:
        """These axes in this order; one that is left out stays at index 0."""
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def swap_last(self) -> Operand:
        return self.transpose([*range(self.ndim - 2), -1, -2])

    def split_axis(self, axis: int, *sizes: int) -> Operand:
        """One axis as several, in C order."""
        strides = [self.strides[axis] * stride for stride in contiguous_strides(sizes)]
        shape = (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])
        return self.view(shape, (*self.strides[:axis], *strides, *self.strides[axis + 1 :]))

    def expand(self, axis: int) -> Operand:
        """With a new axis of size 1."""
        return self.view((*self.shape[:axis], 1, *self.shape[axis:]), (*self.strides[:axis], 0, *self.strides[axis:]))

    def broadcasts_to(self, shape: Shape) -> bool:
        return can_broadcast(self.shape, shape)

    def broadcast_to(self, shape: Shape) -> Operand:
        strides = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + strides)


def can_broadcast(small: Shape, large: Shape) -> bool:
    return len(small) <= len(large) and all(
        size in (1, full) for size, full in zip(small[::-1], large[::-1], strict=False)
    )


def check_like(x: Operand, **operands: Operand | None) -> None:
    for name, operand in operands.items():
        if operand and operand.shape != x.shape:
            raise ValueError(f"{name} has shape {operand.shape}, expected {x.shape}")


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """None if they do not fit."""
    ndim = max(map(len, shapes))
    axes = zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes), strict=True)
    full = tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)
    return full if all(can_broadcast(shape, full) for shape in shapes) else None


def result_axes(order: str, x: Operand) -> Sequence[int]:
    """For `Plan.result`, from the option ``order``."""
    if order not in ("C", "K"):
        raise ValueError(f"order is {order!r}, expected 'C' or 'K'")
    return x.memory_order() if order == "K" else ()
