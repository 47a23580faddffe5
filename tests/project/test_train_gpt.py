"""The training example, on a tiny model and a text that repeats."""

import importlib
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

TEXT = "the quick brown föx jumps over the lazy dog. " * 8
HEADS, CONTEXT = 2, 12


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return importlib.import_module("examples.train_gpt")


def tiny(example):
    tokens, vocabulary = example.encode(TEXT)
    return example.initial_weights(vocabulary, layers=2, width=24, context=CONTEXT), example.batches(tokens, 5, CONTEXT)


def test_gradients_match_finite_differences(example, rng):
    weights, batches = tiny(example)
    weights = {name: weight + 0.2 * rng.standard_normal(weight.shape) for name, weight in weights.items()}
    model = example.GPT(weights, HEADS)
    for batch in itertools.islice(batches, 2):  # the second pass writes over the arrays of the first
        model.forward(*batch)
        model.backward(*batch)
    for name, weight in weights.items():
        direction, losses = rng.standard_normal(weight.shape), []
        for step in 1e-6, -1e-6:
            model.weights = weights | {name: weight + step * direction}
            losses.append(model.forward(*batch))
        slope = (losses[0] - losses[1]) / 2e-6
        assert_allclose(np.vdot(model.gradients[name], direction), slope, rtol=1e-5, atol=1e-7, err_msg=name)


def test_the_loss_falls(example):
    weights, batches = tiny(example)
    losses = list(itertools.islice(example.train(example.GPT(weights, HEADS), batches, rate=0.01), 150))
    assert losses[0] == pytest.approx(np.log(len(set(TEXT))), abs=0.1)
    assert np.mean(losses[-10:]) < 0.5


def test_training_follows_pytorch(example):
    pytest.importorskip("torch")
    peer = importlib.import_module("benchmarks.contenders.torch_gpt")
    weights, batches = tiny(example)
    batches = list(itertools.islice(batches, 20))
    expected = list(peer.train(peer.GPT(weights, HEADS), batches, example.RATE, example.BETAS, example.EPS))
    assert_allclose(list(example.train(example.GPT(weights, HEADS), batches)), expected, rtol=0, atol=1e-4)


def test_the_command(example, tmp_path, monkeypatch, capsys):
    file = tmp_path / "input.txt"
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", str(file), "--steps", "2"])
    for complaint in "cannot read", "has 5 characters":
        with pytest.raises(SystemExit):
            example.main()
        assert complaint in capsys.readouterr().err
        file.write_text("short", encoding="utf-8")
    file.write_text(TEXT, encoding="utf-8")
    example.main()
    _, first, second = map(str.split, capsys.readouterr().out.splitlines())
    assert first[-1] == "tokens/s"
    assert float(second[3]) < float(first[3])
