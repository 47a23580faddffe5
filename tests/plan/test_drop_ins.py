"""`sum`, `mean`, `matmul` and `broadcast_to` give NumPy's result, type and exception, for any form of call."""

import inspect
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import f16, f32, f64, integers

import fastnorm as fn

pytestmark = pytest.mark.filterwarnings("ignore")  # NumPy warns of empty means, casts and np.matrix

CALLS_PER_KIND = 250
DTYPES = [f32] * 6 + [
    f64,
    f64,
    f16,
    ">f4",
    bool,
    np.int8,
    np.uint64,
    np.complex64,
    np.longdouble,
    object,
    "m8[s]",
    "U2",
]


class Tagged(np.ndarray):
    pass


class Convertible:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return np.array(self.array, dtype, copy=copy)


class WithFunctions(Convertible):
    def __array_function__(self, function, types, arguments, keywords):
        return function.__name__


class WithUfuncs(Convertible):
    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return f"{ufunc.__name__}.{method}"


class WithoutUfuncs(Convertible):
    __array_ufunc__ = None


class WithWrap(Convertible):
    def __array_wrap__(self, array, context=None, return_scalar=False):
        return array.view(Tagged)


class WithMethods(Convertible):
    def sum(self, axis=None, dtype=None, out=None):
        return f"along {axis}"

    mean = sum


class WithNamespace(WithMethods):
    """An array of another library that follows the array API."""

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __array_namespace__(self):
        return np


KINDS = {
    "array": np.asarray,
    "reversed": lambda array: np.flip(array.T.copy().T),
    "list": np.ndarray.tolist,
    "scalar": lambda array: array[()],
    "memmap": lambda array: array.view(np.memmap),
    "subclass": lambda array: array.view(Tagged),
    "matrix": lambda array: np.matrix(array) if array.ndim < 3 else array,
    "masked": lambda array: np.ma.masked_array(array, np.arange(array.size).reshape(array.shape) % 3 == 1),
    **{
        kind.__name__: kind
        for kind in (Convertible, WithFunctions, WithUfuncs, WithoutUfuncs, WithWrap, WithMethods, WithNamespace)
    },
}


class Draw(random.Random):
    """The arguments of one call. The same seed gives equal ones, in memory of their own."""

    def __init__(self, seed, kind):
        super().__init__(seed)
        self.kind = kind

    def shape(self, most=3):
        return tuple(self.choices([0, 1, 1, 2, 2, 3, 3, 5], k=self.randint(0, most)))

    def array(self, shape, dtype):
        return np.array(self.choices(range(4), k=int(np.prod(shape)))).reshape(shape).astype(dtype)

    def out(self, shape, dtype):
        dtype = f64 if dtype is object else dtype  # NumPy itself can crash casting a sum into objects
        out = np.zeros(shape, dtype)
        forms = [np.zeros((*shape, 2), dtype), np.zeros(shape, f64), np.zeros(shape, np.int16), out.view(Tagged)]
        return self.choice([*[None] * 20, *[out] * 6, *forms, (out,), out.tolist(), np.broadcast_to(out, shape)])

    def reduction(self, name):
        shape, dtype = self.shape(), self.choice(DTYPES)
        axes = tuple(self.sample(range(len(shape)), self.randint(0, len(shape))))
        axis = self.choice([*[None, axes, -1, np.int8(0)] * 4, 1, 3, (0, 0), 0.0, True, "0", (None,), np.array(0)])
        keepdims = self.choice([False, False, True, True, 1, None])
        try:
            result = getattr(np, name)(np.zeros(shape), axis, keepdims=bool(keepdims)).shape
        except (TypeError, ValueError):
            result = None
        named = {
            "a": self.kind(self.array(shape, dtype)),
            "axis": axis,
            "dtype": self.choice([*[None] * 8, f32, np.int32]),
            "out": None if result is None else self.out(result, dtype),
            "keepdims": keepdims,
        }
        if self.random() < 0.1:
            named |= self.choice([{"initial": 2}, {"where": self.array(shape, bool)}, {"unknown": 1}])
        if keepdims is False and self.random() < 0.8:
            del named["keepdims"]
        return self.arrange(named, getattr(np, name))

    def matmul(self, name):
        batch, (rows, depth, columns) = self.shape(2), self.choices([0, 1, 2, 3, 5], k=3)
        left = self.choice([(*batch, rows, depth), (rows, depth), (depth,), self.shape()])
        right = self.choice([(*batch, depth, columns), (depth, columns), (depth,), (1, depth, columns)])
        dtypes = self.choice([[self.choice(DTYPES)] * 2, self.choices(DTYPES, k=2)])
        kinds = self.choice([(self.kind, np.asarray), (np.asarray, self.kind), (self.kind, self.kind)])
        operands = [kind(self.array(*form)) for kind, *form in zip(kinds, (left, right), dtypes, strict=True)]
        keywords = self.choice([*[{}] * 12, {"dtype": f64}, {"casting": "no"}, {"subok": False}, {"unknown": 1}])
        try:
            out = self.out(np.matmul(np.zeros(left), np.zeros(right)).shape, dtypes[0])
        except ValueError:
            out = None
        return operands, keywords | ({} if out is None else {"out": out})

    def broadcast_to(self, name):
        shape = self.shape()
        larger = (*self.shape(2), *(4 if size == 1 else size for size in shape))
        named = {
            "array": self.kind(self.array(shape, self.choice(DTYPES))),
            "shape": self.choice([larger, larger, list(larger), np.array(larger, int), self.shape(), 3, -1, 2.0, None]),
            "subok": self.random() < 0.5,
        }
        return self.arrange(named, np.broadcast_to)

    def arrange(self, named, function):
        """Pass some of the leading arguments by position."""
        order = [name for name in inspect.signature(function).parameters if name in named]
        count = self.randint(0, len([name for name in order if name not in ("initial", "where")]))
        return [named.pop(name) for name in order[:count]], named


DRAWS = {"sum": Draw.reduction, "mean": Draw.reduction, "matmul": Draw.matmul, "broadcast_to": Draw.broadcast_to}


def outcome(function, positional, keywords):
    """The result or the exception, and the places of the arguments that it is."""
    try:
        result = function(*positional, **keywords)
    except Exception as error:
        return error, []
    return result, [result is given for given in (*positional, *keywords.values()) if isinstance(given, np.ndarray)]


def assert_alike(got, want):
    if isinstance(want, Exception):
        assert isinstance(got, Exception)
        for family in TypeError, ValueError, np.exceptions.AxisError:
            assert isinstance(got, family) == isinstance(want, family)
        return
    assert type(got) is type(want)
    assert_array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(want), strict=True)
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind == "f":
        assert_allclose(got, want, rtol=np.finfo(want.dtype).eps)
    else:
        assert repr(got.tolist()) == repr(want.tolist())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", DRAWS)
def test_any_call_ends_as_in_numpy(name, kind):
    for seed in range(CALLS_PER_KIND):
        ours, theirs = (DRAWS[name](Draw(f"{kind} {seed}", KINDS[kind]), name) for _ in range(2))
        got, got_places = outcome(getattr(fn, name), *ours)
        want, want_places = outcome(getattr(np, name), *theirs)
        try:
            assert_alike(got, want)
            assert got_places == want_places
        except AssertionError as error:
            error.add_note(f"seed {seed}: {ours} gave {got!r}, and in NumPy {want!r}")
            raise


@pytest.mark.parametrize("kind", ["array", "reversed", "list", "memmap", "Convertible"])
def test_plain_data_takes_the_kernels(rng, monkeypatch, kind):
    x = KINDS[kind](integers(rng, (3, 3)))
    expected = np.sum(x, 0), np.mean(x, 1, keepdims=True), np.matmul(x, x)
    with monkeypatch.context() as patch:
        for name in "sum", "mean", "matmul":
            patch.setattr(np, name, None)
        results = fn.sum(x, 0, None, None), fn.mean(x, 1, keepdims=True), fn.matmul(x, x)
    for got, want in zip(results, expected, strict=True):
        assert_alike(got, want)


@pytest.mark.parametrize("dtype", [f32, np.int64])
def test_a_list_of_axes(dtype):
    x = np.ones((2, 3), dtype)
    assert fn.sum(x, axis=[1], keepdims=True).tolist() == [[3], [3]]
    assert fn.mean(x, axis=range(2)) == 1


@pytest.mark.parametrize("name", ["sum", "mean", "broadcast_to"])
def test_the_parameters_are_numpys(name):
    def outline(module):
        return [
            (p.name, p.kind, p.default is p.empty) for p in inspect.signature(getattr(module, name)).parameters.values()
        ]

    assert outline(fn) == outline(np)


def test_broadcasting_keeps_a_large_integer():
    assert fn.broadcast_to(2**53 + 1, 2).tolist() == [2**53 + 1] * 2


def test_a_transpose_keeps_a_subclass(rng):
    stack = integers(rng, (2, 3, 4)).view(Tagged)
    assert_alike(fn.matmul(stack, stack, transpose_a=True), stack.mT @ stack)
