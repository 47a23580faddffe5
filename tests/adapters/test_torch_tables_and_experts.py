"""Embedding tables and a mixture's experts run from their packed form, in a graph and outside one."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
ft = pytest.importorskip("fastnorm.torch")
from language_models import IDS, decoder, formats  # noqa: E402

import fastnorm as fn  # noqa: E402

assert_close, nn = torch.testing.assert_close, torch.nn
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},  # transposed, and with biases
}


@pytest.fixture
def forbid_unpacking(monkeypatch):
    return lambda: monkeypatch.setattr(fn.PackedWeight, "unpack", lambda self: pytest.fail(f"{self} was unpacked"))


def dequantized(fast, model):
    model = copy.deepcopy(model)
    model.load_state_dict(fast.state_dict())
    return model


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_tied_table_is_held_once_and_read_where_it_lies(quantize, forbid_unpacking):
    model = decoder(tie_word_embeddings=True, vocab_size=2000)
    fast = ft.optimize(model, quantize=quantize)
    table, values = fast.model.embed_tokens, fast.lm_head.weight.clone()
    assert len(pickle.dumps(table, torch.serialization.DEFAULT_PROTOCOL)) < 1.1 * table.weight.store.packed().nbytes
    forbid_unpacking()
    assert torch.equal(table(IDS.T.int()), values[IDS.T])
    assert torch.equal(table.weight[-IDS], values[-IDS])
    assert torch.equal(fast(IDS, output_hidden_states=True).hidden_states[0], values[IDS])
    fast(IDS, logits_to_keep=1)  # multiplies a slice
    assert ft.report(fast).startswith("graph")
    for call in table, fast:
        for bad in -1, 2000:
            with pytest.raises(IndexError):
                call(torch.tensor([[3, bad]]))


def test_only_a_vocabularys_table_is_quantised_unless_a_mapping_names_another():
    model = decoder("gpt2", tie_word_embeddings=False)
    for quantize, expected in [
        (None, {}),
        ("q4_0", {"wte": "q8_0"}),
        ({"*": "q4_0"}, {"wte": "q4_0"}),
        ({"transformer.wpe": "int8"}, {"wpe": "int8"}),
    ]:
        chosen = formats(ft.optimize(model, quantize=quantize))
        assert {name: chosen[name] for name in chosen.keys() & {"wte", "wpe"}} == expected


def test_optimising_again_keeps_the_formats():
    fast = ft.optimize(decoder(), quantize="q4_0")
    assert formats(ft.optimize(fast)) == formats(fast)


@pytest.mark.parametrize(("kind", "quantize"), [("mixtral", None), ("mixtral", "q8_0"), ("gpt_oss", None)])
def test_a_mixture_is_one_graph_on_packed_experts(kind, quantize, forbid_unpacking):
    model = decoder(kind, **MIXTURES[kind])
    fast = pickle.loads(pickle.dumps(ft.optimize(model, quantize=quantize)))
    plain, chosen = dequantized(fast, model), formats(fast)
    assert (chosen["gate_up_proj"], chosen["down_proj"]) == (quantize, quantize)
    assert chosen["gate" if kind == "mixtral" else "router"] is None
    forbid_unpacking()
    for ids in IDS, IDS[:1, :1], IDS.flip(1) + 7:
        got, expected = fast(ids).logits, plain(ids).logits
        assert (got - expected).norm() < (0.05 if quantize else 1e-5) * expected.norm()
        assert ft.report(fast).startswith("graph")
    assert f"Experts: packed{f' as {quantize}' * bool(quantize)} " in ft.report(fast)


@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_follow_a_write_and_run_under_a_hook(kind, forbid_unpacking):
    model = decoder(kind, **MIXTURES[kind])
    fast = ft.optimize(model)
    for each in model, fast:
        experts = each.model.layers[0].mlp.experts
        experts.down_proj[1, 2] += 3
        experts.register_forward_hook(lambda module, inputs, y: 2 * y)
    assert_close(fast.state_dict(), model.state_dict(), rtol=0, atol=0)
    fast(IDS)  # packs the change
    forbid_unpacking()
    assert_close(fast(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)
