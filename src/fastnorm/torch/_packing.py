"""Finding the weights of a model that the kernels read packed, and packing them."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastnorm._graph.quantize import Quantize
from fastnorm.torch._bridge.packed import PackedTensor, can_be_packed, packed_parameter
from fastnorm.torch._bridge.pages import trim_heap
from fastnorm.torch._bridge.store import FilterStore, Form, MatrixStore, StackStore, Store
from fastnorm.torch._layers.convolutions import ConvLayer, ConvTransposeLayer
from fastnorm.torch._layers.layer import names_in_forward
from fastnorm.torch._layers.linear import Linear
from fastnorm.torch._layers.standard import objection
from fastnorm.torch._layers.transformer import MultiheadAttention
from fastnorm.torch._quantization import Matrix, choose_formats, table_formats

_MATRICES = "weight", "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"
_STACKS = "gate_up_proj", "up_proj", "down_proj"


def _is_packable(weight: Any) -> bool:
    return isinstance(weight, nn.Parameter) and (type(weight) is PackedTensor or can_be_packed(weight))


def _matrix_names(module: nn.Module) -> Iterator[tuple[str, bool]]:
    """Of the tensors that the module itself multiplies by, with whether each is transposed."""
    if isinstance(module, (Linear, MultiheadAttention)):
        yield from (() if objection(module) else ((name, False) for name in _MATRICES if name in module._parameters))
    elif (
        len(products := {"linear", "addmm"} & set(names := names_in_forward(module))) == 1 and "embedding" not in names
    ):
        own = [name for name, weight in module._parameters.items() if name in names and getattr(weight, "ndim", 0) == 2]
        yield from ((name, "addmm" in products) for name in own if len(own) == 1)  # a wrong guess only costs time


def _runs_grouped(module: Any) -> bool:
    """Whether it holds a `transformers` mixture's experts, and gives them to ``grouped_mm``."""
    implementation = getattr(vars(module).get("config"), "_experts_implementation", None)
    return "is_transposed" in vars(module) and implementation in ("auto", "grouped_mm")


def matrices_of(module: nn.Module) -> list[Matrix]:
    if _runs_grouped(module):
        stacks = filter(_is_packable, map(module._parameters.get, _STACKS))
        return [Matrix(each, vars(module)["is_transposed"]) for each in stacks if each is not None and each.dim() == 3]
    weights = ((operator.attrgetter(name)(module), is_transposed) for name, is_transposed in _matrix_names(module))
    return [Matrix(weight, flag) for weight, flag in weights if _is_packable(weight) and weight.dim() == 2]


def _format_of(weight: Any) -> str | None:
    return weight.store.format if type(weight) is PackedTensor else None


def _values(weight: Tensor) -> Tensor:
    return weight.clone() if type(weight) is PackedTensor else weight.data


def _become(weight: Tensor, store: Store, is_transposed: bool = False) -> Store:
    """The parameter stays the same object, and so keeps its ties and whatever else refers to it."""
    torch.utils.swap_tensors(weight, packed_parameter(store, is_transposed, weight.requires_grad))
    return store


def give_matrix_a_store(matrix: Matrix, quantize: str | None) -> Store:
    values = _values(matrix.weight).mT.data if matrix.is_transposed else _values(matrix.weight)
    store = (MatrixStore if values.dim() == 2 else StackStore)(Form.of(values), quantize=quantize).take(values)
    return _become(matrix.weight, store, matrix.is_transposed)


def give_filter_a_store(layer: Any) -> Store | None:
    if not _is_packable(weight := layer._parameters.get("weight")) or type(weight) is PackedTensor:
        return None
    return _become(weight, FilterStore(Form.of(weight), None, layer.groups, layer.transposed).take(weight.data))


def pack_weights(model: nn.Module, quantize: Quantize) -> None:
    """In place. The standard layers must have been converted."""
    products = {id(each.weight): each for module in model.modules() for each in matrices_of(module)}
    formats = zip(products.values(), choose_formats(model, [*products.values()], quantize), strict=True)
    # A weight is held twice for a moment, so the largest goes while a mapped checkpoint is still unread.
    for matrix, format in sorted(formats, key=lambda pair: -pair[0].weight.numel()):
        if type(matrix.weight) is not PackedTensor or (quantize is not None and format != _format_of(matrix.weight)):
            give_matrix_a_store(matrix, format).packed()
    for weight, format in table_formats(model, quantize):
        if id(weight) not in products and _is_packable(weight) and format != _format_of(weight):
            give_matrix_a_store(Matrix(weight, False), format).packed()
    for layer in model.modules():
        is_convolution = isinstance(layer, (ConvLayer, ConvTransposeLayer)) and not objection(layer)
        if is_convolution and (store := give_filter_a_store(layer)):
            store.packed()
    trim_heap()
