"""An example is one call of a public function. Warm-up, the demo and the tests all read a family's list of them.

Give a function one example for each path through its kernels, in sizes that leave a tail after every vector and tile,
one whose name starts with "large" that is worth several threads, and a `Demo`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from fastnorm._ops.by_name import function_of

FLOAT_TYPES = [np.dtype(scalar) for scalar in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]
FLOAT32, FLOAT64, FLOAT16, BFLOAT16 = FLOAT_TYPES

Arguments = dict[int | str, Any]  # by position or keyword


class Drawn(NamedTuple):
    """Stands for an array, which is made only when the example is used."""

    shape: tuple[int, ...]
    type: np.dtype | Literal["data", "weights", "promoted"]
    values: Callable[[np.random.Generator, tuple[int, ...], np.dtype], np.ndarray]
    convert: Callable[[Any], Any] | None = None

    def through(self, convert: Callable[[Any], Any]) -> "Drawn":
        """The function receives ``convert(array)``, such as a packed weight."""
        return self._replace(convert=convert)

    def dtype(self, data: np.dtype, weights: np.dtype) -> np.dtype:
        if not isinstance(self.type, str):
            return self.type
        promoted = data if data == weights else FLOAT64 if FLOAT64 in (data, weights) else FLOAT32
        return {"data": data, "weights": weights, "promoted": promoted}[self.type]


def _normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) if dtype == FLOAT32 else rng.standard_normal(shape).astype(dtype)


def data(*shape: int) -> Drawn:
    """Floats of the data's type."""
    return Drawn(shape, "data", _normal)


def weights(*shape: int) -> Drawn:
    """Floats of the weights' type, which may differ from the data's."""
    return Drawn(shape, "weights", _normal)


def promoted(*shape: int) -> Drawn:
    """Floats of the type that `matmul` gives for the data and the weights."""
    return Drawn(shape, "promoted", _normal)


def statistics(*shape: int) -> Drawn:
    return Drawn(shape, FLOAT64, lambda rng, size, _: rng.uniform(0.5, 1.5, size))


def bools(*shape: int) -> Drawn:
    return Drawn(shape, np.dtype(bool), lambda rng, size, _: rng.random(size) < 0.7)


def bits(*shape: int) -> Drawn:
    """A packed mask for an array of `shape`. It has no padding, so that reading one more byte is an error."""
    count = math.prod(shape)
    return Drawn(
        (-(-count // 8),), np.dtype(np.uint8), lambda rng, *_: np.packbits(rng.random(count) < 0.7, bitorder="little")
    )


class Example:
    """A function's name, a name for the case, and the arguments.

    The tests run it in each of `dtypes`. `weights_dtype` fixes the weights' type, for a test of one mixture. Warm-up
    runs all others that are not large, in every mixture; ``warms=False`` spares it a case whose kernels another
    reaches. `batch` lists the arguments whose first axis counts items that must not affect each other's bits in the
    first result.
    """

    def __init__(
        self,
        op: str,
        name: str,
        /,
        *positional: Any,
        dtypes: Sequence[np.dtype] = FLOAT_TYPES,
        weights_dtype: np.dtype | None = None,
        warms: bool = True,
        batch: Sequence[int | str] = (),
        **keywords: Any,
    ) -> None:
        self.op, self.name, self.dtypes, self.weights_dtype, self.batch = op, name, dtypes, weights_dtype, batch
        self.arguments: Arguments = dict([*enumerate(positional), *keywords.items()])
        self.drawn = {key: value for key, value in self.arguments.items() if isinstance(value, Drawn)}
        self.is_large, self.is_mixed = name.startswith("large"), weights_dtype is not None
        self.warms = warms and not self.is_large and not self.is_mixed

    @property
    def is_quantized(self) -> bool:
        keywords = (getattr(drawn.convert, "keywords", {}) for drawn in self.drawn.values())
        return any("quantize" in each or "format" in each for each in keywords)

    def __repr__(self) -> str:
        return f"{self.op}-{self.name.replace(' ', '_')}"

    def arrays(self, dtype: np.dtype = FLOAT32, weights_dtype: np.dtype | None = None) -> Arguments:
        """Draw the array arguments. They are the same every time."""
        rng, types = np.random.default_rng(0), (dtype, self.weights_dtype or weights_dtype or dtype)
        return {key: drawn.values(rng, drawn.shape, drawn.dtype(*types)) for key, drawn in self.drawn.items()}

    def converted(self, arrays: Arguments) -> Arguments:
        """The arrays as the function receives them."""
        return arrays | {key: drawn.convert(arrays[key]) for key, drawn in self.drawn.items() if drawn.convert}

    def split(self, given: Arguments) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments, with `given` in place of the example's own."""
        arguments = (self.arguments | given).items()
        positional = [value for key, value in arguments if isinstance(key, int)]
        return positional, {key: value for key, value in arguments if isinstance(key, str)}

    def call(self, arrays: Arguments) -> Any:
        positional, keywords = self.split(self.converted(arrays))
        return function_of(self.op)(*positional, **keywords)

    def warm_ups(self, types: Sequence[np.dtype]) -> Iterator[Callable[[], Any]]:
        """The call in each mixture of `types` that gives its arrays other types."""
        pairs = itertools.product([dtype for dtype in types if dtype in self.dtypes], types)
        for mixture in dict.fromkeys(tuple(drawn.dtype(*pair) for drawn in self.drawn.values()) for pair in pairs):
            yield functools.partial(self._call_on_zeros, mixture)

    def _call_on_zeros(self, types: Sequence[np.dtype]) -> None:
        """Values choose no kernel, and zeros cost less than drawing."""
        arrays = [np.zeros(drawn.shape, dtype) for drawn, dtype in zip(self.drawn.values(), types, strict=True)]
        self.call(dict(zip(self.drawn, arrays, strict=True)))


class WarmUpOnly(Example):
    """A call that only reaches one more compiled variant, on a path that other examples test."""


class Demo(Example):
    """A realistic float32 case for ``python -m fastnorm``, under the title that the command prints.

    `numpy` is the plain code to time beside it, which takes the positional arguments and has the keywords built in.
    It stays in float32: the reference twin would be an unfair rival. `compare(result, twin, arguments)` gives the
    result and the value that it should have.
    """

    def __init__(
        self,
        op: str,
        title: str,
        /,
        *positional: Any,
        numpy: Callable[..., Any],
        compare: Callable[..., tuple[Any, Any]] = lambda result, twin, arguments: (result, twin(*arguments)),
        **keywords: Any,
    ) -> None:
        super().__init__(op, title, *positional, warms=False, **keywords)
        self.numpy, self.compare = numpy, compare
