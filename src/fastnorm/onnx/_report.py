"""The text of a session's report."""

import collections
from collections.abc import Sequence

from fastnorm._graph.summary import summary
from fastnorm.onnx._importer import has_native_form
from fastnorm.onnx._stages import Stage
from fastnorm.onnx._steps import Body, every_step


def describe(body: Body, stages: Sequence[Stage]) -> str:
    steps = list(every_step(body.steps))
    if stages:
        programs = [stage.executable for stage in stages if stage.executable.nodes]
        lines = [
            f"{len(steps)} nodes run as {len(programs)} native program{'s' * (len(programs) != 1)}.",
            *summary(programs),
        ]
        outside = [(step, reason, inner) for stage in stages for step, reason, _, inner in stage.outside]
    else:
        lines = [f"{len(steps)} nodes. What is fused depends on the inputs, and shows after the first call."]
        outside = [(step, "it has no native form", None) for step in steps if not has_native_form(step)]
    lines += [f"{step} is counted in Python: {reason}." for step, reason, inner in outside if inner]
    by_reason = collections.defaultdict(list)
    for step, reason, inner in outside:
        if not inner:
            by_reason[step.op, reason].append(repr(step.name))
    lines.append(f"Nodes on ONNX's reference code: {sum(map(len, by_reason.values())) or 'none'}.")
    lines += [f"  {op}, since {reason}: {', '.join(names)}" for (op, reason), names in by_reason.items()]
    return "\n".join(lines)
