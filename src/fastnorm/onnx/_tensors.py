"""The tensors of a file as arrays."""

import math
import os
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from fastnorm._graph.ir import check_size


def dtype_of(code: int) -> np.dtype:
    if code not in helper.get_all_tensor_dtypes():
        raise ValueError(f"the element type {code} is not one of ONNX's")
    return helper.tensor_dtype_to_np_dtype(code)


def _external_file(tensor: TensorProto, location: str, model: Path | None) -> Path:
    if model is None:
        raise ValueError(
            f"tensor {tensor.name!r} lies in the file {location!r}, expected the model to be given by its path"
        )
    file = (model.parent / location).resolve()
    # A model hub's cache links the model and its data into one other folder.
    if not any(file.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise ValueError(f"tensor {tensor.name!r} lies in {location!r}, expected a file within the model's folder")
    if not file.is_file():
        raise FileNotFoundError(f"tensor {tensor.name!r} lies in {location!r}, but there is no file {file}")
    return file


def _with_external_data(tensor: TensorProto, model: Path | None) -> TensorProto:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    with _external_file(tensor, location, model).open("rb") as file:
        left = os.fstat(file.fileno()).st_size - offset
        length = int(entries.get("length", min(left, math.prod(tensor.dims) * dtype_of(tensor.data_type).itemsize)))
        if offset < 0 or not 0 <= length <= left:
            raise ValueError(f"tensor {tensor.name!r} lies beyond the end of {location!r}")
        file.seek(offset)
        return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=file.read(length))


def read_tensor(tensor: TensorProto, model: Path | None) -> np.ndarray:
    """`model` is the path of the model's file."""
    if tensor.data_location == TensorProto.EXTERNAL:
        tensor = _with_external_data(tensor, model)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"tensor {tensor.name!r} of shape {list(tensor.dims)} is damaged: {error}") from None


def read_sparse(tensor: SparseTensorProto, model: Path | None) -> np.ndarray:
    check_size(tuple(tensor.dims))
    values, indices = read_tensor(tensor.values, model), read_tensor(tensor.indices, model)
    dense = np.zeros(tensor.dims, values.dtype)
    dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense
