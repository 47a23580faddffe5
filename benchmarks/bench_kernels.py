"""asv: time, peak memory and distance from the roofline of every workload, and the peers' times."""

import numba

import fastnorm

from .harness import contest, roofline
from .harness.contest import OURS, PEERS
from .harness.timing import BatchTimed, Call, interleave, keep_freed_memory
from .harness.workloads import FAMILIES, TYPICAL, WORKLOADS

# Numba sets itself up on its first compilation. Done here, in asv's fork server, that is paid once for the suite.
numba.njit("void()")(lambda: None)


def _call(name: str, library: str = OURS) -> Call:
    return contest.build(library, WORKLOADS[name].draw())


class _Family(BatchTimed):
    """Times the family after which the subclass is named."""

    param_names = ("workload", "threads")
    params: tuple[list[str], list[str]]

    def __init_subclass__(cls) -> None:
        cls.params = ([workload.name for workload in FAMILIES[cls.__name__.lower()]], ["one", "all"])

    def setup(self, name: str, threads: str) -> None:
        if threads == "one":
            fastnorm.set_num_threads(1)
        self.prepare(lambda: _call(name))

    def time_call(self, name: str, threads: str) -> None:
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


class Conv(_Family):
    """Both convolutions and their gradients."""


class Training(_Family):
    """The loss, and the gradients of the activations and of softmax."""


class Pool(_Family):
    """Maxima and averages over windows."""


class Inference(_Family):
    """The forward-only operations."""


class Memory:
    """The peak size of a process that makes one call."""

    param_names = ("workload",)
    params = (list(WORKLOADS),)

    def setup_cache(self) -> None:
        """Fill the disk cache in another process, since compiling would set the peak."""
        for name in WORKLOADS:
            _call(name)()

    setup_cache.timeout = 900  # type: ignore[attr-defined]

    def setup(self, name: str) -> None:
        self.call = _call(name)

    def peakmem_call(self, name: str) -> None:
        self.call()


class Roofline:
    """The inverse of our share of the roofline, since asv takes every rise for a regression."""

    param_names = ("workload",)
    params = (list(WORKLOADS),)
    unit = "our time / roofline time"

    def setup_cache(self) -> float:
        return roofline.peak_flops()

    def track_distance(self, peak: float, name: str) -> float:
        keep_freed_memory()
        problem = WORKLOADS[name].draw()
        call = contest.build(OURS, problem)
        result = call()
        return interleave({OURS: call}, rounds=1)[OURS] / roofline.least_seconds(WORKLOADS[name], problem, result, peak)


class Peers(BatchTimed):
    """The installed peers, on one workload of each family. `benchmarks.commands.compare` runs them on all."""

    param_names = ("workload", "peer")
    params = (list(TYPICAL.values()), list(PEERS))

    def setup(self, name: str, peer: str) -> None:
        self.prepare(lambda: _call(name, peer))

    def time_call(self, name: str, peer: str) -> None:
        self.run()
