"""A group norm applies the activation that follows it, and nothing that only looks like one."""

import pytest

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.usefixtures("kernels_at_every_size")


@pytest.mark.parametrize(
    ("then", "is_fused"),
    [
        (F.silu, True),
        (lambda y: F.leaky_relu(y, -1.5), True),
        (lambda y: F.leaky_relu(y, 0.2).relu() * 2 + 1, True),
        (lambda y: y.relu() + y, False),
        (lambda y: F.leaky_relu(y, 0.2) + y, False),
        (lambda y: torch.where(y < 1, y * 0.2, y), False),
        (lambda y: torch.where(y < 0, y, y * 0.2), False),
        (lambda y: F.prelu(y, torch.arange(6.0)), False),
    ],
)
def test_the_activation_after_a_group_norm(then, is_fused):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.GroupNorm(3, 6)
            nn.init.normal_(self.norm.bias)

        def forward(self, x):
            return then(self.norm(x))

    torch.manual_seed(0)
    frozen = ft.optimize(model := Model().eval())
    for layout in torch.contiguous_format, torch.channels_last:
        x = torch.randn(2, 6, 5, 7).contiguous(memory_format=layout)
        with torch.no_grad():
            torch.testing.assert_close(frozen(x), model(x))
    assert ("activation fused" in ft.report(frozen)) == is_fused
