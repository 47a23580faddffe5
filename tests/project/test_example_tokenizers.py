"""The examples' use of `tokenizers`, in the version that installs beside `transformers`."""

import importlib.metadata
import importlib.util
import runpy
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

tokenizers = pytest.importorskip("tokenizers")

ROOT = Path(__file__).parents[2]
WORDS = ["?", "pad", "end", "blue", "sky"]


@pytest.fixture
def run_main(monkeypatch, tmp_path, capsys):
    """Run an example with a tokenizer of five words and a stand-in for its model, and return what it printed."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding(pad_id=1, length=9)  # as a published file may
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    pytest.importorskip("safetensors.numpy").save_file({}, tmp_path / "model.safetensors")
    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", lambda _, name: str(tmp_path / name))

    def run(example, *arguments, **stand_ins):
        main = runpy.run_path(str(ROOT / "examples" / example))["main"]
        main.__globals__.update(stand_ins)
        monkeypatch.setattr(sys, "argv", [example, *arguments])
        main()
        return capsys.readouterr().out

    return run


def test_minilm_truncates_and_does_not_pad(run_main):
    def encode(ids, real):
        assert real.sum(1).tolist() == [256, 2]
        return np.eye(len(WORDS), dtype=np.float32)[ids]

    printed = run_main("minilm.py", "sky " * 300, "blue sky", MiniLM=lambda weights, quantize: encode)
    assert printed.splitlines()[1].split() == ["0.71", "1.00", "blue", "sky"]


def test_smollm_prints_until_the_end_of_its_turn(run_main):
    def predict(tokens, start):
        return np.eye(len(WORDS))[{3: 4, 4: 2}.get(tokens[-1], 3)]

    assert run_main("smollm.py", "why", SmolLM=lambda weights, capacity, quantize: predict).startswith("blue sky\n")


@pytest.mark.parametrize(("example", "model"), [("minilm.py", "MiniLM"), ("smollm.py", "SmolLM")])
@pytest.mark.parametrize("format", [None, "int8", "q8_0", "q4_0"])
def test_the_quantize_flag_reaches_the_model(run_main, example, model, format):
    class Built(Exception):
        pass

    def build(weights, quantize, **_):
        raise Built(quantize)

    with pytest.raises(Built) as built:
        run_main(example, *(["--quantize", format] if format else []), **{model: build})
    assert built.value.args == (format,)


def test_the_extra_accepts_what_transformers_installs():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for requirement in map(Requirement, extras["examples"]):
        assert importlib.metadata.version(requirement.name) in requirement.specifier
