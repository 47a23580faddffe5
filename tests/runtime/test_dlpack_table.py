"""A library's DLPack table is used only if it is of our version and has the function that we call."""

import ctypes

import pytest

from fastnorm._runtime import dlpack
from fastnorm._runtime.tensor_views import viewer

NAME = b"dlpack_exchange_api"
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def class_with(*versions):
    """Its tables, newest first, each given as a major version and the function's address."""
    tables = []
    for major, describe in reversed(versions):
        older = ctypes.addressof(tables[-1]) if tables else None
        tables.append(dlpack.ExchangeTable(major=major, older=older, describe=describe))
    offered = {"__dlpack_c_exchange_api__": new_capsule(ctypes.addressof(tables[-1]), NAME, None)} if tables else {}
    return type("Tensor", (), {"tables": tables, **offered})


def test_a_newer_table_leads_to_ours():
    assert dlpack.describer(class_with((2, 0x2000), (1, 0x1000))) == 0x1000


@pytest.mark.parametrize("versions", [[], [(2, 0x2000)], [(1, None)]], ids=["none", "newer", "no function"])
def test_without_a_usable_table_every_tensor_is_refused(versions):
    kind = class_with(*versions)
    with pytest.raises(NotImplementedError, match="DLPack 1"):
        viewer(kind, kind, lambda tensor: False)(kind())
