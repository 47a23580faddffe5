"""Opening models that were pickled in format 1, which named private modules and held packed weights as attributes.

Importing this file gives those names a meaning again, whether or not their modules still exist.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from fastnorm.torch import _models
from fastnorm.torch._bridge.packed import packed_parameter
from fastnorm.torch._bridge.store import Form, MatrixStore
from fastnorm.torch._packing import give_filter_a_store, give_matrix_a_store, matrices_of

_NEW = {"Rewritten": _models.new_converted_block, "FrozenRewritten": _models.new_optimized_block}


class _Unopened(nn.Module):
    """A module until its state arrives. Its tensors may still be empty then, so no value is read here."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        role, original = vars(self).pop("_stored_parts")
        self.__class__ = type(_NEW.get(role, _models.new_layer)(original))
        packed: Any = state.pop("_packed", None) if "Frozen" in role else None
        quantize = state.pop("_quantize", None) if "Frozen" in role else None
        if role == "FrozenLinear":
            form = Form(shape := packed.weight.shape, (shape[1], 1), state["_parameters"].pop("_kind").dtype)
            state["_parameters"] = {"weight": packed_parameter(MatrixStore(form, packed.weight))} | state["_parameters"]
        original.__setstate__(self, state)
        if role in ("FrozenConv", "FrozenConvTranspose"):
            give_filter_a_store(self)
        elif role in ("FrozenAttention", "FrozenRewritten"):
            for matrix in matrices_of(self):
                if type(matrix.weight) is nn.Parameter:
                    give_matrix_a_store(matrix, quantize)


def _new_mixed(format: int, layer: type, original: type) -> nn.Module:
    if format != 1:
        raise ValueError(f"this model was saved in format {format!r}, expected 1")
    module = object.__new__(_Unopened)
    vars(module)["_stored_parts"] = layer.__name__, original
    return module


class _Geometry(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_Geometry":
        return super().__new__(cls, fields)


def _roles(*names: str) -> dict[str, type]:
    return {name: type(name, (), {}) for name in names}


_NAMES: dict[str, dict[str, Any]] = {
    "_layer": {"new_mixed": _new_mixed},
    "_frozen": _roles("FrozenLinear", "FrozenConv", "FrozenConvTranspose", "FrozenAttention"),
    "_rewritten": _roles("Rewritten", "FrozenRewritten"),
    "_packed": {"PackedLinear": SimpleNamespace, "PackedConvolution": SimpleNamespace},
    "_convolutions": {"Geometry": _Geometry},
    "_huggingface": {"AttentionConfig": lambda config: config},
}

for _name, _members in _NAMES.items():
    _module = sys.modules.setdefault(f"fastnorm.torch.{_name}", ModuleType(f"fastnorm.torch.{_name}"))
    vars(_module).update(_members | vars(_module))
