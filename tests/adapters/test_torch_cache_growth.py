"""A key-value cache grows where it lies, unless something else could see that."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
ft = pytest.importorskip("fastnorm.torch")

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_growing(window, mode):
    torch.manual_seed(0)
    config = transformers.MistralConfig(**SIZES, num_key_value_heads=1, sliding_window=window, initializer_range=0.3)
    model = transformers.MistralForCausalLM(config).eval()

    def story(model):
        cache, seen, blocks = transformers.DynamicCache(config=config), [], []
        for token in range(80):
            if token == 20:
                held, array = cache.layers[0].keys, cache.layers[1].values.numpy()
            if token == 21:
                for layer in cache.layers:
                    layer.keys.mul_(2), layer.values.mul_(2)
            if token == 30:
                seen.append(model(torch.tensor([[7]]), None, None, copy.deepcopy(cache)).logits)
            seen.append(model(torch.tensor([[token % 40]]), None, None, cache).logits)
            blocks.append(cache.layers[0].values.untyped_storage().data_ptr())
        return [*seen, held, torch.from_numpy(array)], len(set(blocks))

    with mode():
        (results, blocks), (expected, _) = story(ft.optimize(model)), story(model)
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-3)
    assert blocks <= 4


def test_banned_tokens_get_the_same_scores():
    torch.manual_seed(0)
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**SIZES, num_key_value_heads=1)).eval()
    bans = {"eos_token_id": [2, 39, 77], "suppress_tokens": [5, 6], "begin_suppress_tokens": [8]}
    wanted = {"max_new_tokens": 5, "output_scores": True, "return_dict_in_generate": True, "pad_token_id": 0}
    for least in {"min_new_tokens": 3}, {"min_length": 5, "repetition_penalty": 1.5}:
        results = (
            m.generate(torch.tensor([[3, 4, 9]]), **bans, **wanted, **least) for m in (ft.optimize(model), model)
        )
        torch.testing.assert_close(*(each.scores for each in results))
