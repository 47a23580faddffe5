"""Reading a GGUF file a little at a time.

`gguf.GGUFReader` makes several arrays for each token, and maps the file, whose pages then count as our memory.
"""

import math
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as _Type
from gguf import GGUFValueType as _Value

TOKENS = "tokenizer.ggml.tokens"
FLOATS = {_Type.F32: np.dtype(np.float32), _Type.F16: np.dtype(np.float16), _Type.BF16: np.dtype(ml_dtypes.bfloat16)}
_NUMBERS = {kind: np.dtype(dtype).newbyteorder("<") for kind, dtype in gguf.GGUFReader.gguf_scalar_to_np.items()}
_VERSIONS = 2, 3


class StoredTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: _Type
    path: Path
    start: int

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        block, size = gguf.GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block * size

    def rows(self, chosen: slice) -> np.ndarray:
        """As bytes. All axes but the last count as one."""
        first, stop, _ = chosen.indices(self.row_count)
        data = np.fromfile(
            self.path, np.uint8, (stop - first) * self.row_bytes, offset=self.start + first * self.row_bytes
        )
        return data.reshape(stop - first, self.row_bytes)

    def as_floats(self, rows: np.ndarray) -> np.ndarray:
        try:
            return gguf.dequantize(rows, self.type)
        except NotImplementedError:
            raise ValueError(f"{self.name} has the type {self.type.name}, which gguf cannot dequantise") from None

    def floats(self) -> np.ndarray:
        return self.as_floats(self.rows(slice(None))).reshape(self.shape)


class _Header:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._left = stream, size

    def take(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise ValueError("it ends within its header: the file is cut short or damaged")
        return self._stream.read(count)

    def integers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def _items(self, kind: int, count: int, is_kept: bool = True) -> list[Any]:
        if kind == _Value.STRING:
            strings = (self.string() for _ in range(count))
            return [each for each in strings if is_kept]
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}: the file is damaged")
        dtype = _NUMBERS[_Value(kind)]
        data = self.take(count * dtype.itemsize)
        return np.frombuffer(data, dtype).tolist() if is_kept else []

    def entry(self) -> tuple[str, Any]:
        """Of the tokenizer's long lists, only the tokens are kept."""
        key, (kind,) = self.string(), self.integers("I")
        if kind != _Value.ARRAY:
            return key, self._items(kind, 1)[0]
        kind, count = self.integers("IQ")
        return key, self._items(kind, count, is_kept=key == TOKENS or not key.startswith("tokenizer."))

    def tensor(self, path: Path) -> StoredTensor:
        name, (rank,) = self.string(), self.integers("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"a tensor has {rank} axes, expected 1 to 4: the file is damaged")
        *sizes, kind, start = self.integers(f"{rank}QIQ")
        if kind not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name} has the unknown type {kind}: the file is damaged, or needs a newer gguf")
        if 0 in sizes or sizes[0] % gguf.GGML_QUANT_SIZES[_Type(kind)][0]:
            raise ValueError(f"{name} has the shape {sizes[::-1]}, expected whole blocks: the file is damaged")
        return StoredTensor(name, tuple(sizes[::-1]), _Type(kind), path, start)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    size = path.stat().st_size
    with path.open("rb") as stream:
        header = _Header(stream, size)
        if (magic := header.take(min(size, 4))) != b"GGUF":
            raise ValueError(f"it starts with {magic!r}, expected the magic bytes b'GGUF'")
        version, tensor_count, entry_count = header.integers("IQQ")
        if version not in _VERSIONS:
            raise ValueError(f"it has version {version}, expected one of {_VERSIONS}, little-endian")
        entries = dict(header.entry() for _ in range(entry_count))
        tensors = [header.tensor(path) for _ in range(tensor_count)]
        alignment = entries.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r}, expected a positive integer")
        end = data = stream.tell() + -stream.tell() % alignment
    tensors = sorted((each._replace(start=data + each.start) for each in tensors), key=lambda each: each.start)
    for each in tensors:
        if each.start < end or each.start % alignment:
            raise ValueError(f"{each.name} is misaligned or overlaps another tensor: the file is damaged")
        if (end := each.start + each.row_count * each.row_bytes) > size:
            raise ValueError(f"{each.name} ends at byte {end} of {size}: the file is truncated or damaged")
    return entries, {each.name: each for each in tensors}


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.entries, self.tensors = _read(path)
        count = self.entries.get("split.count", 1)
        if type(count) is int and count > 1:
            if not (first := re.fullmatch(r"(.*)-00001-(of-\d+\.gguf)", path.name)):
                raise ValueError(f"it is one of {count} parts, expected the first, named as *-00001-of-*.gguf")
            for part in range(2, count + 1):
                self.tensors |= _read(path.with_name(f"{first[1]}-{part:05}-{first[2]}"))[1]
        self.architecture = str(self.entries.get("general.architecture"))

    def setting(self, key: str, default: Any = None) -> Any:
        """One of the architecture's own."""
        return self.entries.get(f"{self.architecture}.{key}", default)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise ValueError(f"it lacks the tensor {name}")
        return self.tensors[name]
