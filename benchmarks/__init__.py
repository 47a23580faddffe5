"""The asv suites (`bench_*.py`), the commands that make the tables in docs/, and the `harness/` that they share.

    python -m benchmarks.commands.compare     the `tables/` of docs/performance.md and of the README
    python -m benchmarks.commands.sweep       dips in matmul's speed from one size to the next
    python -m benchmarks.commands.accuracy    our error beside PyTorch's and NumPy's

asv imports every module of this package and of `harness/`, so none may import an optional library at the top. The other
folders have no `__init__.py`, so that asv does not look there. `contenders/` holds each library's side of a race.
"""

import os

# Before NumPy loads: these would hold its BLAS to the kernels of an older CPU.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any module here can load ONNX Runtime
