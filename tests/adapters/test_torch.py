"""``fastnorm.torch`` against PyTorch itself."""

import doctest
import inspect

import pytest
from torch_cases import each_case

import fastnorm

torch = pytest.importorskip("torch")
ours = pytest.importorskip("fastnorm.torch")
F = torch.nn.functional


pytestmark = pytest.mark.usefixtures("kernels_at_every_size")


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape).to(dtype).requires_grad_()


def with_gradients(y, inputs):
    dy = (torch.arange(y.numel()) % 7 - 2).reshape(y.shape).to(y.dtype)  # exact in every type
    return [y, *torch.autograd.grad(y, list(inputs), dy)]


@each_case
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)],
    ids=str,
)
def test_values_and_gradients_match(name, shapes, options, dtype, tolerance):
    tensors = {key: leaf(*shape, dtype=dtype) for key, shape in shapes.items()}
    exact = {key: tensor.detach().double().requires_grad_() for key, tensor in tensors.items()}
    results = with_gradients(getattr(ours, name)(**tensors, **options), tensors.values())
    expected = with_gradients(getattr(F, name)(**exact, **options), exact.values())
    for y, wanted in zip(results, expected, strict=True):
        assert y.dtype == dtype
        torch.testing.assert_close(y.double(), wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


@each_case
def test_gradcheck(name, shapes, options):
    def function(*tensors):
        return getattr(ours, name)(**dict(zip(shapes, tensors, strict=True)), **options)

    assert torch.autograd.gradcheck(function, [leaf(*shape) for shape in shapes.values()], fast_mode=True)


@pytest.mark.parametrize(
    "name",
    [
        "layer_norm",
        "rms_norm",
        "group_norm",
        "batch_norm",
        "instance_norm",
        "dropout",
        "silu",
        "softmax",
        "cross_entropy",
    ],
)
def test_signatures_match(name):
    def outline(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert outline(getattr(ours, name)) == outline(getattr(F, name))


def test_positional_arguments_of_the_convolutions():
    x, weight = leaf(1, 4, 5, 5, 5), leaf(4, 2, 2, 2, 2)
    for name, options in [("conv3d", (2, 1, 3, 2)), ("conv_transpose3d", (3, 0, 1, 2, 4))]:
        torch.testing.assert_close(*(getattr(module, name)(x, weight, None, *options) for module in (ours, F)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_default_eps_of_rms_norm(dtype):
    x = (torch.randn(3, 8) * 3e-4).to(dtype)  # small enough for eps to matter
    torch.testing.assert_close(ours.rms_norm(x, [8]), F.rms_norm(x, [8]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_memory_is_shared_both_ways(monkeypatch, dtype):
    layer_norm, addresses = fastnorm.layer_norm, []

    def spy(x, *args, **kwargs):
        results = layer_norm(x, *args, **kwargs)
        addresses.extend([x.ctypes.data, results[0].ctypes.data])
        return results

    monkeypatch.setattr(fastnorm, "layer_norm", spy)
    x = leaf(8, 6, dtype=dtype).T
    y = ours.layer_norm(x, [8])
    assert addresses == [x.data_ptr(), y.data_ptr()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_result_may_be_changed_in_place(dtype):
    x = leaf(4, 8, dtype=dtype)
    in_place, apart = ours.layer_norm(x, [8]).relu_(), ours.layer_norm(x, [8]).relu()
    torch.testing.assert_close(with_gradients(in_place, [x]), with_gradients(apart, [x]))


def test_an_input_changed_before_backward_is_an_error():
    x = leaf(4, 8).clone()
    y = ours.layer_norm(x, [8])
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@each_case
def test_a_gradient_penalty_matches(name, shapes, options):
    tensors = {key: leaf(*shape) for key, shape in shapes.items()}

    if name == "layer_norm" and "weight" not in shapes:  # without which PyTorch cannot differentiate a bias twice
        options = options | {"weight": torch.ones(7, dtype=torch.float64)}

    def penalised(module):
        y = getattr(module, name)(**tensors, **options)
        first = torch.autograd.grad(y.sin().sum(), list(tensors.values()), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), list(tensors.values()))

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(penalised(ours), penalised(F))


@pytest.mark.parametrize(
    "function", [ours.dropout, lambda x: ours.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True)]
)
def test_second_derivatives_see_the_mask_that_was_drawn(function):
    def reseeded(x):
        torch.manual_seed(1)
        return function(x)

    x = leaf(2, 5, 3)
    gradients = [torch.autograd.grad(reseeded(x).sin().sum(), x, create_graph=again) for again in (False, True)]
    torch.testing.assert_close(*gradients)
    assert torch.autograd.gradgradcheck(reseeded, [x], fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", [lambda x: ours.layer_norm(x, [8]), ours.dropout])
def test_a_gradient_of_zeros_that_has_no_memory(function, dtype):
    x = leaf(4, 8, dtype=dtype)
    function(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_a_lazily_conjugated_tensor_goes_to_numpy():
    assert fastnorm.sum(torch.tensor([1j, 2j]).conj()) == -3j


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
def test_autocast_lowers_convolutions(name, dtype):
    leaves = leaf(1, 2, 3, 3, 3, dtype=dtype), leaf(2, 2, 2, 2, 2, dtype=dtype), leaf(2, dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (with_gradients(getattr(module, name)(*leaves), leaves) for module in (ours, F))
    torch.testing.assert_close(got, expected, rtol=2e-2, atol=5e-2)


def test_float32_weights_on_bfloat16_input():
    x, weight, bias = leaf(4, 8, dtype=torch.bfloat16), leaf(8, dtype=torch.float32), leaf(8, dtype=torch.float32)
    results = with_gradients(ours.layer_norm(x, [8], weight, bias), [x, weight, bias])
    expected = with_gradients(F.layer_norm(x.float(), [8], weight, bias).bfloat16(), [x, weight, bias])
    torch.testing.assert_close(results, expected)


def test_an_empty_batch():
    x, weight = leaf(0, 8), leaf(8)
    torch.testing.assert_close(*(with_gradients(m.layer_norm(x, [8], weight), [x, weight]) for m in (ours, F)))


@pytest.mark.parametrize("shape", [(), (7,), (8, 4), (1, 4, 8)])
def test_normalized_shape_is_checked(shape):
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours.layer_norm(leaf(4, 8), shape)


def ones(*shape, **keywords):
    return torch.ones(shape, **keywords)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.layer_norm(ones(8), [8], ones(8, device="meta")),
        lambda m: m.layer_norm(ones(8), [8], ones(7)),
        lambda m: m.layer_norm(ones(8, dtype=torch.cfloat), [8]),
        lambda m: m.layer_norm(ones(2, 8).to_sparse(), [8]),
        lambda m: m.layer_norm(ones(8).long(), [8]),
        lambda m: m.layer_norm(ones(8), [8], ones(8).long()),
        lambda m: m.layer_norm(ones(8), [8], ones(8).double()),
        lambda m: m.rms_norm(ones(8).long(), [8], eps=0.1),
        lambda m: m.dropout(ones(8).long()),
        lambda m: m.dropout(ones(8, dtype=torch.cfloat)),
        lambda m: m.conv3d(ones(1, 2, 2, 2), ones(1, 1, 1, 1, 1, dtype=torch.cfloat)),
        lambda m: m.conv3d(ones(1, 2, 2, 2), ones(1, 1, 1, 1, 1).double()),
        lambda m: m.conv3d(ones(1, 2, 2, 2), None),
        lambda m: m.conv2d(ones(1, 2, 2), ones(1, 1, 1, 1), ones(1).double()),
        lambda m: m.conv2d(ones(1, 2, 2), ones(1, 1, 1, 1), padding=((1, 0), (0, 1))),
        lambda m: m.conv_transpose3d(ones(1, 2, 2, 2), ones(1, 1, 1, 1, 1), output_padding=None),
    ],
)
def test_what_pytorch_refuses_raises_its_error(call):
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        call(F)
    with pytest.raises(theirs.type) as raised:
        call(ours)
    assert (raised.type, str(raised.value)) == (theirs.type, str(theirs.value))


def test_deep_norm_checks_the_shape_of_a_parameter_too():
    x = torch.nn.Parameter(ones(4, 8))
    with pytest.raises(ValueError, match="normalized_shape"):
        ours.DeepNorm(7, alpha=1.0, elementwise_affine=False)(x, x)


@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
def test_a_stored_graph_may_pad_differently_before_and_after(name):
    tensors, padding = (leaf(1, 2, 3, 3, 3), leaf(2, 2, 2, 2, 2), leaf(2)), ((1, 0), (0, 1), (1, 1))
    extra = None if name == "conv3d" else [0] * 3
    (y,) = torch.ops.fastnorm.convolution(*tensors, [1] * 3, *zip(*padding, strict=True), [1] * 3, extra, 1)
    expected = getattr(fastnorm, name)(*(each.detach().numpy() for each in tensors), padding=padding)
    torch.testing.assert_close(y, torch.from_numpy(expected))
    first, again = (torch.autograd.grad(y.square().sum(), tensors, None, True, twice) for twice in (False, True))
    torch.testing.assert_close(again, first)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("p", [0.25, 1.0])
def test_dropout_uses_one_mask_forward_and_backward(p, inplace):
    x = torch.ones(100, 100, requires_grad=True)
    given = x.clone()
    y = ours.dropout(given, p, inplace=inplace)
    y.sum().backward()
    assert (y is given) == inplace
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - p)] if p < 1 else [0])
    assert (y == 0).float().mean().item() == pytest.approx(p, abs=0.02)
    torch.testing.assert_close(x.grad, y)


def test_dropout_follows_the_torch_seed_and_passes_gradcheck():
    def reseeded(x):
        torch.manual_seed(1)
        return ours.dropout(x)

    x = leaf(5, 20)
    assert torch.equal(reseeded(x), reseeded(x))
    assert not torch.equal(ours.dropout(x), ours.dropout(x))
    assert torch.autograd.gradcheck(reseeded, [x])


def test_dropout_outside_training():
    x = leaf(5)
    assert ours.dropout(x, training=False) is x
    with pytest.raises(ValueError, match=r"1\.5"):
        ours.dropout(x, 1.5, training=False)


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("LayerNorm", [(4, 5)], {}),
        ("LayerNorm", [5], {"bias": False, "eps": 0.1}),
        ("LayerNorm", [5], {"elementwise_affine": False}),
        ("RMSNorm", [5], {}),
        ("ConvTranspose3d", [4, 6, 3], {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
    ],
)
def test_modules_load_torchs_state(name, arguments, options):
    theirs = randomised(getattr(torch.nn, name)(*arguments, **options, dtype=torch.float64))
    module = getattr(ours, name)(*arguments, **options, dtype=torch.float64)
    module.load_state_dict(theirs.state_dict())
    x = leaf(2, 4, 3, 4, 5)
    torch.testing.assert_close(*(with_gradients(m(x), [x, *m.parameters()]) for m in (module, theirs)))


def test_output_size_of_the_transposed_convolution():
    module, x = ours.ConvTranspose3d(2, 3, 3, stride=2), torch.randn(1, 2, 2, 2, 2)
    torch.testing.assert_close(module(x, [5, 6, 5]), torch.nn.ConvTranspose3d.forward(module, x, [5, 6, 5]))


def test_deep_norm_is_a_layer_norm_of_the_weighted_sum():
    theirs = randomised(torch.nn.LayerNorm(7, eps=1e-6, dtype=torch.float64))
    module = ours.DeepNorm(7, alpha=1.5, dtype=torch.float64)
    module.load_state_dict(theirs.state_dict())
    x, gx = leaf(3, 7), leaf(3, 7)
    torch.testing.assert_close(
        with_gradients(module(x, gx), [x, gx, *module.parameters()]),
        with_gradients(theirs(1.5 * x + gx), [x, gx, *theirs.parameters()]),
    )
    assert torch.autograd.gradcheck(module, [x, gx])
    assert "alpha=1.5" in repr(module)


def test_a_small_model_trains_to_the_same_losses():
    def losses(nn):
        torch.manual_seed(0)
        layers = [nn.ConvTranspose3d(3, 4, 2, 2), nn.LayerNorm(6), torch.nn.Tanh(), nn.RMSNorm([6, 6])]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(6, 1))
        x, target = torch.randn(2, 3, 3, 3, 3), torch.randn(2, 4, 6, 6, 1)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            optimiser.zero_grad()
            loss = F.mse_loss(model(x), target)
            loss.backward()
            optimiser.step()
            yield loss.item()

    expected = list(losses(torch.nn))
    assert expected[-1] < 0.9 * expected[0]
    assert list(losses(ours)) == pytest.approx(expected, rel=1e-4)


def test_the_docstring_example():
    assert doctest.testmod(ours, verbose=False).failed == 0
