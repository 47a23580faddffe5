"""PyTorch's tensors are read where they lie, and are left as they were."""

import types

import numpy as np
import pytest

import fastnorm as fn

torch = pytest.importorskip("torch")
adapter = pytest.importorskip("fastnorm.torch")

each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
CALLS = {
    "layer_norm": fn.layer_norm,
    "as a weight": lambda x: fn.linear(np.ones(4, np.float32), x),
    "a view of it": lambda x: fn.softmax(x.T[1:]),
    "pack_weight": fn.pack_weight,
    "sum": fn.sum,
    "mean in NumPy": lambda x: fn.mean(x, dtype=np.float64),
    "matmul": lambda x: fn.matmul(x, x),
    "as an option": lambda x: fn.layer_norm(np.ones(4), eps=x[0, 0]),
    "the adapter": lambda x: adapter.layer_norm(x if x.is_floating_point() else x.double(), [4]),
}
LAYERS = {
    "layer_norm": (lambda x, *affine: adapter.layer_norm(x, [4], *affine), [(3, 4), (4,), (4,)]),
    "a bias alone": (lambda x, bias: adapter.layer_norm(x, [4], None, bias), [(3, 4), (4,)]),
    "rms_norm": (lambda x, weight: adapter.rms_norm(x, [4], weight), [(3, 4), (4,)]),
    "dropout": (adapter.dropout, [(3, 4)]),
    "conv3d": (adapter.conv3d, [(2, 1, 2, 2, 3), (3, 1, 1, 1, 2), (3,)]),
    "conv_transpose3d": (adapter.conv_transpose3d, [(1, 2, 2, 3), (1, 3, 1, 1, 2), (3,)]),
}


@each_type
@pytest.mark.parametrize("call", CALLS)
def test_an_input_stays_resizable(call, dtype):
    x = torch.ones(4, 4, dtype=dtype)
    CALLS[call](x)
    assert x.resize_(5000)[:16].tolist() == [1] * 16


def test_an_empty_input_stays_resizable():
    x = torch.ones(0, 4)
    assert fn.layer_norm(x).shape == (0, 4)
    x.resize_(5000)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_adapters_inputs_results_and_gradients_are_resizable(layer):
    function, shapes = LAYERS[layer]
    inputs = [torch.ones(shape, requires_grad=True) for shape in shapes]
    y = function(*inputs)
    dy = torch.ones_like(y)
    for tensor in *inputs, y, dy, *torch.autograd.grad(y, inputs, dy):
        assert tensor.untyped_storage().resizable()


@each_type
def test_a_broadcast_view_keeps_its_memory_from_being_freed(dtype):
    x = torch.ones(4, dtype=dtype)
    view = fn.broadcast_to(x, (2, 4))
    x += 1
    assert view.tolist() == [[2] * 4] * 2
    assert not x.untyped_storage().resizable()


@each_type
def test_views_are_read_in_place(dtype):
    x = torch.arange(24).reshape(2, 3, 4).to(dtype)
    for view in x[1, :, 1::2], x.permute(2, 0, 1), x[:, :1].expand(2, 5, 4), x[1, 2, 3], torch._neg_view(x):
        assert fn.sum(view, ()).tolist() == view.resolve_neg().tolist()


def test_bfloat16_through_dlpack_alone():
    x = torch.arange(12).reshape(3, 4).bfloat16().T
    total = fn.sum(types.SimpleNamespace(__dlpack__=x.__dlpack__), 1)
    assert (total.dtype.name, total.tolist()) == ("bfloat16", x.sum(1).tolist())


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_is_not_dense_memory_is_refused_by_name():
    ones = torch.ones(4)
    nested = [torch.nested.nested_tensor([ones, ones[:2]], layout=layout) for layout in (torch.strided, torch.jagged)]
    for x in ones.to("meta"), ones.to_sparse(), torch.masked.masked_tensor(ones, ones > 0), *nested:
        with pytest.raises(TypeError, match=r"^x .*on the CPU"):
            fn.layer_norm(x)
        with pytest.raises(TypeError, match=r"^a .*on the CPU"):
            fn.sum(x)
