"""A packed weight as PyTorch sees it: a tensor with the original's shape and type, and no memory of its own.

A tensor is packed if its type is `PackedTensor`. Then ``tensor.store.packed()`` is what the kernels read,
``tensor.is_transposed`` says whether the tensor has its last two axes swapped, and ``tensor.store.version``
counts changes.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves, tree_map_only

import fastnorm
from fastnorm._graph.packed import grouped_linear, look_up
from fastnorm.torch._bridge.host import FLOATS, arrays, infer
from fastnorm.torch._bridge.pickles import rebuilds, stored
from fastnorm.torch._bridge.routes import REFUSALS, is_captured, recording, require
from fastnorm.torch._bridge.store import FilterStore, Form, MatrixStore, ProductStore, StackStore, Store, for_real

aten = torch.ops.aten

_dispatch_key: Any = torch._C._parse_dispatch_key

# ``plain.data = packed`` copies a null address and the dispatch keys. With this key, using it raises, and cannot crash.
_NO_KERNELS = torch._C.DispatchKeySet(_dispatch_key("CustomRNGKeyId"))
_TOKENS = {dtype: torch.zeros((), dtype=dtype, device="cpu") for dtype in FLOATS}
_OWN_ATTRIBUTES = {"store", "is_transposed", "_pinned"}


def can_be_packed(values: Tensor) -> bool:
    if type(values) not in (Tensor, nn.Parameter) or values.layout is not torch.strided or values.is_nested:
        return False
    is_readable = values.is_cpu and values.dtype in FLOATS and values.numel() > 0 and not values.is_neg()
    return is_readable and torch.empty_like(values, device="meta").stride() == values.stride()  # it is dense


def multiply(x: Tensor, weight: fastnorm.PackedWeight, bias: Any) -> Tensor:
    rows, bias = arrays.of(x, bias)
    return infer((*rows.shape[:-1], weight.shape[0]), x.dtype, fastnorm.linear, rows, weight, bias)


class _TracedStore:
    """Stands for a store while `torch.compile` or `torch.export` traces, which put their own tensor in its place."""

    def __init__(self, values: Tensor, token: Tensor | None = None) -> None:
        self.form, self._values, self.token = Form.of(values), values, token

    def lend(self) -> Tensor:
        return self._values

    read = lend


def _is_torchscript_tracing() -> bool:
    return torch.jit._trace._trace_module_map is not None or torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()


def pin_for_torchscript(things: Iterable[Any]) -> None:
    """It saves a tensor straight from its storage, so each packed one gets a real storage from now on."""
    for thing in things:
        if type(thing) is PackedTensor and isinstance(thing.store, Store):
            torch._functionalize_unsafe_set(thing, thing._pin())


def _traced_convolution(*arguments: Any) -> Tensor:
    """TorchScript records only the operator beneath `convolution`, and has stopped looking by the time that we run."""
    with torch._C._SetExcludeDispatchKeyGuard(_dispatch_key("Tracer"), False):
        y: Tensor = aten._convolution.default(*arguments, False, False, True, True)  # cuDNN's options
    return y


def traceable(weight: Any) -> Any:
    """``make_fx(pre_dispatch=True)`` takes no subclass of Tensor as a constant."""
    is_constant = type(weight) is PackedTensor and not is_dynamo_compiling() and isinstance(weight.store, Store)
    return weight.data if is_constant and _len_torch_dispatch_stack_pre_dispatch() else weight


def whole_products(function_name: str) -> Any:
    """A context for a call that wants no gradient.

    Autograd would turn the product of a sliced batch into `bmm` on views of the weight, and so unpack it.
    """
    is_product = function_name in ("linear", "matmul")
    return torch._C._AutoDispatchBelowAutograd() if is_product else contextlib.nullcontext()


def _on_loan(name: str) -> Callable[..., Any]:
    """A method whose result keeps the memory alive."""
    return lambda self, *args, **kwargs: getattr(self.view_as(self), name)(*args, **kwargs)


class PackedTensor(Tensor):
    """Products run on the packed form. Any other read unpacks for that one use, and a view or a write takes a loan."""

    store: Any
    is_transposed: bool
    _pinned: Tensor | None = None

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, store: Any, is_transposed: bool = False) -> Self:
        shape, strides, dtype = store.form.transposed() if is_transposed else store.form
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls, shape, strides, dtype=dtype, device=torch.device("cpu"), _extra_dispatch_keys=_NO_KERNELS
            )
        if isinstance(store, Store):
            torch._C._set_throw_on_mutable_data_ptr(self)
        self.store, self.is_transposed = store, is_transposed
        return self

    def __init__(self, store: Any, is_transposed: bool = False) -> None:
        pass

    def _oriented(self, values: Tensor) -> Tensor:
        if not self.is_transposed:
            return values
        with for_real():
            return values.mT

    def _read(self) -> Tensor:
        return self._oriented(self.store.read())

    @property
    def _lent(self) -> Tensor:
        return self._oriented(self.store.lend())

    @property
    def _token(self) -> Tensor:
        return _TOKENS[self.dtype] if isinstance(self.store, Store) else self.store.token

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if _is_torchscript_tracing():
            pin_for_torchscript(tree_leaves((args, kwargs)))
            for module in torch.jit._trace._trace_module_map or ():  # a trace also stores the layers that it skips
                pin_for_torchscript(module._parameters.values() if isinstance(module, nn.Module) else ())
            if operator is aten.convolution.default:
                return _traced_convolution(*args)
        elif operator in _ON_THE_PACKED_FORM:
            try:
                return _ON_THE_PACKED_FORM[operator](*args, **kwargs)
            except REFUSALS:
                pass
        return _on_plain_values(operator, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self._lent

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, Tensor):
            raise TypeError(f"data is a {type(values).__name__}, expected a tensor")
        if isinstance(values, PackedTensor):
            self._show(values.store, values.is_transposed)
        elif not can_be_packed(values) or values.dim() != self.dim():
            self._become_plain(values)
        elif not self.store.is_lent_as(own := self._oriented(values.detach())):
            storage = values.untyped_storage()
            if storage.resizable() and not storage.is_shared():
                self._show(self.store.successor(own.data), self.is_transposed)
            else:  # an array, a file or another process may hold it for ever
                self._become_plain(values)

    def _show(self, store: Store, is_transposed: bool) -> None:
        Tensor.data.__set__(self, PackedTensor(store, is_transposed))  # type: ignore[attr-defined]
        self.store, self.is_transposed = store, is_transposed
        if self._pinned is not None:
            self._pinned = None
            pin_for_torchscript([self])

    def _become_plain(self, values: Tensor) -> None:
        plain = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values.detach()
        vars(plain).update(self._attributes())
        torch.utils.swap_tensors(self, plain)

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}

    def _pin(self) -> Tensor:
        """An address has to stay good for as long as this tensor lives."""
        if self._pinned is None:
            self._pinned = self._lent
        return self._pinned

    def data_ptr(self) -> int:
        return self._pin().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        is_real = isinstance(self.store, Store) and not torch.compiler.is_compiling()
        return self._pin().untyped_storage() if is_real else super().untyped_storage()

    numpy, __dlpack__ = _on_loan("numpy"), _on_loan("__dlpack__")

    def apply_(self, function: Callable[..., Any]) -> Self:
        self.view_as(self).apply_(function)
        return self

    def share_memory_(self) -> Self:
        self._become_plain(self._read().clone().share_memory_())
        return self

    def is_shared(self) -> bool:
        return False

    def tolist(self) -> list[Any]:
        return self._read().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        values = self._read().detach()
        return repr(nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = PackedTensor(copy.deepcopy(self.store, memo), self.is_transposed).requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A state dict's entries are stored as ordinary tensors, which open without fastnorm."""
        if not isinstance(self, nn.Parameter):
            return self._read().clone().__reduce_ex__(protocol)
        return stored("weight", self.store, self.is_transposed, self.requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        """Dynamo reads what is named here at each call. The recorder gets the weight itself, and needs no values."""
        return ["_token" if recording.depth else "_lent"], bool(recording.depth)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], is_token: bool, shape: Any, strides: Any) -> Tensor:
        if is_token:
            return PackedTensor(_TracedStore(inner["_token"].new_empty_strided(shape, strides), inner["_token"]))
        return PackedTensor(_TracedStore(inner["_lent"]))


@rebuilds("weight")
def packed_parameter(store: Store, is_transposed: bool = False, requires_grad: bool = False) -> Tensor:
    return nn.Parameter(PackedTensor(store, is_transposed), requires_grad)


def matrix_of(x: Any, weight: Any, bias: Any, is_transposed: bool = False) -> Any:
    """The store of `weight`, if the packed kernel computes this layer as PyTorch would."""
    require(type(weight) is PackedTensor and type(weight.store) is MatrixStore)
    require(weight.is_transposed is is_transposed and type(x) is Tensor)
    shape, _, dtype = weight.store.form
    require(x.dtype is dtype and (bias is None or (bias.dtype is dtype and bias.shape == shape[:1])))
    return weight.store


def filter_of(x: Tensor, weight: Any, bias: Any) -> Any:
    """The same for a convolution of a batch."""
    require(type(weight) is PackedTensor and type(weight.store) is FilterStore)
    shape, _, dtype = weight.store.form
    require(x.dim() == len(shape) and x.dtype is dtype and (bias is None or bias.dtype is dtype))
    return weight.store


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    require(not weight.requires_grad)  # or training would pack at every step
    require(not is_captured())
    return multiply(x, matrix_of(x, weight, bias, is_transposed).packed(), bias)


def _addmm(bias: Any, x: Tensor, weight: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    require(x.dim() == 2 and beta == alpha == 1)
    return _product(x, weight, bias, is_transposed=True)


def _detached(weight: PackedTensor) -> Tensor:
    alias = PackedTensor(weight.store, weight.is_transposed)
    alias._pinned = weight._pinned  # `Module.to` puts such an alias in a parameter's place
    return alias


def _grouped_product(x: Tensor, weight: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    require(type(weight) is PackedTensor and type(weight.store) is StackStore and weight.is_transposed)
    require(not weight.requires_grad and not is_captured() and bias is out_dtype is None)
    (groups, features, depth), _, dtype = weight.store.form
    require(type(x) is type(offs) is Tensor and x.dtype is dtype is not torch.float64 and offs.dtype is torch.int32)
    require(x.shape[1:] == (depth,) and offs.shape == (groups,))
    rows, ends = arrays.of(x, offs)
    return infer((len(x), features), dtype, grouped_linear, rows, weight.store.packed(), ends)


def _looked_up(table: Any, indices: Any, wraps: bool = False) -> Tensor:
    require(type(table) is PackedTensor and type(table.store) is MatrixStore and not table.is_transposed)
    require(type(indices) is Tensor and indices.dtype in (torch.int64, torch.int32))
    require(not table.requires_grad and not is_captured())
    shape = (*indices.shape, table.shape[1])
    return infer(shape, table.dtype, look_up, table.store.packed(), *arrays.of(indices.long()), wraps)


def _transposed(weight: PackedTensor, *axes: int) -> Tensor:
    """If these are its last two."""
    rank = weight.dim()
    require(isinstance(weight.store, ProductStore) and all(-rank <= axis < rank for axis in axes))
    require(sorted(axis % rank for axis in axes) == [rank - 2, rank - 1])
    return PackedTensor(weight.store, not weight.is_transposed)


def _permuted(weight: PackedTensor, axes: list[int]) -> Tensor:
    require(axes == ([1, 0] if weight.dim() == 2 else [0, 2, 1]))
    return _transposed(weight, -2, -1)


_ON_THE_PACKED_FORM: dict[Any, Callable[..., Tensor]] = {
    aten.detach.default: _detached,
    aten.embedding.default: lambda table, indices, *_, **__: _looked_up(table, indices),
    aten.index.Tensor: lambda table, indices: _looked_up(table, indices[0] if len(indices) == 1 else None, wraps=True),
    aten.t.default: lambda weight: _transposed(weight, 0, 1),
    aten.transpose.int: _transposed,
    aten.permute.default: _permuted,
    aten._grouped_mm.default: _grouped_product,
    aten.linear.default: lambda x, weight, bias=None: _product(x, weight, bias, is_transposed=False),
    aten.matmul.default: lambda x, weight: _product(x, weight, None, is_transposed=True),
    aten.mm.default: lambda x, weight: _addmm(None, x, weight),
    aten.addmm.default: _addmm,
}


def _on_plain_values(operator: Any, args: Any, kwargs: Any) -> Any:
    parameters = operator._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    aliased = tree_leaves([given.get(each.name) for each in parameters if each.alias_info])
    borrowers = {id(each) for each in aliased if isinstance(each, PackedTensor)}
    if borrowers and torch.Tag.inplace_view in operator.tags:
        raise RuntimeError(f"{operator} cannot reshape a packed weight in place: assign to its `.data` instead")
    # In inference mode, `to`, `contiguous` and their like arrive whole, and may return the weight itself.
    if borrowers and (y := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return y
    originals = {}

    def plain(weight: PackedTensor) -> Tensor:
        values = weight._lent if id(weight) in borrowers else weight._read()
        originals[id(values)] = weight
        return values

    args, kwargs = tree_map_only(PackedTensor, plain, (args, kwargs))
    y = operator(*args, **kwargs)
    return tree_map_only(Tensor, lambda each: originals.get(id(each), each), y) if operator._schema.is_mutable else y
