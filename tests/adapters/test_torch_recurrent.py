"""PyTorch's recurrent layers and cells within a graph, at other sizes than those recorded."""

import pytest

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
nn = torch.nn

LAYERS = {
    "lstm": lambda: nn.LSTM(6, 5, 2, bidirectional=True),
    "gru": lambda: nn.GRU(6, 5, batch_first=True),
    "rnn": lambda: nn.RNN(6, 5, nonlinearity="relu", bias=False),
    "lstm cell": lambda: nn.Sequential(nn.Flatten(0, 1), nn.LSTMCell(6, 5)),
    "gru cell": lambda: nn.Sequential(nn.Flatten(0, 1), nn.GRUCell(6, 5)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), LAYERS[name]()).eval()
    fast = ft.optimize(model)
    with torch.no_grad():
        for shape in (4, 3, 6), (7, 2, 6), (1, 1, 6):
            x = torch.randn(shape)
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
            assert ft.report(fast).startswith("graph"), ft.report(fast)
