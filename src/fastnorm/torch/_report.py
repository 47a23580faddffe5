"""Saying what became of each part of a model."""

import collections
import re
from collections.abc import Iterator
from typing import Any

from torch import jit, nn

from fastnorm._graph.summary import summary
from fastnorm.torch._bridge.packed import PackedTensor
from fastnorm.torch._capture.blocks import Block, Runner
from fastnorm.torch._capture.formulas import Converted, calls_attention, formula_of
from fastnorm.torch._capture.recorded import Recorded
from fastnorm.torch._capture.recording import Recording
from fastnorm.torch._layers.huggingface import asks_the_registry, attention_objection
from fastnorm.torch._layers.layer import is_ours
from fastnorm.torch._layers.standard import OURS, objection, torch_class, unserved_option
from fastnorm.torch._models import check_model

_Line = tuple[str, str, str, nn.Module]  # a verdict, how or why, and the module with its name


def _packing(module: Any) -> str:
    stores = (weight.store for weight in module.parameters(recurse=False) if type(weight) is PackedTensor)
    formats = dict.fromkeys(f"packed as {store.format}" if store.format else "packed" for store in stores)
    return ", ".join(
        [*formats, *(f"dequantised from {each}" for each in vars(module).get("_fastnorm_dequantized", ()))]
    )


def _layer_outcome(module: Any) -> tuple[str, str] | None:
    """For a module that Python calls. None if it only calls its children."""
    if isinstance(module, Converted) and calls_attention(module):
        return "replaced", "it calls scaled_dot_product_attention"
    if isinstance(module, Converted) and (formula := formula_of(module)):
        return "replaced", f"its formula is {formula}"
    if isinstance(module, jit.ScriptModule):
        return "left", "it is TorchScript"
    if asks_the_registry(module):
        return ("left", reason) if (reason := attention_objection(module)) else ("replaced", "attention")
    if torch_class(module) in OURS and (reason := objection(module) or unserved_option(module)):
        return "left", reason
    if devices := {str(weight.device) for weight in module.parameters(recurse=False) if not weight.is_cpu}:
        return "left", f"it is on {min(devices)}"
    if packing := _packing(module):
        return "replaced", packing
    if torch_class(module) in OURS:
        return ("replaced", "on the kernels") if is_ours(type(module)) else ("left", "it has not been converted")
    if type(module).__module__ == "fastnorm.torch":
        return "replaced", "on the kernels"
    return None if module._modules or isinstance(module, Block) else ("left", "fastnorm has no faster kernel for it")


def _foldable_norms(block: nn.Module) -> int:
    """Those that follow a convolution among their parent's children, as is usual for one that reads it."""
    pairs = (pair for each in block.modules() for pair in zip(each.children(), list(each.children())[1:], strict=False))
    return sum(
        isinstance(a, nn.modules.conv._ConvNd) and isinstance(b, nn.modules.batchnorm._BatchNorm) for a, b in pairs
    )


def _graph_detail(recording: Recording) -> str:
    facts = [line.strip() for line in summary([recording.executable])]
    if recording.batch_norms:
        unfolded = sum(node.label.endswith("batch_norm") for node in recording.executable.chains)
        facts.insert(0, f"batch norm folded: {recording.batch_norms - unfolded} of {recording.batch_norms}")
    return ", ".join(facts) or "one program"


def _block_outcome(block: nn.Module) -> tuple[str, str]:
    runner = Runner.of(block)
    way = runner.way()
    if way is None or way.reason:
        return "python", way.reason if way else runner.reason
    if way.latest:
        return "graph", _graph_detail(way.latest)
    if isinstance(way, Recorded) and (reason := way.objection()):
        return "python", reason
    plan = "recorded" if isinstance(way, Recorded) else "traced by Dynamo"
    expected = f", expecting a batch norm folded in {count} of its layers" if (count := _foldable_norms(block)) else ""
    return "planned", f"its first call will be {plan} as one graph if it can be{expected}"


def _lines(name: str, module: nn.Module, seen: set[int], graph: Runner | None = None) -> Iterator[_Line]:
    """`graph` is that of the block around the module which runs as one."""
    if id(module) in seen:
        return
    seen.add(id(module))
    # A block may have been called past its parent since, as by `generate`.
    if isinstance(module, Block) and (graph is None or Runner.of(module).called_at > graph.called_at):
        verdict, detail = _block_outcome(module)
        graph = None if verdict == "python" else Runner.of(module)
        yield verdict, detail, name, module
    if graph and _packing(module):
        yield "replaced", _packing(module), name, module
    elif not graph and (outcome := _layer_outcome(module)):
        yield *outcome, name, module
    for own, child in module.named_children():
        yield from _lines(f"{name}.{own}" if name else own, child, seen, graph)


def report(model: nn.Module) -> str:
    """Say what runs as one graph, what was fused, packed or replaced, and why anything was not.

    Parameters
    ----------
    model : torch.nn.Module
        What `convert` or `optimize` returned. A block's line describes its latest call, or else what is planned.

    Returns
    -------
    str
        A line for each class and outcome, with the number of such modules and the names of the first few.
    """
    check_model(model)
    names = collections.defaultdict(list)
    for verdict, detail, name, module in _lines("", model, set()):
        names[verdict, re.sub(r"\s+", " ", detail), type(module).__name__].append(name or "the model")
    ranks = ["graph", "planned", "python", "replaced", "left"]
    return "\n".join(
        f"{verdict:8} {len(paths):3} x {kind}: {detail} ({', '.join(paths[:3])}{', ...' * (len(paths) > 3)})"
        for (verdict, detail, kind), paths in sorted(names.items(), key=lambda item: ranks.index(item[0][0]))
    )
