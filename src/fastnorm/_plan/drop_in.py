"""What the stand-ins for NumPy's functions share: telling plain data from objects that NumPy must see as they are."""

from typing import Any

import numpy as np

from fastnorm._plan.arguments import is_torch_tensor, plain_array


class _Absent:
    def __repr__(self) -> str:
        return "<no value>"


ABSENT: Any = _Absent()
"""The default of an argument that NumPy is given only if the caller gave it."""


def has_own_meaning(thing: Any, method: str | None = None) -> bool:
    """Whether NumPy lets `thing` shape the result, in a function that defers to a `method` of this name."""
    kind = type(thing)
    if kind is np.ndarray or kind is np.memmap:
        return False
    if hasattr(kind, "__array_function__") or hasattr(kind, "__array_ufunc__"):
        return True
    if _is_tensor(thing):  # whose methods do not take NumPy's arguments
        return False
    return hasattr(thing, "__array_wrap__") or (method is not None and hasattr(thing, method))


def _is_tensor(thing: Any) -> bool:
    """Whether it lends its memory, and does not claim NumPy's interface for its own."""
    return is_torch_tensor(thing) or (hasattr(thing, "__dlpack__") and not hasattr(thing, "__array_namespace__"))


def for_numpy(name: str, thing: Any) -> Any:
    """`thing` itself, or an array if it is a tensor, which NumPy may fail to read. The result may outlive the call."""
    is_tensor = hasattr(thing, "__dlpack__") and not isinstance(thing, np.ndarray) and not has_own_meaning(thing)
    return plain_array(name, thing, lasting=True) if is_tensor else thing
