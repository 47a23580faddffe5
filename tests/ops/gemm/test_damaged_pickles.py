"""A packed weight loads only from a state that one could have written."""

import pickle

import numpy as np
import pytest

import fastnorm as fn

DATA = np.arange(6, dtype="<f4").tobytes()
ROWS = 2 * (np.array(0.5, "<f4").tobytes() + bytes([2, 0, 254]))  # of int8


def load(state):
    class Stored:
        def __reduce__(self):
            return object.__new__, (fn.PackedWeight,), state

    return pickle.loads(pickle.dumps(Stored()))


def test_a_sound_state_loads():
    assert load((1, "float32", (2, 3), DATA)).unpack().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert load((2, "int8", (2, 3), ROWS)).unpack().tolist() == [[1, 0, -1]] * 2


@pytest.mark.parametrize(
    ("state", "named"),
    [
        *(((1, name, (2, 3), DATA), "type") for name in ("int32", ">f4", "object", "f4", None, ["float32"])),
        *(((1, "float32", shape, DATA), "shape") for shape in ((-1, 3), (-2, -3), (6,), (1, 2, 3), (2.0, 3), 6)),
        *(((1, "float32", (2, 3), data), "data") for data in (DATA[:-1], DATA * 2, b"", "text", None)),
        ((1, "float32", (10**9, 10**9), DATA), "data"),
        ((1, "float32", (2, 3)), "3 items"),
        *((state, "no format") for state in ((), {"shape": (2, 3)}, 1, (True, "float32", (2, 3), DATA))),
        *(((2, name, (2, 3), ROWS), "quantisation") for name in ("q3_0", "INT8", "float32", None, ["int8"])),
        *(((2, "int8", shape, ROWS), "shape") for shape in ((-2, -11), (14,), (1, 2, 3), (2.0, 3), [2, 3])),
        *(((2, "int8", (2, 3), data), "data") for data in (ROWS[:-1], ROWS * 2, b"", "text", None)),
        *(((2, name, (2, 3), ROWS), "data") for name in ("q8_0", "q4_0")),
        ((2, "q4_0", (10**9, 10**9), ROWS), "data"),
        ((2, "int8", (2, 3)), "3 items"),
        ((1, "int8", (2, 3), ROWS), "type"),
        ((99, "anything"), "newer"),
    ],
)
def test_a_damaged_state_is_refused(state, named):
    with pytest.raises(ValueError, match=named):
        load(state)


def one_change(item):
    """Values that a flipped bit could leave in place of an item."""
    if isinstance(item, bytes):
        return [item[:at] + bytes([item[at] ^ 1 << at % 8]) + item[at + 1 :] for at in range(len(item))]
    if isinstance(item, tuple):
        return [item[::-1]]
    if isinstance(item, str):
        return ["bfloat16" if item == "float16" else "float16"]
    return [not item] if isinstance(item, bool) else [item ^ 1, item ^ 2, item ^ 3, item ^ 6]


@pytest.mark.parametrize(
    "pack",
    [
        fn.pack_weight,
        lambda weight: fn.pack_weight(weight, quantize="int8"),
        lambda weight: fn.pack_weight(weight, quantize="q4_0"),
        lambda weight: fn.pack_filter(weight.reshape(2, 3, 4)),
    ],
    ids=["float", "int8", "q4_0", "filter"],
)
def test_a_change_to_any_item_is_refused(pack):
    packed = pack(np.arange(24, dtype=np.float16).reshape(2, 12))
    state = packed.__getstate__()
    for index, item in enumerate(state):
        for changed in one_change(item):
            with pytest.raises(ValueError, match=r"damaged|newer"):
                object.__new__(type(packed)).__setstate__((*state[:index], changed, *state[index + 1 :]))
