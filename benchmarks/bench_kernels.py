"""asv: the time of every workload, and for one of each family its peak memory and distance from the roofline."""

import math

import numba

import fastnorm

from .harness import contest, roofline
from .harness.contest import KERNEL_PEERS, OURS
from .harness.timing import BatchTimed, Call, interleave, keep_freed_memory
from .harness.workloads import FAMILIES, TYPICAL, WORKLOADS

# Numba sets itself up on its first compilation. Done here, in asv's fork server, that is paid once for the suite.
numba.njit("void()")(lambda: None)


def _call(name: str, library: str = OURS) -> Call:
    return contest.build(library, WORKLOADS[name].draw())


class _Family(BatchTimed):
    """Times the family after which the subclass is named."""

    param_names = ("workload",)
    params: tuple[list[str]]

    def __init_subclass__(cls) -> None:
        cls.params = ([workload.name for workload in FAMILIES[cls.__name__.lower()]],)

    def setup(self, name: str) -> None:
        self.prepare(lambda: _call(name))

    def time_call(self, name: str) -> None:
        self.run()


class Norm(_Family):
    """The three norms and their gradients."""


class Dropout(_Family):
    """Dropout and its gradient."""


class Reduce(_Family):
    """Sums, means and the gradients of reducing and broadcasting."""


class Matmul(_Family):
    """Matrix products and their gradients."""


class Linear(_Family):
    """Layers on packed weights, and their gradients."""


class Quantized(_Family):
    """Layers on quantised weights."""


class Conv(_Family):
    """Both convolutions and their gradients."""


class Training(_Family):
    """The loss, and the gradients of the activations and of softmax."""


class Pool(_Family):
    """Maxima and averages over windows."""


class Inference(_Family):
    """The forward-only operations."""


class _Typical:
    param_names = ("workload",)
    params = (list(TYPICAL.values()),)


class OneThread(_Typical, BatchTimed):
    """The time without the pool."""

    def setup(self, name: str) -> None:
        fastnorm.set_num_threads(1)
        self.prepare(lambda: _call(name))

    def time_call(self, name: str) -> None:
        self.run()


class Memory(_Typical):
    """The peak size of a process that makes one call."""

    def setup_cache(self) -> None:
        """Fill the disk cache in another process, since compiling would set the peak."""
        for name in TYPICAL.values():
            _call(name)()

    def setup(self, name: str) -> None:
        self.call = _call(name)

    def peakmem_call(self, name: str) -> None:
        self.call()


class Roofline(_Typical):
    """The inverse of our share of the roofline, since asv takes every rise for a regression."""

    unit = "our time / roofline time"

    def track_distance(self, name: str) -> float:
        keep_freed_memory()
        problem = WORKLOADS[name].draw()
        call = contest.build(OURS, problem)
        limits = roofline.Roofline(WORKLOADS[name], problem, call())
        times = interleave(limits.probes | {OURS: call}, rounds=2)
        return 1 / (limits.share(times).value or math.nan)  # which asv shows as absent


class Peers(BatchTimed):
    """The installed peers on one workload, whose changes are the machine's and not ours."""

    param_names = ("peer",)
    params = (KERNEL_PEERS,)

    def setup(self, peer: str) -> None:
        self.prepare(lambda: _call(TYPICAL["linear"], peer))

    def time_call(self, peer: str) -> None:
        self.run()
