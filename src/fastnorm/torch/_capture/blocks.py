"""The class that a module of an optimised model takes on, so that its forward pass runs as one program if it can."""

import functools
import itertools
import sys
from types import MethodType
from typing import Any, ClassVar

import numpy as np
from torch import jit, nn

import fastnorm
from fastnorm._runtime.jit import side_by_side
from fastnorm.torch._bridge.host import DTYPES, on_torch_threads
from fastnorm.torch._bridge.packed import PackedTensor
from fastnorm.torch._bridge.routes import is_plain_call
from fastnorm.torch._bridge.store import MatrixStore
from fastnorm.torch._capture.dynamo import Traced, is_worth_tracing
from fastnorm.torch._capture.provenance import OUTPUT_CAPTURING, is_library
from fastnorm.torch._capture.recorded import Recorded
from fastnorm.torch._layers.generation import quick_processors
from fastnorm.torch._layers.layer import Learned, Wrapper

SKIPS_PADDING = "_fastnorm_skips_padding"  # stored models hold this attribute
_clock = itertools.count(1)  # orders the calls of blocks, for `report`


class Runner(Learned):
    """Chooses how a block is shown to be pure: by the provenance of its classes, by Dynamo, or not at all."""

    __slots__ = "_way", "called_at", "reason"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.reason, self.called_at = "", 0
        self._way: Recorded | Traced | None = None

    def way(self) -> Recorded | Traced | None:
        if self._way is None and not self.reason:
            parts, skips = list(self.module.modules()), SKIPS_PADDING in vars(self.module)
            for each in parts:
                if isinstance(each, Block):
                    Runner.of(each)  # or its first call would change the state
            foreign = next((each for each in parts if not is_library(type(each).__module__)), None)
            if any(isinstance(each, jit.ScriptModule) for each in parts):
                self.reason = "it holds TorchScript"
            elif foreign is None:
                self._way = Recorded(self.module, skip_padding=skips)
            elif skips or is_worth_tracing(self.module):  # only the whole shows whether its pooling reads padding
                self._way = Traced(self.module, skips)
            else:
                self.reason = (
                    f"{type(foreign).__name__} is not a library's, and has too little work of its own to trace"
                )
        return self._way


def _is_collected_from() -> bool:
    """Whether a `transformers` model that runs as Python is collecting its layers' outputs, through their hooks."""
    capturing = sys.modules.get(OUTPUT_CAPTURING)
    return bool(capturing and capturing._active_collector.get())


def _multiply_zeros(store: MatrixStore) -> None:
    on_torch_threads(fastnorm.linear, np.zeros(store.form.shape[1], DTYPES[store.form.dtype]), store.packed())


def _compile_products(module: nn.Module) -> None:
    """Side by side. The first call would meet them one at a time, and they are the slowest to compile."""
    weights: Any = module.parameters()
    stores = (weight.store for weight in weights if type(weight) is PackedTensor)
    kinds = {(each.packed().dtype, each.form.dtype, each.format): each for each in stores if type(each) is MatrixStore}
    slowest_first = sorted(kinds.values(), key=lambda store: store.packed().dtype.itemsize) if len(kinds) > 1 else []
    side_by_side(functools.partial(_multiply_zeros, each) for each in slowest_first)


def _as_one_program(forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if is_plain_call() and not _is_collected_from():
        runner = Runner.of(module)
        if not runner.called_at:
            _compile_products(module)
        runner.called_at = next(_clock)
        if way := runner.way():
            return way(MethodType(forward, module), args, kwargs)
    return forward(module, *args, **kwargs)


class Block(Wrapper):
    _stored_as = "optimized block"
    _around: ClassVar = {"forward": _as_one_program, "_get_logits_processor": quick_processors}


class LayerBlock(Block):
    """Around one of our own layers."""

    _stored_as = "optimized layer"
