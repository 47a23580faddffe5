"""Tiny `transformers` models with weights large enough for a mistake to show."""

import torch
import transformers

IDS = torch.arange(3, 21).view(2, 9)
SIZES = {"vocab_size": 70, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def decoder(kind="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | HEADS | TOKENS | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def formats(model):
    """Of the packed weights, by the last part of their names that says anything."""
    weights = model.named_parameters(remove_duplicate=False)
    stores = {name.removesuffix(".weight").split(".")[-1]: getattr(weight, "store", None) for name, weight in weights}
    return {name: store.format for name, store in stores.items() if store}
