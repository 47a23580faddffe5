"""Stored models open. Users hold such files, so a change that breaks one needs a new format, not a new sample."""

import io
import pickle
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
assert_close = torch.testing.assert_close

# Another CPU rounds the input of a quantised layer in another way.
TOLERANCE = {"q4_0 llama": 0.05, "q8_0 gpt2": 0.05, "int8 decoder": 0.05, "bfloat16": 0.02}


def load(name):
    return torch.load(Path(__file__).with_name(name), weights_only=False)


def test_the_first_sample_opens():
    models, inputs, expected = load("optimised_format_1.pt")
    assert_close([model(x) for model, x in zip(models, inputs, strict=True)], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("sample", ["layers", "transformers"])
@torch.no_grad()
def test_a_sample_opens_and_is_stored_again_under_public_names(sample, format):
    if sample == "transformers":
        pytest.importorskip("transformers")
    for name, (model, inputs, expected) in load(f"{sample}_format_{format}.pt").items():
        data = pickle.dumps(model, protocol=2)
        assert not re.findall(rb"fastnorm[.\w]*[.\n]_\w*", data)
        for each in model, pickle.loads(data):
            y = each(*inputs)
            assert_close(getattr(y, "logits", y), expected, rtol=0, atol=TOLERANCE.get(name, 1e-4))
        assert all(re.search("weight|bias", key) for key, _ in model.named_parameters())
        if quantize := re.match(r"q\d_0|int8", name):
            assert f"packed as {quantize[0]}" in ft.report(model)


def test_a_file_whose_tensors_come_after_the_pickle():
    model, file = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5)), io.BytesIO()
    model[1].weight = model[0].weight
    torch.save(ft.optimize(model), file, _use_new_zipfile_serialization=False)
    file.seek(0)
    assert_close(torch.load(file, weights_only=False)(torch.arange(5)), model(torch.arange(5)))


def test_a_weight_that_is_stored_in_several_numbers(monkeypatch):
    monkeypatch.setattr("fastnorm.torch._bridge.pickles._NUMBER_BYTES", 24)
    layer = torch.nn.Linear(5, 7).requires_grad_(False)
    layer.weight[2:5] = layer.weight[-1] = 0
    assert torch.equal(pickle.loads(pickle.dumps(ft.optimize(layer))).weight, layer.weight)


def test_an_unknown_format_or_part_is_refused():
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        ft.rebuild(3, "layer", torch.nn.Linear)
    with pytest.raises(ValueError, match="'graph'"):
        ft.rebuild(2, "graph")
