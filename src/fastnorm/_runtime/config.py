"""The version, and a report of what was chosen for this machine."""

import platform

import llvmlite
import ml_dtypes
import numba
import numpy as np

from fastnorm._runtime import cache, target
from fastnorm._runtime.threads import get_num_threads

VERSION = "0.1.0"


def show_config() -> None:
    """Print the versions, the CPU, the vector width, the threads and the cache folder.

    Examples
    --------
    >>> fn.show_config()  # doctest: +ELLIPSIS
    fastnorm ...
    """
    vectors = target.current
    facts = {
        "fastnorm": VERSION,
        "Python": platform.python_version(),
        **{module.__name__: module.__version__ for module in (numba, llvmlite, np, ml_dtypes)},
        "CPU": f"{target.model_name()}, compiled for as {target.CPU}",
        "vectors": f"{vectors.name}, {vectors.registers} registers of {8 * vectors.vector_bytes} bits",
        "byte dot": vectors.byte_dot,
        "threads": get_num_threads(),
        "cache": cache.folder() or "none: kernels stay in memory",
    }
    for name, fact in facts.items():
        print(f"{name:<10}{fact}")
