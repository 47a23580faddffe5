"""A GGUF file's tensors as a model's parameters. Matrices go from the file to their panels a few rows at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

import fastnorm
from fastnorm._graph.packed import BLOCK_FORMATS, in_whole_panels, joined, pieces, stacked
from fastnorm.torch._bridge.packed import packed_parameter
from fastnorm.torch._bridge.store import Form, MatrixStore, StackStore
from fastnorm.torch._gguf.file import FLOATS, StoredTensor


def dequantized_types(parts: Sequence[StoredTensor]) -> set[str]:
    """Empty if the tensors that make up one weight run as they are stored."""
    types = {part.type for part in parts}
    is_served = len(types) == 1 and (parts[0].type in FLOATS or parts[0].type.name.lower() in BLOCK_FORMATS)
    return set() if is_served else {each.name for each in types}


def _rows(parts: Sequence[StoredTensor], chosen: slice) -> np.ndarray:
    """These of each part in turn: floats, or blocks as bytes."""
    if dequantized_types(parts):
        return np.concatenate([part.as_floats(part.rows(chosen)) for part in parts])
    return np.concatenate([part.rows(chosen) for part in parts]).view(FLOATS.get(parts[0].type, np.uint8))


def _packed(rows: np.ndarray, source: StoredTensor) -> fastnorm.PackedWeight:
    if rows.dtype != np.uint8:
        return fastnorm.pack_weight(rows)
    try:
        return fastnorm.pack_quantized(rows, source.type.name.lower())
    except ValueError as error:
        raise ValueError(f"in {source.name}, {error}") from None


def _in_halves(rows: np.ndarray, head: int) -> np.ndarray:
    """GGUF's Llama rotates neighbouring features of a head, and `transformers` its two halves."""
    return rows.reshape(-1, head // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def vector(source: StoredTensor, rotated_head: int | None, offset: float) -> Tensor:
    values = source.floats() - np.float32(offset)
    return nn.Parameter(torch.tensor(_in_halves(values, rotated_head) if rotated_head else values), False)


def matrix(source: StoredTensor, form: Form, rotated_head: int | None) -> Tensor:
    if rotated_head:
        packed = _packed(_in_halves(_rows([source], slice(None)), rotated_head), source)
    else:
        packed = joined((_packed(_rows([source], rows), source) for rows in pieces(*form.shape)), form.shape[0])
    return packed_parameter(MatrixStore(form, packed))


def experts(parts: Sequence[StoredTensor], form: Form) -> Tensor:
    count, each = parts[0].shape[:2]
    matrices = (in_whole_panels(_rows(parts, slice(index * each, (index + 1) * each))) for index in range(count))
    return packed_parameter(StackStore(form, stacked((_packed(rows, parts[0]) for rows in matrices), *form.shape[:2])))
