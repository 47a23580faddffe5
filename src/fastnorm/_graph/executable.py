"""A graph as programs: one for each call whose sizes keep the guards under which the graph was built."""

import array
import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnorm._graph.fusion import Chain, chains
from fastnorm._graph.ir import ELEMENTWISE, Node, in_order
from fastnorm._graph.lower_layers import LAYERS
from fastnorm._graph.lower_moves import MOVES, VIEWS
from fastnorm._graph.memory import Arena, GraphPlan
from fastnorm._graph.placement import Placement, leading_order
from fastnorm._graph.rules.passes import optimise
from fastnorm._graph.work import work_of
from fastnorm._ops.common.fault import CODE, CULPRIT, STATUS_WORDS
from fastnorm._ops.fused.plan import run_fused
from fastnorm._plan.operand import Operand, contiguous_strides
from fastnorm._plan.operation import as_program
from fastnorm._plan.recipes import Programs, Recipe
from fastnorm._plan.size import Trace
from fastnorm._runtime import observing, program
from fastnorm._runtime.jit import planning_lock
from fastnorm._runtime.observing import Work
from fastnorm._runtime.program import FIRST_ARRAY_BASE, built_ins
from fastnorm._runtime.threads import Team
from fastnorm._simd.element import ELEMENTS

Description = tuple[int, ...] | bytes  # the words that the trace reads of a call
_RECIPE_BYTES = 64 << 20  # beyond which a graph forgets its paths, and plans them again as they come
_KERNELS = MOVES | LAYERS


class FaultError(IndexError):
    """A kernel met a value that it must not use, and the program stopped."""

    def __init__(self, node: Node, culprit: int) -> None:
        super().__init__(
            f"index {culprit} is out of range in {node.label}, whose data has shape {node.inputs[0].shape}"
        )
        self.node = node


def _word(number: Any) -> Any:
    return number - (1 << 64) if type(number) is int and number >> 63 > 0 else number


def _operand(node: Node, base: int) -> Operand:
    return Operand(base, ELEMENTS[node.dtype], node.shape, node.attrs["strides"] or contiguous_strides(node.shape))


def _lower_chain(at: Placement, node: Node, chain: Chain) -> Operand:
    inputs = [at[each] for each in chain.inputs]
    out = at.new(node, leading_order(node.shape, inputs), any_order=True, has_gaps=True)
    run_fused(at.plan, chain.expression, inputs, [_word(scalar.number) for scalar in chain.scalars], out)
    return out


class Executable:
    """Building and planning change the trace and its `Size` objects, and so hold `planning_lock`."""

    def __init__(
        self,
        trace: Trace,
        outputs: Sequence[Node],
        arena: Arena,
        places: Sequence[Node | None] = (),
        fired: collections.Counter[str] | None = None,
    ) -> None:
        """An output goes to a new array, or to its place: an input. Inputs of one name start at one address.

        With `fired`, the rules have been applied already.
        """
        program.load()
        self._outputs, self.fired = optimise(outputs) if fired is None else (list(outputs), fired)
        self.padding = ""  # for the report
        self.nodes = in_order(self._outputs)
        self._given = [node for node in (*self.nodes, *places) if node and node.op == "input"]
        self.inputs = list({node.attrs["name"]: node for node in self._given}.values())
        self.chains = chains(self.nodes, self._outputs)
        self._places, self._arena = places or [None] * len(outputs), arena
        self._trace, self._built = trace, Trace()
        self._built.follow(trace)
        self._sizes: list[tuple[Any, bool]] = [(size, size.is_known) for size in trace.sizes.values()]
        self._guards = Recipe().with_path(trace, [size for size, _ in self._sizes])
        self._recipes: dict[Team, Recipe] = {}
        self._programs = Programs()
        self._suspects = [node for node in self.nodes if node.op in ("gather", "scatter")]
        self._held: dict[int, np.ndarray] = {}

    def resume(self, description: Description) -> None:
        """Put the trace back to where the graph was complete, with the sizes of a call that keeps its guards."""
        values = memoryview(built_ins.replay(*self._guards, as_bytes(description))).cast("q")
        self._trace.follow(self._built)
        for (size, is_known), value in zip(self._sizes, values, strict=True):
            size.value, size.is_known = value, is_known

    def fits(self, description: Description) -> bool:
        return bool(self._guards.code) and built_ins.replay(*self._guards, as_bytes(description)) is not False

    def program(self, description: Description, team: Team) -> bytes:
        """Empty if the call breaks a guard."""
        code = self._programs.get((description, team))
        if code is None:
            words, recipe = as_bytes(description), self._recipes.get(team)
            code = recipe and built_ins.replay(*recipe, words)
            if not code:
                code = self._plan(description, team) if self.fits(description) else b""
            self._programs.add((description, team), code)
        return code

    def run(self, code: bytes, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The arrays are those of `inputs`."""
        status = np.zeros(STATUS_WORDS, np.int64)
        results = (self._observed if observing.listeners else self._arena.run)(code, (status, *arrays))
        if status[CODE]:
            raise FaultError(self._suspects[status[CODE] - 1], int(status[CULPRIT]))
        return results

    def _observed(self, code: bytes, arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        def work(origin: int) -> Work:
            is_node = origin < len(self.nodes)
            return (
                work_of(self.nodes[origin], self.chains.get(self.nodes[origin])) if is_node else Work("copy", "", 0, 0)
            )

        with planning_lock:
            keys: list[Any] = [key for key, own in self._programs.copy().items() if own is code]
            for description, _ in keys:
                self.resume(description)
            observing.this_thread.works = [work(origin) for origin in range(len(self.nodes) + 1)].__getitem__
        try:
            return self._arena.run(code, arrays)
        finally:
            observing.this_thread.works = None

    def _plan(self, description: Description, team: Team) -> bytes:
        with planning_lock:
            self.resume(description)
            plan = GraphPlan(1 + len(self.inputs), team)
            words = self._lower(plan)
            self._held |= {id(each): each for each in plan.held}
            recipe = self._recipes.get(team, Recipe())
            recipe = (recipe if len(recipe.code) < _RECIPE_BYTES else Recipe()).with_path(self._trace, words)
            if recipe.code:
                self._recipes[team] = recipe
            self._trace.follow(self._built)  # which frees the planners' sizes
            return as_program(words)

    def _lower(self, plan: GraphPlan) -> list[int]:
        bases = {node.attrs["name"]: base for base, node in enumerate(self.inputs, FIRST_ARRAY_BASE + 1)}
        given = {node: _operand(node, bases[node.attrs["name"]]) for node in self._given}
        results = [
            (node, given[place] if place else plan.result("", None, node.shape, ELEMENTS[node.dtype]))
            for node, place in zip(self._outputs, self._places, strict=True)
        ]
        at = Placement(plan, self.nodes, results, self._suspects)
        at.values |= given
        for plan.origin, node in enumerate(self.nodes):
            if node.op in VIEWS:
                at.values[node] = VIEWS[node.op](at, node)
            elif node.op == "input" or (node.op in ELEMENTWISE and node not in self.chains):
                continue
            elif node.size == 0:
                at.values[node] = at.new(node)
            else:
                chain = self.chains.get(node)
                at.values[node] = _lower_chain(at, node, chain) if chain else _KERNELS[node.op](at, node)
                plan.finish_node()
        plan.origin = len(self.nodes)
        for node, result in results:
            if result.size and not at.is_at(node, result):
                at.move(at[node], result)
        return plan.words([result for (_, result), place in zip(results, self._places, strict=True) if not place])


def as_bytes(description: Description) -> bytes:
    return array.array("q", description).tobytes()
