"""Building the model that a GGUF file describes."""

from typing import Any

import gguf
import torch
import transformers
from torch import Tensor

from fastnorm.torch._bridge.store import Form
from fastnorm.torch._gguf import weights
from fastnorm.torch._gguf.config import ROTATION_TENSORS, config_of, stop_tokens
from fastnorm.torch._gguf.file import GgufFile, StoredTensor
from fastnorm.torch._models import optimize

_ARCHITECTURES = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
_ROTATED = "attn_q", "attn_k"


def _empty_model(file: GgufFile) -> Any:
    """Its parameters have no memory, and its buffers have their values."""
    try:
        config = config_of(file)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    except (ValueError, ImportError, OSError):
        raise
    except Exception as error:  # the checks of a config raise classes of their own
        raise ValueError(f"its settings make no model ({type(error).__name__}: {error})") from error
    config.architectures = [type(model).__name__]
    return model


def _fill_buffers(model: Any) -> None:
    for module in model.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            module._buffers.update({name: torch.empty_like(each, device="cpu") for name, each in buffers.items()})
            model._init_weights(module)


def _sources(file: GgufFile, names: gguf.TensorNameMap, name: str, shape: tuple[int, ...]) -> list[StoredTensor]:
    """The tensors that make up a parameter."""
    if len(shape) == 3:
        layer, role = name.split(".")[2], name.rpartition(".")[2].removesuffix("_proj")
        whole = f"blk.{layer}.ffn_{role}_exps.weight"
        stored = [whole] if whole in file.tensors else [whole.replace(role, each) for each in role.split("_")]
        shape = shape[0], shape[1] // len(stored), shape[2]
    else:
        stored = [names.get_name(name, try_suffixes=(".weight", ".bias")) or name]
    parts = list(map(file.tensor, stored))
    for part in parts:
        if (1,) * (len(shape) - len(part.shape)) + part.shape != shape:
            raise ValueError(f"{part.name} has the shape {part.shape}, expected {shape} from the file's settings")
    return parts


def _parameter(file: GgufFile, parts: list[StoredTensor], form: Form, head: int) -> Tensor:
    role = parts[0].name.split(".")[-2]
    rotated_head = head if file.architecture == "llama" and role in _ROTATED else None
    if len(form.shape) == 1:
        is_shifted = file.architecture.startswith("gemma") and role.endswith("norm")  # stored as 1 + weight
        return weights.vector(parts[0], rotated_head, float(is_shifted))
    return weights.matrix(parts[0], form, rotated_head) if len(form.shape) == 2 else weights.experts(parts, form)


@torch.inference_mode(False)
def model_of(file: GgufFile) -> Any:
    model = _empty_model(file)
    names = gguf.get_tensor_name_map(_ARCHITECTURES[file.architecture], model.config.num_hidden_layers)
    sources = {id(each): _sources(file, names, name, tuple(each.shape)) for name, each in model.named_parameters()}
    if (
        unused := file.tensors.keys()
        - {part.name for parts in sources.values() for part in parts}
        - {*ROTATION_TENSORS}
    ):
        raise ValueError(f"it has the tensor {min(unused)}, for which {type(model).__name__} has no place")
    _fill_buffers(model)
    loaded: dict[int, Tensor] = {}
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        (owner, _, own), parts = name.rpartition("."), sources[id(empty)]
        if id(empty) not in loaded:
            loaded[id(empty)] = _parameter(file, parts, Form.of(empty), model.config.head_dim)
        setattr(module := model.get_submodule(owner), own, loaded[id(empty)])
        if empty.dim() > 1 and (types := weights.dequantized_types(parts)):
            module._fastnorm_dequantized = sorted({*types, *getattr(module, "_fastnorm_dequantized", ())})
    if stops := stop_tokens(file):
        model.generation_config.eos_token_id = stops if len(stops) > 1 else stops[0]
        model.generation_config.pad_token_id = (
            stops[0] if model.config.pad_token_id is None else model.config.pad_token_id
        )
    return optimize(model, inplace=True)
