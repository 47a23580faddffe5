"""Importing through DLPack, including bfloat16, which NumPy's importer refuses."""

from typing import Any

import numpy as np

from fastnorm._runtime import dlpack
from fastnorm._simd.element import BFLOAT16


class _Bfloat16AsBits:
    """A producer that relabels another's bfloat16 as uint16. Each export is its consumer's own to change."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.is_relabelled = False

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self._producer.__dlpack__(**request)
        tensor = dlpack.tensor_in(capsule)
        if tensor is not None and (tensor.code, tensor.bits) == (dlpack.BRAIN_FLOAT, 16):
            tensor.code, self.is_relabelled = dlpack.UNSIGNED, True
        return capsule


def from_dlpack(producer: Any) -> np.ndarray:
    """An array on the producer's memory."""
    source = _Bfloat16AsBits(producer)
    array = np.from_dlpack(source)
    return array.view(BFLOAT16.dtype) if source.is_relabelled else array
