"""Saying what became of each layer of a model."""

import collections
from typing import Any

from torch import jit, nn

from fastnorm.torch._huggingface import asks_the_registry, attention_objection
from fastnorm.torch._layer import is_ours
from fastnorm.torch._models import check_model
from fastnorm.torch._packed import PackedTensor
from fastnorm.torch._rewritten import Rewritten
from fastnorm.torch._standard import OURS, objection, torch_class, unserved_option


def _packing(module: Any) -> list[str]:
    stores = (weight.store for weight in module.parameters(recurse=False) if type(weight) is PackedTensor)
    formats = (getattr(store.packed(), "quantize", None) for store in stores)
    return [f"packed as {format}" if format else "packed" for format in formats]


def _outcome(module: Any) -> tuple[str, str] | None:
    """Whether it was replaced or left, and how or why. None for a module that only calls its children."""
    if isinstance(module, Rewritten) and (graph := module._rewritten_graph()):
        return "replaced", ", ".join(dict.fromkeys([*_packing(module), *graph.gains]))
    if isinstance(module, jit.ScriptModule):
        return "left", "it is TorchScript"
    if asks_the_registry(module):
        return ("left", reason) if (reason := attention_objection(module)) else ("replaced", "attention")
    if torch_class(module) in OURS and (reason := objection(module) or unserved_option(module)):
        return "left", reason
    if devices := {str(weight.device) for weight in module.parameters(recurse=False) if not weight.is_cpu}:
        return "left", f"it is on {min(devices)}"
    if (packing := _packing(module)) and not isinstance(module, nn.Embedding):  # which reads a tied weight's table
        return "replaced", ", ".join(dict.fromkeys(packing))
    if is_ours(type(module)) or type(module).__module__ == "fastnorm.torch":
        return "replaced", "on the kernels"
    if torch_class(module) in OURS:
        return "left", "it has not been converted"
    return None if module._modules else ("left", "fastnorm has no faster kernel for it")


def report(model: nn.Module) -> str:
    """Say which modules `convert` or `optimize` replaced, and which they left on PyTorch, with the reason.

    Parameters
    ----------
    model : torch.nn.Module
        What either function returned.

    Returns
    -------
    str
        A line for each class and outcome, with the number of such modules and the names of the first few.
    """
    check_model(model)
    names = collections.defaultdict(list)
    for name, module in model.named_modules():
        if outcome := _outcome(module):
            names[*outcome, type(module).__name__].append(name or "the model")
    ordered = sorted(names.items(), key=lambda item: item[0][0] == "left")
    return "\n".join(
        f"{verdict:8} {len(paths):3} x {kind}: {reason} ({', '.join(paths[:3])}{', ...' * (len(paths) > 3)})"
        for (verdict, reason, kind), paths in ordered
    )
