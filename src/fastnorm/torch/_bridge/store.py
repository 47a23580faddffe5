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
from fastnorm._graph.packed import in_whole_panels, narrowest_type, packed_narrowly, stacked, unstacked
from fastnorm._runtime.jit import planning_lock
from fastnorm.torch._bridge.host import DTYPES, arrays
from fastnorm.torch._bridge.pages import unmap_file_pages
from fastnorm.torch._bridge.pickles import Compact, rebuilds, stored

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
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (self.shape, self.strides))
        return Form(shape, strides, self.dtype)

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
    """All the tensors that show one weight share its store."""

    def __init__(self, form: Form, packed: Any = None) -> None:
        self.form, self._packed, self._version = form, packed, 0
        self._known: Any = None  # a copy of what was packed, to compare the memory with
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

    def unpack(self, packed: Any) -> np.ndarray:
        """The values in something that `packed` has returned."""
        return packed.unpack()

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

    def take(self, values: Tensor) -> Self:
        """Fill a new store with memory that nobody else uses. It is packed when first needed."""
        self._memory, self._is_changed = arrays.of(values)[0], self._packed is None
        return self

    def successor(self, values: Tensor) -> Self:
        """The store of the same layer's weight after ``weight.data = values``."""
        store = self._like(Form.of(values)).take(values)
        store._assigned = values
        return store

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """What is packed never changes, so copies share it."""
        twin = self._like(self.form)
        twin._packed = self.packed()
        return twin

    def _like(self, form: Form) -> Self:
        raise NotImplementedError

    def _pack(self, values: np.ndarray) -> Any:
        raise NotImplementedError

    def _unpacked(self) -> np.ndarray:
        return self.form.copy_of(self.unpack(self._packed)) if self._known is None else self._known

    def _catch_up(self) -> None:
        if (memory := self._memory) is None:
            return
        # Asked first, since a borrower may write and then let go.
        borrowed = self._loan and self._loan()
        may_change = borrowed is not None or (self._assigned is not None and _is_shared(self._assigned))
        if self._is_changed or not _have_same_bits(memory, self._unpacked()):
            self._packed, self._known, self._is_changed = self._pack(memory), None, False
            self._version += 1
            unmap_file_pages(memory)
        if self._known is None and may_change:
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
        self._loan = self._memory = self._assigned = self._known = None


class ProductStore(Store):
    """A weight that is held as one `PackedWeight`, perhaps quantised."""

    def __init__(self, form: Form, packed: Any = None, quantize: str | None = None) -> None:
        super().__init__(form, packed)
        self._quantize = quantize  # for the first packing

    def successor(self, values: Tensor) -> Self:
        store = super().successor(values)
        # A quantised weight stays so if `values` are only its own, cast to another type.
        if values.shape == self.form.shape and values.dtype != torch.float64 and (packed := self.packed()).quantize:
            store._packed, store._is_changed = packed, False
        return store

    def _like(self, form: Form) -> Self:
        return type(self)(form)

    def _pack_as(self, values: np.ndarray, format: str | None) -> fastnorm.PackedWeight:
        raise NotImplementedError

    def _quantized(self, values: np.ndarray, quantize: str | None) -> fastnorm.PackedWeight | None:
        """None if no format holds such values."""
        for format in (quantize, _FORMAT_FOR_ANY_SIZE) if quantize and values.dtype != np.float64 else ():
            with contextlib.suppress(ValueError):
                return self._pack_as(values, format)
        return None

    def _pack(self, values: np.ndarray) -> fastnorm.PackedWeight:
        if self._packed is None:
            packed = self._quantized(values, self._quantize)
        else:
            # Rounding again would undo any change smaller than a step, such as a merged adapter's.
            packed = self._quantized(values, self._packed.quantize)
            if packed and not np.array_equal(self.form.copy_of(self.unpack(packed)), values):
                packed = None
        return packed or self._pack_as(values, None)


class MatrixStore(ProductStore):
    """A linear layer's weight, of shape ``(out_features, in_features)``, or an embedding's table, or both."""

    _parts: tuple[Any, Any] = None, None

    def rows(self, start: int, stop: int) -> fastnorm.PackedWeight:
        """Some output features, packed by themselves. They are kept until the weight changes."""
        whole, (source, parts) = self.packed(), self._parts
        if source is not whole:
            self._parts = whole, (parts := {})
        if (start, stop) not in parts:
            values = whole.unpack()[start:stop]
            parts[start, stop] = self._quantized(values, whole.quantize) or fastnorm.pack_weight(values)
        return parts[start, stop]

    def __reduce__(self) -> tuple[Any, ...]:
        return stored("matrix", *self.form, Compact(self.packed()))

    def _pack_as(self, values: np.ndarray, format: str | None) -> fastnorm.PackedWeight:
        return fastnorm.pack_weight(values, quantize=format) if format else packed_narrowly(values)


class StackStore(ProductStore):
    """The weights of a mixture's experts, of shape ``(experts, out_features, in_features)``."""

    def unpack(self, packed: Any) -> np.ndarray:
        return unstacked(packed, self.form.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return stored("stack", *self.form, Compact(self.packed()))

    def _pack_as(self, values: np.ndarray, format: str | None) -> fastnorm.PackedWeight:
        dtype = values.dtype if format else narrowest_type(values)
        matrices = (in_whole_panels(each.astype(dtype, copy=False)) for each in values)
        return stacked((fastnorm.pack_weight(each, quantize=format) for each in matrices), *values.shape[:2])


class FilterStore(Store):
    """A convolution's weight."""

    def __init__(self, form: Form, packed: Any, groups: int, transposed: bool) -> None:
        super().__init__(form, packed)
        self._groups, self._transposed = groups, transposed

    def __reduce__(self) -> tuple[Any, ...]:
        return stored("filter", *self.form, Compact(self.packed()), self._groups, self._transposed)

    def _like(self, form: Form) -> Self:
        return type(self)(form, None, self._groups, self._transposed)

    def _pack(self, values: np.ndarray) -> fastnorm.PackedFilter:
        return fastnorm.pack_filter(values, groups=self._groups, transposed=self._transposed)


@rebuilds("matrix")
def _stored_matrix(shape: Any, strides: Any, dtype: torch.dtype, packed: Any, table: Any = None) -> Store:
    """Some files hold a tied weight a second time, as a table of floats."""
    return MatrixStore(Form(shape, strides, dtype), packed)


@rebuilds("stack")
def _stored_stack(shape: Any, strides: Any, dtype: torch.dtype, packed: Any) -> Store:
    return StackStore(Form(shape, strides, dtype), packed)


@rebuilds("filter")
def _stored_filter(shape: Any, strides: Any, dtype: torch.dtype, packed: Any, groups: int, transposed: bool) -> Store:
    return FilterStore(Form(shape, strides, dtype), packed, groups, transposed)
