"""The values of one packed weight, and the plain memory that stands in for them while somebody can write to it.

Code that wants a weight's memory gets a loan: an unpacked copy, which is the truth for as long as any tensor, array
or capsule lives on it. Nothing reports a write to such memory, so the store compares it with what it packed.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

import fastnorm
from fastnorm._graph.weights import narrowest
from fastnorm._runtime.jit import planning_lock
from fastnorm.torch._bridge.host import DTYPES, arrays
from fastnorm.torch._bridge.pickles import rebuilds, stored

_FORMAT_FOR_ANY_SIZE = "int8"  # its scales are float32


class Form(NamedTuple):
    """How a weight looks to PyTorch."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def transposed(self) -> "Form":
        return Form(self.shape[::-1], self.strides[::-1], self.dtype)

    def copy_of(self, values: np.ndarray) -> np.ndarray:
        dtype = DTYPES[self.dtype]
        strides = [stride * dtype.itemsize for stride in self.strides]
        array = np.ndarray(self.shape, dtype, np.empty(values.size * dtype.itemsize, np.uint8), strides=strides)
        array[...] = values
        return array


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Make ordinary tensors, whatever is being traced or inferred."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        yield


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"i{array.itemsize}")


def _have_same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(_bits(first), _bits(second))


def _tensor(bits: np.ndarray, dtype: torch.dtype) -> Tensor:
    """Its storage keeps that very array object alive."""
    with for_real():
        return torch.from_numpy(bits).view(dtype)


def _is_shared(tensor: Tensor) -> bool:
    holders = 2  # the tensor, and the storage object that is asked
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > holders


class Store:
    """All the tensors that show one weight share its store.

    `table` holds the values before they were quantised, for a weight that is also read as an embedding table.
    """

    def __init__(self, form: Form, packed: Any = None, table: Tensor | None = None) -> None:
        self.form, self._packed, self._version = form, packed, 0
        self._has_table = table is not None
        self._known = arrays.of(table)[0]  # what was packed: the table, or a copy to compare the memory with
        self._memory: Any = None  # the truth, if it is not None
        self._is_changed = False  # whether the memory is known to differ from what was packed
        self._loan: Any = None  # a weak reference to the array under every borrower
        self._assigned: Tensor | None = None  # what holds the memory, if it was given to us

    def packed(self) -> Any:
        """The `PackedWeight` or `PackedFilter` of the values as they are now."""
        if self._memory is not None:
            with planning_lock:
                self._catch_up()
        return self._packed

    @property
    def version(self) -> int:
        """It grows whenever the values have changed, by any route."""
        self.packed()
        return self._version

    @property
    def format(self) -> str | None:
        return getattr(self.packed(), "quantize", None)

    def table(self) -> np.ndarray | None:
        return self._known if self._has_table else None

    @property
    def is_lent(self) -> bool:
        """Whether its values may change without any of its attributes changing."""
        return self._memory is not None

    def read(self) -> Tensor:
        """The values, for one use that neither changes them nor keeps them."""
        with planning_lock:
            values = self._unpacked() if self._memory is None else self._memory
        return _tensor(_bits(values), self.form.dtype)

    def lend(self) -> Tensor:
        """A tensor to which writes take effect. Its memory is freed with its last alias."""
        with planning_lock:
            if (bits := self._loan and self._loan()) is None:
                self._loan = None
                if self._memory is None:
                    self._memory = self._unpacked() if self._known is None else self.form.copy_of(self._known)
                bits = _bits(self._memory)
                self._loan = weakref.ref(bits, self._take_back)
        return _tensor(bits, self.form.dtype)

    def is_lent_as(self, tensor: Tensor) -> bool:
        memory = self._memory
        return memory is not None and (Form.of(tensor), tensor.data_ptr()) == (self.form, memory.ctypes.data)

    def take(self, values: Tensor, is_table: bool = False) -> Self:
        """Fill a new store with memory that nobody else uses. It is packed when first needed."""
        self._memory, self._has_table, self._is_changed = arrays.of(values)[0], is_table, self._packed is None
        return self

    def successor(self, values: Tensor) -> Self:
        """The store of the same layer's weight after ``weight.data = values``."""
        store = self._like(Form.of(values)).take(values, self._has_table)
        store._assigned = values
        return store

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """What is packed never changes, so copies share it."""
        twin = self._like(self.form)
        twin._packed, twin._has_table = self.packed(), self._has_table
        twin._known = self._known if self._has_table else None
        return twin

    def _like(self, form: Form) -> Self:
        raise NotImplementedError

    def _pack(self, values: np.ndarray) -> Any:
        raise NotImplementedError

    def _unpacked(self) -> np.ndarray:
        return self.form.copy_of(self._packed.unpack()) if self._known is None else self._known

    def _catch_up(self) -> None:
        if (memory := self._memory) is None:
            return
        # Asked first, since a borrower may write and then let go.
        borrowed = self._loan and self._loan()
        may_change = borrowed is not None or (self._assigned is not None and _is_shared(self._assigned))
        if self._is_changed or not _have_same_bits(memory, self._unpacked()):
            self._packed, self._known, self._is_changed = self._pack(memory), None, False
            self._version += 1
        if self._known is None and (may_change or self._has_table):
            self._known = self.form.copy_of(memory)
        if not may_change:
            self._drop_memory()

    def _take_back(self, loan: Any) -> None:
        """Changed memory stays until a kernel needs the weight, since more writes may follow."""
        with planning_lock:
            if loan is self._loan and self._assigned is None and not self._is_changed:
                self._is_changed = not _have_same_bits(self._memory, self._unpacked())
                if not self._is_changed:
                    self._drop_memory()

    def _drop_memory(self) -> None:
        self._loan = self._memory = self._assigned = None
        if not self._has_table:
            self._known = None


def _quantized(values: np.ndarray, quantize: str | None) -> fastnorm.PackedWeight | None:
    """None if no format holds such values."""
    for format in (quantize, _FORMAT_FOR_ANY_SIZE) if quantize and values.dtype != np.float64 else ():
        with contextlib.suppress(ValueError):
            return fastnorm.pack_weight(values, quantize=format)
    return None


class MatrixStore(Store):
    """A linear layer's weight, of shape ``(out_features, in_features)``."""

    def __init__(
        self, form: Form, packed: Any = None, table: Tensor | None = None, quantize: str | None = None
    ) -> None:
        super().__init__(form, packed, table)
        self._quantize = quantize  # for the first packing
        self._parts: tuple[Any, dict[tuple[int, int], fastnorm.PackedWeight]] = None, {}

    def rows(self, start: int, stop: int) -> fastnorm.PackedWeight:
        """Some output features, packed by themselves. They are kept until the weight changes."""
        whole, (source, parts) = self.packed(), self._parts
        if source is not whole:
            self._parts = whole, (parts := {})
        if (start, stop) not in parts:
            values = whole.unpack()[start:stop]
            parts[start, stop] = _quantized(values, whole.quantize) or fastnorm.pack_weight(values)
        return parts[start, stop]

    def successor(self, values: Tensor) -> Self:
        store = super().successor(values)
        # A quantised weight stays so if `values` are only its own, cast to another type.
        if values.shape == self.form.shape and values.dtype != torch.float64 and (packed := self.packed()).quantize:
            store._packed, store._is_changed = packed, False
            store._known = store.form.copy_of(self._unpacked()) if self._has_table else None
        return store

    def __reduce__(self) -> tuple[Any, ...]:
        return stored("matrix", *self.form, self.packed(), self.read() if self._has_table else None)

    def _like(self, form: Form) -> Self:
        return type(self)(form)

    def _pack(self, values: np.ndarray) -> fastnorm.PackedWeight:
        if self._packed is None:
            packed = _quantized(values, self._quantize)
        else:
            # Rounding again would undo any change smaller than a step, such as a merged adapter's.
            packed = _quantized(values, self._packed.quantize)
            if packed and not np.array_equal(self.form.copy_of(packed.unpack()), values):
                packed = None
        return packed or fastnorm.pack_weight(narrowest(values))


class FilterStore(Store):
    """A convolution's weight."""

    def __init__(self, form: Form, packed: Any, groups: int, transposed: bool) -> None:
        super().__init__(form, packed)
        self._groups, self._transposed = groups, transposed

    def __reduce__(self) -> tuple[Any, ...]:
        return stored("filter", *self.form, self.packed(), self._groups, self._transposed)

    def _like(self, form: Form) -> Self:
        return type(self)(form, None, self._groups, self._transposed)

    def _pack(self, values: np.ndarray) -> fastnorm.PackedFilter:
        return fastnorm.pack_filter(values, groups=self._groups, transposed=self._transposed)


@rebuilds("matrix")
def _stored_matrix(shape: Any, strides: Any, dtype: torch.dtype, packed: Any, table: Tensor | None) -> Store:
    return MatrixStore(Form(shape, strides, dtype), packed, table if table is not None and table.is_cpu else None)


@rebuilds("filter")
def _stored_filter(shape: Any, strides: Any, dtype: torch.dtype, packed: Any, groups: int, transposed: bool) -> Store:
    return FilterStore(Form(shape, strides, dtype), packed, groups, transposed)
