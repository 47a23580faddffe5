"""`linear` updates a residual stream where it lies, whatever the weight, and is right under any other overlap."""

import numpy as np
import pytest
from calls import same_bits
from quantized_cases import FORMATS
from support import f16, f32, normal

import fastnorm as fn

WEIGHTS = {
    "plain": np.asarray,
    "packed": fn.pack_weight,
    **{format: lambda w, format=format: fn.pack_weight(w, quantize=format) for format in FORMATS},
}
each_weight = pytest.mark.parametrize("form", WEIGHTS)


@pytest.mark.parametrize(("form", "dtype"), [*((form, f32) for form in WEIGHTS), ("packed", f16), ("int8", f16)])
@pytest.mark.parametrize("threads", [1, 3])
def test_the_bits_are_those_of_a_new_result(rng, form, dtype, threads):
    for m, k, n in (1, 4200, 64), (3, 600, 70), (50, 4200, 128), (700, 40, 300):
        x, w, b = normal(rng, (m, k), dtype), WEIGHTS[form](normal(rng, (n, k), dtype)), normal(rng, n)
        stream = normal(rng, (m, n), dtype)
        expected = fn.linear(x, w, b, activation="relu", residual=stream)
        with fn.num_threads(threads):
            assert fn.linear(x, w, b, activation="relu", residual=stream, out=stream) is stream
        assert same_bits([stream], [expected]), (m, k, n)


OVERLAPS = {  # x, the residual and out, from a spare matrix and two stacked ones
    "x too": lambda x, memory: (memory[:64], memory[:64], memory[:64]),
    "a row later": lambda x, memory: (x, memory[:64], memory[1:65]),
    "a row earlier": lambda x, memory: (x, memory[1:65], memory[:64]),
    "transposed": lambda x, memory: (x, memory[:64].T, memory[:64]),
    "its first row": lambda x, memory: (x, memory[0], memory[:64]),
    "its first column": lambda x, memory: (x, memory[:64, :1], memory[:64]),
    "both with gaps": lambda x, memory: (x, memory[::2], memory[::2]),
    "only the residual with gaps": lambda x, memory: (x, memory[::2], memory[:64]),
}


@each_weight
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_any_other_overlap(rng, form, overlap):
    w, memory = WEIGHTS[form](normal(rng, (64, 64))), normal(rng, (128, 64))
    x, residual, out = OVERLAPS[overlap](normal(rng, (64, 64)), memory)
    stream = out.copy()
    fn.linear(x.copy(), w, residual=stream, out=stream)  # leaves a program that takes the two for one
    expected = fn.linear(x.copy(), w, residual=residual.copy())
    assert same_bits([fn.linear(x, w, residual=residual, out=out)], [expected])
