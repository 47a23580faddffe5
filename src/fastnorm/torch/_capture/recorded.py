"""A pure function with the recordings made of it so far, and the policy for making more."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastnorm._graph.ir import RefusalError, require
from fastnorm._graph.memory import Arena
from fastnorm._runtime.jit import planning_lock
from fastnorm.torch._capture.arguments import Arguments
from fastnorm.torch._capture.recording import MISS, STALE, Recording
from fastnorm.torch._capture.state import State
from fastnorm.torch._capture.transcript import StateChangedError, Transcript
from fastnorm.torch._capture.weights import Constants

_MOST_KINDS = 32  # of calls, beyond which the oldest is forgotten
_MOST_RECORDINGS = 24  # at once. Each later one has to be earned:
_CALLS_PER_RECORDING = 100
_CALLS_PER_LOOK = 16  # for a block that has only failed
_TOLERANCE, _COARSE_TOLERANCE = 2e-3, 0.2  # of the first results; the second for 16-bit floats and quantised weights
_arenas = weakref.WeakValueDictionary[None, Arena]()  # all blocks share one while any lives


@dataclasses.dataclass
class Patience:
    """After a failure, tries again ever more rarely: the cause may be a hook that is removed later."""

    reason: str = ""
    _failures: int = 0
    _calls_to_wait: int = 0

    def is_due(self) -> bool:
        self._calls_to_wait -= 1
        return self._calls_to_wait < 0

    def rests(self) -> bool:
        """Whether this call may pass without even a look at its arguments, which might be of another kind."""
        return self._calls_to_wait > 2 and self._calls_to_wait % _CALLS_PER_LOOK > 0 and not self.is_due()

    def fail(self, reason: str) -> None:
        self.reason, self._failures = reason, self._failures + 1
        self._calls_to_wait = 8**self._failures // 4


@dataclasses.dataclass
class _Kind:
    recordings: tuple[Recording, ...] = ()
    patience: Patience = dataclasses.field(default_factory=Patience)


def _agree(got: Any, real: Any, tolerance: float, has_gaps: bool) -> bool:
    if has_gaps and isinstance(got, Tensor):
        real = real.masked_fill(got == 0, 0)
    if not isinstance(got, Tensor) or not got.is_floating_point():
        return torch.equal(got, real) if isinstance(got, Tensor) else True
    if torch.equal(got, real) or (got - real).norm() <= tolerance * real.norm().nan_to_num(0, 0):
        return True
    is_usual = real.abs() < torch.finfo(real.dtype).max ** 0.4  # not NaN, nor what a mask holds
    if not torch.equal(is_usual, got.abs() < torch.finfo(real.dtype).max ** 0.4):
        return False
    got, real = got[is_usual].double(), real[is_usual].double()
    return bool((got - real).norm() <= tolerance * real.norm() + 1e-7)


class Recorded:
    def __init__(self, root: Any, is_graph: bool = False, frozen: bool = False, skip_padding: bool = False) -> None:
        """`root` leads to all that the function may read. A graph's ints are sizes."""
        self._root, self._is_graph, self._constants = root, is_graph, Constants(frozen)
        self._skip_padding = skip_padding
        self._kinds: dict[Hashable, _Kind] = {}
        self._credit = _MOST_RECORDINGS * _CALLS_PER_RECORDING
        self._arena = _arenas.setdefault(None, Arena())
        self.reason = ""  # why the latest call ran as Python, if it did
        self.latest: Recording | None = None
        self._latest_patience = Patience()

    def objection(self) -> str:
        """Why no call can be recorded, as far as that shows without making one."""
        try:
            State(self._root)
        except RefusalError as refusal:
            return str(refusal)
        return ""

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], otherwise: Any = None
    ) -> Any:
        otherwise, wants_gradients = otherwise or function, torch.is_grad_enabled()
        if self.latest is None and self._latest_patience.rests():
            return otherwise(*args, **kwargs)
        try:
            arguments = Arguments(args, kwargs, self._is_graph)
            require(
                not wants_gradients or not torch._C._any_requires_grad(*arguments.leaves), "it has to give a gradient"
            )
        except RefusalError as refusal:
            self.reason = str(refusal)
            return otherwise(*args, **kwargs)
        key = wants_gradients, torch.is_inference_mode_enabled(), torch.get_default_dtype(), *arguments.key
        kind = self._kinds.get(key) or self._new_kind(key)
        self._credit += self._credit < _MOST_RECORDINGS * _CALLS_PER_RECORDING
        for recording in kind.recordings:
            computed = recording.compute(arguments)
            if computed is STALE:
                self._kinds, self._constants = {key: (kind := _Kind())}, Constants(self._constants.frozen)
                self.latest = None
                break
            if computed is not MISS:
                self.reason, self.latest = "", recording
                return recording.finish(arguments, computed)
        self._latest_patience = kind.patience
        if self._credit < _CALLS_PER_RECORDING or not kind.patience.is_due():
            self.reason = kind.patience.reason or "its calls keep taking new paths"
            return otherwise(*args, **kwargs)
        try:
            with planning_lock:
                recording, computed = self._record(function, arguments)
        except RefusalError as refusal:
            reason = str(refusal)
        except Exception as error:
            reason = f"while it was recorded, it raised {type(error).__name__}: {error}"
        else:
            self._credit -= _CALLS_PER_RECORDING
            self.reason, self.latest = "", recording
            kind.recordings = recording, *kind.recordings[: _MOST_RECORDINGS - 1]
            return recording.finish(arguments, computed)
        result = otherwise(*args, **kwargs)  # if this raises too, the call was at fault
        self.reason = reason
        kind.patience.fail(reason)
        return result

    def _new_kind(self, key: Hashable) -> _Kind:
        self._kinds = dict([*self._kinds.items()][1 - _MOST_KINDS :]) | {key: (kind := _Kind())}
        return kind

    def _record(self, function: Callable[..., Any], arguments: Arguments) -> tuple[Recording, Sequence[Any]]:
        """With its first results, which have been held against the real call's."""
        try:
            transcript = Transcript(function, arguments, self._root, self._constants)
        except StateChangedError:
            transcript = Transcript(function, arguments, self._root, self._constants)
        recording, expected = Recording(transcript, self._arena, self._skip_padding), transcript.expected
        del transcript  # it holds the arguments, and a cache grows in place only if nothing else does
        computed = recording.compute(arguments)
        require(isinstance(computed, list), "it branches on a value that rounding changes")
        is_coarse = any(node.dtype.itemsize == 2 for node in recording.executable.nodes)
        is_coarse |= any(getattr(store.packed(), "quantize", None) for store in self._constants.stores.values())
        tolerance = _COARSE_TOLERANCE if is_coarse else _TOLERANCE
        require(
            all(_agree(*pair, tolerance, self._skip_padding) for pair in zip(computed, expected, strict=True)),
            "its graph gave another result",
        )
        return recording, computed
