"""Other libraries' objects keep their meaning in the drop-ins: gaps, labels, units, sparsity and laziness."""

import numpy as np
import pytest
from pytest import importorskip

import fastnorm as fn

pytestmark = pytest.mark.filterwarnings("ignore")

GAPPED = np.array([[2.0, np.nan], [0.0, 8.0]])
MAKERS = {
    "sparse array": lambda: importorskip("scipy.sparse").csc_array(np.nan_to_num(GAPPED)),
    "sparse matrix": lambda: importorskip("scipy.sparse").coo_matrix(np.nan_to_num(GAPPED)),
    "series": lambda: importorskip("pandas").Series(GAPPED[0], index=["p", "q"]),
    "nullable": lambda: importorskip("pandas").array([2.0, None], "Float64"),
    "frame": lambda: importorskip("pandas").DataFrame(GAPPED, index=["q", "p"], columns=["p", "q"]),
    "xarray": lambda: importorskip("xarray").DataArray(GAPPED, dims=["time", "place"]),
    "quantity": lambda: importorskip("pint").Quantity(np.nan_to_num(GAPPED), "second"),
    "dask": lambda: importorskip("dask.array").from_array(np.nan_to_num(GAPPED), chunks=1),
}
CALLS = {
    "sum": lambda module, x: module.sum(x),
    "sum along": lambda module, x: module.sum(x, 0),
    "sum keeping": lambda module, x: module.sum(x, axis=0, keepdims=True),
    "sum in a type": lambda module, x: module.sum(x, None, np.float32),
    "mean": lambda module, x: module.mean(x),
    "mean along": lambda module, x: module.mean(x, axis=-1),
    "square": lambda module, x: module.matmul(x, x),
    "left": lambda module, x: module.matmul(x, np.eye(2)),
    "right": lambda module, x: module.matmul([[1.0, 2.0]], x),
    "broadcast": lambda module, x: module.broadcast_to(x, (3, 2, 2)),
}


def described(call, *arguments):
    """The kind of result, with its labels or units and its values; or the kind of exception."""
    try:
        result = call(*arguments)
    except Exception as error:
        return type(error)
    return type(result), repr(result.compute() if type(result).__module__.startswith("dask") else result)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", MAKERS)
def test_an_object_gets_numpys_answer(kind, call):
    x = MAKERS[kind]()
    assert described(CALLS[call], fn, x) == described(CALLS[call], np, x)


def test_the_answers_themselves():
    assert fn.sum(MAKERS["sparse array"]()) == 10
    assert fn.mean(MAKERS["series"]()) == 2
    assert str(fn.mean(MAKERS["quantity"]()).units) == "second"


def test_a_transposed_frame_keeps_its_labels():
    frame = importorskip("pandas").DataFrame([[1.0, 100.0]], columns=["p", "q"])
    assert fn.matmul(frame, frame[["q", "p"]], transpose_b=True).to_numpy().tolist() == [[10001]]
