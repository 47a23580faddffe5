"""Every way of generating gives an optimised model the tokens of the original."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
ft = pytest.importorskip("fastnorm.torch")
from language_models import IDS, TOKENS, decoder  # noqa: E402

LEFT_PADDED = {"inputs": IDS, "attention_mask": (torch.arange(9) >= torch.tensor([[0], [3]])).long()}


def pair(model):
    return ft.optimize(model), model


@pytest.fixture(scope="module")
def llamas():
    return pair(decoder())


def generated(model, **options):
    torch.manual_seed(0)
    return model.generate(max_new_tokens=12, min_new_tokens=12, **options).tolist()


def assert_same_tokens(models, **options):
    assert generated(models[0], **options) == generated(models[1], **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"do_sample": True}, {"cache_implementation": "static"}, {"use_cache": False}],
    ids=str,
)
def test_a_padded_batch(llamas, options):
    assert_same_tokens(llamas, **LEFT_PADDED, **options)


def test_a_window_shorter_than_the_text():
    assert_same_tokens(models := pair(decoder("mistral", sliding_window=11)), **LEFT_PADDED)
    assert ft.report(models[0]).startswith("graph")


def test_guesses_that_are_checked_and_taken_back(llamas):
    (fast, model), prompt = llamas, IDS[:1, :4].repeat(1, 3)
    expected, assistant = generated(model, inputs=prompt), ft.optimize(decoder(intermediate_size=32))
    assert generated(fast, inputs=prompt, prompt_lookup_num_tokens=3) == expected
    assert generated(fast, inputs=prompt, assistant_model=assistant) == expected


def test_a_streamer_sees_each_token(llamas):
    class Collector(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append(None)

    generated(llamas[0], inputs=IDS[:1], streamer=(seen := Collector()))
    assert seen == [*generated(llamas[1], inputs=IDS[:1])[0], None]


def shallow_copy(cache):
    twin = copy.copy(cache)
    twin.layers = list(map(copy.copy, cache.layers))
    return twin


@pytest.mark.parametrize("duplicate", [shallow_copy, copy.deepcopy])
def test_a_cache_that_is_copied_or_cropped_goes_its_own_way(llamas, duplicate):
    def history(model):
        def feed(cache, *tokens):
            return [model(torch.tensor([[token]]), past_key_values=cache).logits for token in tokens]

        first = model(IDS[:1]).past_key_values
        results = feed(first, 30, 31)
        second, keys = duplicate(first), first.layers[0].keys
        results += feed(second, 32) + feed(first, 33, 34) + feed(second, 35)
        first.crop(-3)
        return results + feed(first, 36, 37) + feed(second, 38), keys

    torch.testing.assert_close(*map(history, llamas), rtol=1e-3, atol=1e-3)


HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
} | {"init_std": 0.3}
ENCODER_DECODERS = {
    "T5": {"num_layers": 1, "num_heads": 4, "d_kv": 8, "d_ff": 48, "initializer_factor": 2.0},
    "Bart": HALVES,
    "Whisper": HALVES | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None},
}


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_an_encoder_decoder(name):
    torch.manual_seed(0)
    sizes = {"vocab_size": 70, "d_model": 32, "decoder_start_token_id": 1} | TOKENS | ENCODER_DECODERS[name]
    config = getattr(transformers, f"{name}Config")(**sizes)
    models = pair(getattr(transformers, f"{name}ForConditionalGeneration")(config).eval())
    inputs = {"input_features": torch.randn(2, 8, 20)} if name == "Whisper" else LEFT_PADDED
    for beams in 1, 2:
        assert_same_tokens(models, **inputs, num_beams=beams)
    assert ft.report(models[0]).startswith("graph")
