"""A model's inputs, outputs and options, as ONNX Runtime spells them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from fastnorm.onnx._tensors import dtype_of


def _spelled(kind: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        return onnx.TensorProto.DataType.Name(code).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"


@dataclass(frozen=True)
class NodeArg:
    """An input or an output: its ``name``, its ``type`` such as "tensor(float)", and its ``shape``.

    An open axis is its name, or None.
    """

    name: str
    type: str
    shape: list[int | str | None]


class Port:
    """What a model declares of an input or an output."""

    def __init__(self, declared: onnx.ValueInfoProto) -> None:
        tensor, self.name, self.type = declared.type.tensor_type, declared.name, _spelled(declared.type)
        self.dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
        sizes = [
            each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param or None
            for each in tensor.shape.dim
        ]
        self.sizes = sizes if tensor.HasField("shape") else None
        self._fixed = [(axis, size) for axis, size in enumerate(sizes) if type(size) is int]

    def described(self) -> NodeArg:
        return NodeArg(self.name, self.type, list(self.sizes or ()))

    def checked(self, value: Any) -> Any:
        if self.dtype is None:
            return value
        if type(value) is not np.ndarray or value.dtype != self.dtype:
            value = self._converted(value)
        if self.sizes is not None:
            shape = value.shape
            if len(shape) != len(self.sizes) or any(shape[axis] != size for axis, size in self._fixed):
                raise ValueError(f"input {self.name!r} has shape {shape}, expected {self.sizes}")
        return value

    def _converted(self, value: Any) -> np.ndarray:
        """Python's numbers take the declared type if they are of its kind. An array must have it."""
        assert self.dtype is not None
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"input {self.name!r} is a masked array, expected one whose values all count")
        try:
            array = np.asarray(value)
            is_literal = isinstance(value, (list, tuple, int, float))
            if is_literal and (
                not array.size or np.can_cast(array.dtype, self.dtype, "same_kind") or array.dtype.kind == "i"
            ):
                return np.array(value, self.dtype)
        except (OverflowError, ValueError) as error:
            raise ValueError(f"input {self.name!r} is no array of {self.type}: {error}") from None
        if not np.can_cast(array.dtype, self.dtype, "equiv") and (array.dtype.kind, self.dtype.kind) != ("U", "O"):
            raise TypeError(f"input {self.name!r} has type {array.dtype}, expected {self.dtype}")
        return array.astype(self.dtype, copy=False)


@dataclass(frozen=True)
class ModelMetadata:
    """What a file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> ModelMetadata:
        names = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
        return cls(*names, model.model_version, {each.key: each.value for each in model.metadata_props})


class GraphOptimizationLevel(enum.IntEnum):
    """ONNX Runtime's levels, which have no effect here."""

    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_LAYOUT, ORT_ENABLE_ALL = 0, 1, 2, 3, 99


class ExecutionMode(enum.IntEnum):
    """ONNX Runtime's modes, which have no effect here."""

    ORT_SEQUENTIAL, ORT_PARALLEL = 0, 1


@dataclass
class SessionOptions:
    """A session's options. Any other attribute of ONNX Runtime's may be set too, and has no effect.

    Attributes
    ----------
    intra_op_num_threads : int
        The most threads that a call uses. With 0, that is `fastnorm.get_num_threads`.
    """

    intra_op_num_threads: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keep one of ONNX Runtime's settings, which has no effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Return a setting that was added."""
        return self._entries[key]


class RunOptions:
    """ONNX Runtime's options for one call. Any attribute may be set, and has no effect."""


PROVIDER = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    """Return ``["CPUExecutionProvider"]``."""
    return [PROVIDER]


def get_device() -> str:
    """Return ``"CPU"``."""
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Accept ONNX Runtime's level of logging, which has no effect."""
