"""The compiled checks of Python's objects, without the PyTorch that uses them: every Numba and system must run them."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from fastnorm._runtime import watching

CHANGES = {
    "a dict's value": lambda things: things.table.update(key=2),
    "a new key": lambda things: things.table.update(other=1),
    "a list's item": lambda things: things.items.reverse(),
    "an entry": lambda things: things.names.clear(),
    "an instance's dict": lambda things: setattr(things.instance, "__dict__", {}),
    "an array": lambda things: things.array.fill(1),
}


class Plain:
    pass


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change):
    things = SimpleNamespace(table={"key": 1}, items=[1, 2], names={"key": 1}, instance=Plain(), array=np.zeros(3))
    kept = (
        (things.table, ("key", 1)),
        (things.items, (1, 2)),
        (things.names, "key", 1),
        (things.instance, Plain, vars(things.instance)),
        (things.array, things.array.tobytes()),
    )
    assert watching.checker()(*kept) is True
    CHANGES[change](things)
    assert watching.checker()(*kept) is False


def test_a_written_dict_is_no_longer_untouched():
    untouched = watching.Untouched([table := {"key": 1}])
    assert bool(untouched) == (sys.version_info < (3, 13))
    table["key"] = 2
    assert not untouched
