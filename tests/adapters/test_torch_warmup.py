"""After ``fastnorm.torch.warmup``, no shape of that model compiles or loads anything."""

import sys

import pytest
from processes import run_alone

torch = pytest.importorskip("torch")

import fastnorm.torch  # noqa: E402

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


def warm_up_and_run_other_shapes(kind):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES, pad_token_id=0)
    auto = transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModelForSequenceClassification
    model = fastnorm.torch.optimize(auto.from_config(config))
    fastnorm.torch.warmup(model, input_ids=torch.randint(3, 50, (2, 9)))
    opened = []
    sys.addaudithook(lambda name, args: name == "open" and str(args[0]).endswith(".kernel") and opened.append(args[0]))
    for threads, *shape in (1, 1, 1), (2, 5, 3), (4, 1, 500), (3, 40, 33):
        torch.set_num_threads(threads)
        ids, mask = torch.randint(3, 50, shape), torch.ones(shape, dtype=torch.long)
        for hidden in 0, shape[1] // 2:
            mask[::2, :hidden] = 0
            with torch.inference_mode():
                model(input_ids=ids, attention_mask=mask)
            if kind == "llama":
                model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=9)
    assert not opened


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_no_shape_needs_another_kernel(kind):
    pytest.importorskip("transformers")
    run_alone(warm_up_and_run_other_shapes, kind)


def test_a_training_model_and_the_random_state_stay_as_they_are():
    model = fastnorm.torch.convert(torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout()))
    x, state = torch.ones(5, 4), torch.get_rng_state()
    fastnorm.torch.warmup(model, x)
    assert not model[0].running_mean.any()
    assert torch.equal(state, torch.get_rng_state())


def test_bad_arguments_raise():
    model = fastnorm.torch.optimize(torch.nn.Linear(4, 2))
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        fastnorm.torch.warmup(model, torch.ones(3, 5))
    with pytest.raises(TypeError, match=r"fastnorm\.torch\.warmup"):
        fastnorm.warmup(model)
