"""The asv suite (`bench_*.py`) and the commands that make the tables in docs/.

    python -m benchmarks.compare     every workload beside NumPy, PyTorch, ONNX Runtime and JAX
    python -m benchmarks.models      the example models beside their peers
    python -m benchmarks.sweep       dips in matmul's speed from one size to the next
    python -m benchmarks.accuracy    our error beside PyTorch's and NumPy's

asv imports every module of this package, so none may import an optional library at the top. Code that does lives in
`contenders/`, which has no `__init__.py` so that asv does not look there.
"""

import os

# Before NumPy loads: these would hold its BLAS to the kernels of an older CPU.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
