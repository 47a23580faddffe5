"""The one name by which a pickle of a model reaches anything that is not public."""

from collections.abc import Callable
from typing import Any, TypeVar

_Builder = TypeVar("_Builder", bound=Callable[..., Any])

_FORMAT = 2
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
