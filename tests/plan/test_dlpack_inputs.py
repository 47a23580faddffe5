"""Objects that lend their memory through DLPack alone."""

import ctypes

import numpy as np
import pytest
from calls import same_bits
from support import bf16, normal

import fastnorm as fn

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
OPAQUE, BRAIN_FLOAT = 3, 4


class Relabelled:
    """An array's 16-bit elements under a type code of DLPack's, from a producer older than its version 1."""

    def __init__(self, array, code=BRAIN_FLOAT):
        self.bits, self.code = array.view(np.int16), code

    def __dlpack__(self, stream=None):
        capsule = self.bits.__dlpack__()
        ctypes.c_uint8.from_address(capsule_pointer(capsule, b"dltensor") + 20).value = self.code
        return capsule


class RefusingArrayMethod(Relabelled):
    def __array__(self, dtype=None, copy=None):
        raise TypeError("NumPy has no bfloat16")


@pytest.mark.parametrize("producer", [Relabelled, RefusingArrayMethod])
def test_bfloat16(rng, producer):
    x = normal(rng, (6, 10), bf16)[::2, 1:]
    for function in fn.layer_norm, fn.sum, lambda a: fn.pack_weight(a).unpack():
        assert same_bits([function(producer(x))], [function(x)])
    view = fn.broadcast_to(producer(x), (2, 3, 9))
    assert view.dtype == bf16
    assert np.shares_memory(view, x)


def test_a_type_that_numpy_lacks_is_refused_by_name():
    with pytest.raises(TypeError, match=r"^weight cannot be read"):
        fn.layer_norm(np.ones(4), Relabelled(np.ones(4, bf16), OPAQUE))
