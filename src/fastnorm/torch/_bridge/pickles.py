"""The one name by which a pickle of a model reaches anything that is not public."""

from collections.abc import Callable
from typing import Any, TypeVar

_Builder = TypeVar("_Builder", bound=Callable[..., Any])

_FORMAT = 2
_NUMBER_BYTES = 1 << 24  # a pickle's integer has to be shorter than 2 GiB
_builders: dict[str, Callable[..., Any]] = {}


def rebuild(format: int, kind: str, *items: Any) -> Any:
    """Make one part of a stored model. Pickles call this, and programs need not.

    Parameters
    ----------
    format : int
    kind : str
    *items
        What the format holds for that kind of part.

    Returns
    -------
    object
    """
    if format != _FORMAT:
        raise ValueError(f"this model was saved in format {format!r}, expected {_FORMAT}: upgrade fastnorm")
    if kind not in _builders:
        raise ValueError(f"this model holds a {kind!r}, expected one of {sorted(_builders)}")
    return _builders[kind](*items)


def stored(kind: str, *items: Any) -> tuple[Any, ...]:
    """For `__reduce__`."""
    return rebuild, (_FORMAT, kind, *items)


def rebuilds(kind: str) -> Callable[[_Builder], _Builder]:
    """Stored models depend on `kind` and on the order of the function's parameters."""

    def register(builder: _Builder) -> _Builder:
        _builders[kind] = builder
        return builder

    return register


class Compact:
    """Unpickles as the packed weight or filter in it.

    `torch.save` takes protocol 2, which spells bytes as text, half as large again. Integers stay binary.
    """

    def __init__(self, packed: Any) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        state = list(self._packed.__getstate__())
        (place,) = (at for at, item in enumerate(state) if isinstance(item, bytes))
        data, state[place] = memoryview(state[place]), len(state[place])
        numbers = [int.from_bytes(data[at : at + _NUMBER_BYTES], "little") for at in range(0, len(data), _NUMBER_BYTES)]
        return stored("packed", type(self._packed), state, place, _NUMBER_BYTES, numbers)


@rebuilds("packed")
def _stored_packed(kind: Any, state: list[Any], place: int, size: int, numbers: list[int]) -> Any:
    parts = (each.to_bytes(min(size, state[place] - at * size), "little") for at, each in enumerate(numbers))
    packed = object.__new__(kind)
    packed.__setstate__((*state[:place], b"".join(parts), *state[place + 1 :]))
    numbers.clear()  # which the unpickler would keep until the end
    return packed
