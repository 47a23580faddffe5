"""Each entry of the table of PyTorch's functions. The recorder itself checks only a graph's first result.

A case is an expression of floats `x` and `y`, integers `i` from 0 to 3, and bools `m`, all of shape (b, 4, n, 6).
"""

import math
import re

import pytest

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")

ARITHMETIC = """
x.abs(), -x, x.sqrt(), x.exp(), x.expm1(), x.log(), x.log1p(), x.tanh(), x.sigmoid(), x.erf(), x.sin(), x.cos()
x.atan(), x.square(), x.rsqrt(), x.reciprocal(), x.log2(), x.log10(), x.sign(), x.exp2(), x.negative(), i.exp()
x.floor(), x.ceil(), x.trunc(), x.round(), i.round(), i.sign(), (i - 2).abs(), x.tanh().tan(), x.logit(eps=0.1)
x + i, 2 - x, torch.sub(x, y, alpha=3), torch.rsub(x, y, alpha=2), x * m, m + m, i * 0.5, x + y.double(), x + n
x / y, i / 3, 2 / x, x / n, torch.div(i - 2, 2, rounding_mode="trunc"), x.div(y, rounding_mode="trunc"), i.int() * i
x // y, (i - 2) // 3, (i - 2) // -2, 7 // y, x // 0, i // n, x % y, (i - 2) % 3, i % n, x.fmod(y), (i - 2).fmod(2)
x**2, x**0.5, x**-1.5, 2**x, (-2) ** i.float(), i**2, x.abs() ** y, x.pow(exponent=3), x * n**-0.5, x * (n / 2)
x.maximum(y), x.minimum(i), torch.max(x, y), x.min(other=y), x.addcmul(y, i, value=2), x.addcdiv(y, x, value=2)
x == y, x != 0, x < i, x > 0.5, i <= 1.5, i >= n - 4, torch.less(x, y), x.greater(y), x.less_equal(0), m == (i > 1)
m & (x > 0), m | (i > 1), m ^ m.flip(1), ~m, ~i, i & 2, x.logical_and(i), m.logical_or(x), x.logical_xor(m)
x.logical_not(), x.isnan(), x.isinf(), x.isfinite(), i.isinf(), x.nan_to_num(), x.nan_to_num(1, posinf=-math.inf)
torch.where(m, x, 0), torch.where(m, 1, 0.5), x.where(m, y), m.where(x > 0, i > 1), x.masked_fill(m[0], -math.inf)
x.clamp(-1, 1), x.clamp(max=y), i.clamp(0.5), x.clamp_min(0), x.clamp_max(1), x.clip(1, -1), F.hardtanh(x, -2, 0.5)
x.relu(), (i - 2).relu(), F.relu6(x), F.leaky_relu(x, 0.2), F.elu(x, 2), F.selu(x), F.celu(x, 2), F.threshold(x, 1, 2)
F.hardsigmoid(x), F.hardswish(x), F.softplus(x, 2, 3), F.logsigmoid(x), F.glu(x, 1), F.prelu(x, w[:4, 0])
F.dropout(x, training=False), x.triu(1), x.tril(diagonal=-1), m.tril(), x.bfloat16() + 1, x.half() * y.half()
x.sum(), x.sum((0, -1), True), m.sum(axis=2), i.int().sum(1), x.mean(-2), i.mean(1, dtype=torch.float64), x.prod(1)
x.amax((1, 2)), x.amin(-1, keepdim=True), m.any(2), m.all(), x.any(dim=(0, 1)), x.logsumexp(2), i.count_nonzero(2)
x.max(), x.max(2), x.min(dim=-1, keepdim=True), i.max(1), x.argmax(), i.argmin(2, True), x.argmax(-1)
x.var(2), x.std((1, 2), unbiased=False), x.var(dim=-1, correction=2, keepdim=True), x.norm(dim=2), x.norm(p=1)
x.sort(dim=2, stable=True), i.argsort(dim=1, descending=True, stable=True), x.topk(2, 1, largest=False).values
x.cumsum(2), m.cumsum(-1), i.cumprod(1), x.softmax(2), F.softmax(i, -1, dtype=torch.float64), x.log_softmax(1)
i.float().histc(4, 0, 3), torch.bucketize(x, torch.arange(3)), torch.bucketize(i, torch.arange(3), right=True)
"""
MOVES = """
x.view(b, -1), x.view_as(y), x.reshape(shape=(-1, n)), x.mT.reshape_as(y), x.flatten(1, -2), x.unflatten(-1, (2, -1))
x.transpose(0, -2), x[0, 0].T, x.mT, x.permute(2, 0, -1, 1), x.movedim((0, 1), (-1, 0)), x.transpose(0, 1).contiguous()
x[:, :1].squeeze(), x[:, :1].squeeze((1, 3)), x.unsqueeze(-2), x[:, :1].expand(2, -1, 3, n, -1), x[0].expand_as(y)
x.narrow(2, -2, 2), x.select(2, -1), x.split(3, 2), x.split([1, n - 1], dim=2), x.chunk(2, 2), x.unbind(1), x.detach()
x.tensor_split(3, 2), x.tensor_split((1, -1), dim=2), torch.broadcast_tensors(x[:, :1] + 1, y + 1)
x.unfold(2, 2, 2) + 1
torch.cat([x, i], -2), torch.cat([x.new_zeros(0), x], dim=1), torch.stack((x, y), -1), x.repeat(2, 1, 1, 2, 1)
x.tile((2,)), x.repeat_interleave(2, 2), x.repeat_interleave(n), x.flip(0, -2), x.roll((1, -3), (1, 2)), x.roll(4)
F.pad(x, (1, -2, 0, n), value=3), F.pad(x, (1, 2, 2, 1), "reflect"), F.pad(x, (0, 1, 3, 0), "replicate")
F.pad(x, (1, 1, 2, 0), "circular"), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[:, :, :2], 2), x.diff(2, 2), m.diff()
torch.meshgrid(-x[0, 0, 0], -y[0, 0, :, 0], indexing="xy"), torch.meshgrid([-i[0, 0, 0], -i[0, 1, 0]], indexing="ij")
x[..., None, 1::2], x[-1, :, -3:], x[:, :, n // 2 : n + 5], x[:, [3, -1]], x[:, i[0, 0, 0] - 4], x[0, :, :, i[0, 0]]
x[:, i[0, 0], :, i[0, 1]], x[:, :, i[0, 0] % 2, i[0, 1]], x[torch.arange(b), i[:, 0, 0, 0]], F.embedding(i, w)
x.index_select(-1, i[0, 0, 0]), x.gather(1, i[:, :2]), x.take_along_dim(i[:1], -1), F.one_hot(i, 5)
x.scatter(1, i[:, :1], y), x.scatter(-1, i, 2.0), i.scatter_add(3, i, i), x.index_fill(1, i[0, 0, 0, :2], 7)
x.index_copy(1, torch.tensor([2, 0]), y[:, :2]), i.index_add(3, i[0, 0, 0], i)
torch.zeros(b, n), torch.ones(size=(n,), dtype=torch.bool), x.new_zeros((n, 2)), i.new_ones(b), torch.full((n,), n)
x.new_full((b,), 2), torch.zeros_like(i), torch.ones_like(x, dtype=torch.int32), torch.full_like(x, -math.inf)
torch.arange(n), torch.arange(1, 3 * n, 2), torch.arange(n, -1, -2), torch.arange(0, n, 0.5), torch.arange(end=b)
torch.tensor([b, n]), torch.tensor(1.5), torch.as_tensor(i, dtype=torch.float32), x.new_tensor([[1, 2]]), torch.eye(n)
x.to(torch.float64), i.to(x), x.to(memory_format=torch.channels_last), i.type_as(x), x.bool(), m.long(), x.clone()
"""
WRITES = """
(z := x.clone(), z[:, 1].add_(1), z.mT[..., ::2].mul_(y.mT[..., ::2]), z.view(b, -1)[:, :3].zero_())[0]
(z := x * 2, v := z[..., 1:3], z.relu_(), z.unbind(1)[2].copy_(y[0, 0]), z.select(2, -1).fill_(3), v + 1)[-1]
(z := x.clone(), put(z, m, 0), put(z, (0, slice(1, 3)), y[1, :2]), put(z, (..., [0, -1]), y[..., :2]))[0]
(z := i + 1, z.masked_fill_(m, 0), z.clamp_(max=2), z.scatter_(1, i[:, :1], 9), z.cumsum_(2))[0]
(z := x + y, z[:, 0], z.mT, z.view(b, -1)[:, 3:])
(x + y).chunk(2, -1)
"""
LAYERS = """
F.gelu(x), F.gelu(x, approximate="tanh"), F.mish(x), F.silu(x), x.lerp(y, 0.3), F.cosine_similarity(x, y[:1], dim=2)
F.linear(x, w, w[:, 0]), F.linear(x, w[0]), x @ y.mT, x @ w[0], i @ i.mT, x[0].bmm(y[0].mT), w[0].outer(i[0, 0, :, 0])
w[0].addmm(x[0, 0], w.T @ w, beta=2, alpha=3), x[0].baddbmm(batch1=x[0] @ y[0].mT, batch2=y[0], beta=0)
torch.einsum("bhnd,bhmd->bnm", x, y), torch.einsum("...d,ed", [x, w])
torch._weight_norm(x, y[:, :, :1, :1].sum(0, True), 1), F.group_norm(x, 2, w[0, :4])
F.layer_norm(x, (6,), w[0], w[1], 0.1), F.layer_norm(x, x.shape[2:]), F.rms_norm(x, (6,), w[0])
F.batch_norm(x, w[0, :4], w[1, :4].abs(), w[2, :4]), F.instance_norm(x, bias=w[0, :4]), F.normalize(x, dim=2)
attend(x, y, y, is_causal=True), attend(x[:, :, :2], y, x, is_causal=True, scale=0.3), attend(x, y, y, x @ y.mT > 0)
attend(x, y[:, :2], y[:, 2:], enable_gqa=True), attend(x[0, 0], y[0, 0], y[0, 1], attn_mask=x[0, 0, :, 0])
F.conv1d(x[0].mT, w[..., None], padding="valid"), F.conv2d(x, k[:, :2, 0], w[0, :4], (2, 1), 1, groups=2)
F.conv2d(x[0], k[:, :, 0], padding="same", dilation=2), F.conv3d(x[:, :, None], k, padding=1)
F.conv_transpose1d(x[:, :, 0], k[:, :, 0, 0], stride=2), F.conv_transpose2d(x, k[:, :, 0], None, 2, 1, 1, 2)
F.conv_transpose3d(x[:, :, None], k), F.max_pool1d(x[0], 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
F.max_pool3d(x, 2), F.avg_pool3d(x, 2, ceil_mode=True), F.unfold(x, (2, 3), 1, 1, 2)
F.avg_pool1d(x[0], 3, 1, 1), F.avg_pool2d(x, (2, 3), padding=1, count_include_pad=False)
F.adaptive_avg_pool1d(x[0], 4), F.adaptive_avg_pool2d(x, (2, None)), F.adaptive_avg_pool3d(x, 1)
F.adaptive_max_pool1d(x[0], 4), F.adaptive_max_pool2d(x, (3, 2)), F.adaptive_max_pool3d(x, 1)
F.interpolate(x, scale_factor=2), F.interpolate(x, (9, 4)), F.interpolate(x, scale_factor=1.7, mode="nearest-exact")
F.interpolate(x, (n + 2, 9), mode="bilinear"), F.interpolate(x[0], 9, mode="linear", align_corners=True)
F.interpolate(x, scale_factor=0.7, mode="bicubic"), F.interpolate(x[None], scale_factor=2, mode="trilinear")
F.grid_sample(x, y[..., :2], align_corners=False), F.grid_sample(x, y[..., :2], "nearest", "border", True)
F.cross_entropy(x, i[:, 0], ignore_index=2), F.cross_entropy(x[0, 0], i[0, 0, :, 0], w[0].abs(), reduction="none")
F.nll_loss(x, i[:, 0], w[0, :4], reduction="sum"), F.mse_loss(x, y), F.l1_loss(x, y, reduction="none")
F.binary_cross_entropy_with_logits(x, m.float(), y, pos_weight=w[0])
"""
FAMILIES = {"arithmetic": ARITHMETIC, "moves": MOVES, "writes": WRITES, "layers": LAYERS}
NAMES = {
    "__name__": "transformers",  # so that they count as a library's
    "torch": torch,
    "math": math,
    "F": torch.nn.functional,
    "attend": torch.nn.functional.scaled_dot_product_attention,
}


exec("def put(x, index, value): x[index] = value", NAMES)


def function_of(lines):
    body = ", ".join(f"({line})" for line in lines)
    start = "b := x.shape[0], n := x.shape[2], x := x.clone(), y := y.clone(), i := i.clone()"
    return eval(f"lambda x, y, i, m, w, k: ({start}, {body})[5:]", NAMES.copy())


def as_a_librarys_model(function):
    def forward(self, *inputs):
        return function(*inputs)

    forward = type(forward)(forward.__code__, NAMES, closure=forward.__closure__)
    return ft.optimize(type("Case", (torch.nn.Module,), {"forward": forward, "__module__": "transformers"})())


def inputs(b, n, is_wild=False):
    generator = torch.Generator().manual_seed(b + n)
    x, y = torch.randn(2, b, 4, n, 6, generator=generator) * 2
    for each in (x, y) if is_wild else ():
        places = torch.randint(40, each.shape, generator=generator)
        for at, value in enumerate([math.nan, math.inf, -math.inf, 0, 1, -0.5, 90, -90]):
            each[places == at] = value
    i, w, k = (
        torch.randint(4, x.shape, generator=generator),
        torch.randn(5, 6, generator=generator),
        x.new_ones(4, 4, 1, 3, 2),
    )
    return x.clone(), y.clone(), i, y > 0, w, k.uniform_(-1, 1, generator=generator)


def assert_same(got, expected):
    got, expected = (torch.utils._pytree.tree_leaves(each) for each in (got, expected))
    for index, (own, real) in enumerate(zip(got, expected, strict=True)):
        close = {"rtol": 2e-2 if real.itemsize == 2 else 1e-4, "atol": 1e-4} if real.is_floating_point() else {}
        torch.testing.assert_close(own, real, equal_nan=True, **close, msg=lambda text: f"result {index}: {text}")
        assert own.is_contiguous() or not real.is_contiguous(), f"result {index}"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_librarys_calls(family, subtests):
    for line in FAMILIES[family].strip().splitlines():
        function = function_of([line])
        with subtests.test(line), torch.inference_mode():
            model = as_a_librarys_model(function)
            for given in inputs(2, 5), inputs(3, 8), inputs(3, 7, is_wild=family != "layers"):
                assert_same(model(*given), function(*given))
                assert ft.report(model).startswith("graph"), ft.report(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_recorded_on_few_elements_serves_or_yields_to_more(family, subtests):
    for line in FAMILIES[family].strip().splitlines():
        function = function_of([line])
        with subtests.test(line), torch.no_grad():
            model = as_a_librarys_model(function)
            for given in inputs(0, 3), inputs(1, 1), inputs(1, 3), inputs(2, 3), inputs(2, 0):
                try:
                    expected = function(*given)
                except (ArithmeticError, RuntimeError, IndexError, ValueError) as error:
                    with pytest.raises(type(error), match=re.escape(str(error))):
                        model(*given)
                else:
                    assert_same(model(*given), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_dynamos_calls(family, operators_run):
    function = function_of(FAMILIES[family].strip().splitlines())
    compiled = torch.compile(function, backend="fastnorm", fullgraph=True, dynamic=False)
    for given in [each.flip(0) for each in inputs(3, 8)], inputs(3, 8):
        assert_same(compiled(*given), function(*given))
    assert {name for name in operators_run(lambda: compiled(*given)) if name.islower()} <= {"as_strided"}
