"""Warming up a model.

Its own loops and copies differ only in which sizes are 1, so it runs on a few small shapes. Which kernels its layers
take also depends on large sizes and on the threads, and their examples reach all of those.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from fastnorm._ops.families import all_examples
from fastnorm._ops.warmup import rehearse
from fastnorm._runtime import observing
from fastnorm._simd.element import FLOATS

_BATCHES, _LENGTHS = (1, 3), (1, 2, 7, 64)
_MOST_POSITIONS = 1 << 16
# The functions whose examples serve what a profile calls otherwise.
_FUNCTIONS = {
    "conv": ["conv1d", "conv2d", "conv3d"],
    "conv_transpose": ["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"],
    "norm": ["layer_norm", "rms_norm"],
    "pool": ["avg_pool", "max_pool"],
    "reduce": ["sum"],
    "ragged_attention": ["attention"],
    "grouped_linear": ["linear"],
    "block_linear": ["linear"],
}


def rungs(length: int, axes: int) -> list[tuple[int, int]]:
    """Batches and lengths, for inputs that have this length along so many axes."""
    lengths = [each for each in _LENGTHS if axes and each**axes <= _MOST_POSITIONS]
    return list(itertools.product(_BATCHES, dict.fromkeys([length, *lengths])))


def warm_up_model(calls: Iterable[Callable[[], object]], types: Iterable[Any], trains: bool = False) -> None:
    """`types` are those of its weights and inputs. A call may fail, since the model need not take its shapes."""
    events: list[observing.Event] = []
    observing.listen(events)
    try:
        for call in calls:
            with contextlib.suppress(Exception):
                call()
    finally:
        observing.stop_listening(events)
    names = {name for event in events for name in _FUNCTIONS.get(event.work.operation, [event.work.operation])}
    names |= {f"{name}_backward" for name in names if trains}
    # A quantised product has one kernel for all shapes, which the calls have met.
    examples = [each for each in all_examples() if each.op in names and not each.is_quantized]
    rehearse(examples, list(dict.fromkeys(each for each in types if each is not None and each in FLOATS)))
