"""What the rules made of some graphs, for a front end's report."""

import collections
from collections.abc import Sequence

from fastnorm._graph.executable import Executable
from fastnorm._graph.ir import Node


def _format(node: Node) -> str | None:
    if node.op not in ("linear", "grouped_linear"):
        return {"integer_linear": "the file's bytes", "block_linear": "the file's blocks"}.get(node.op)
    weight = node.inputs[1].constant
    packed = weight and next((each.packed for each in (weight, *weight.sources) if each.packed), None)
    return packed.quantize if packed else weight and weight.quantize


def summary(programs: Sequence[Executable]) -> list[str]:
    fired = sum((each.fired for each in programs), collections.Counter[str]())
    fired["elementwise loop"] = sum(len(each.chains) for each in programs)
    formats = collections.Counter(filter(None, (_format(node) for each in programs for node in each.nodes)))
    lines = [f"  {name}: {count}" for name, count in sorted(fired.items()) if count]
    lines += [f"  padding: {each.padding}" for each in programs if each.padding]
    return lines + [f"  product on {name}: {count}" for name, count in sorted(formats.items())]
