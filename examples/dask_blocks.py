"""Normalise and project an array that fits in no worker's memory, block by block on a local Dask cluster.

    python examples/dask_blocks.py

Needs the `dask` extra. Rows are independent, so any split by rows gives the same bits; to use more machines, give
`Client` the address of their scheduler.
"""

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import fastnorm
from fastnorm import reference

ROWS, WIDTH, FEATURES = 400_000, 768, 32
BLOCK_ROWS = 10_000
WORKER_MEMORY = 2**30


def project(x: da.Array, weight: fastnorm.PackedWeight) -> da.Array:
    """Return `linear(layer_norm(x), weight)`, lazily. Each block of `x` must hold whole rows."""
    # `meta` tells Dask the result's type, which it would otherwise find by calling the function on dummy blocks.
    meta = np.empty((0, 0), x.dtype)
    normed = x.map_blocks(fastnorm.layer_norm, meta=meta)
    # As a delayed value the weight travels to each worker once, not with every block.
    return normed.map_blocks(fastnorm.linear, dask.delayed(weight), chunks=(x.chunks[0], weight.shape[0]), meta=meta)


def main() -> None:
    """Project random rows, and check a sample from every block."""
    weight = np.random.default_rng(0).standard_normal((FEATURES, WIDTH), np.float32) / WIDTH**0.5
    x = da.random.default_rng(1).random((ROWS, WIDTH), dtype=np.float32, chunks=(BLOCK_ROWS, WIDTH))
    y = project(x, fastnorm.pack_weight(weight))

    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=WORKER_MEMORY,
        host="127.0.0.1",
        # Dask serves a few HTTP routes even with no dashboard: keep them on loopback too.
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster):
        # The copy lets a worker free the block, which a view of its first row would keep alive.
        result, sample = dask.compute(y, x[::BLOCK_ROWS].map_blocks(np.copy))

    error = np.abs(result[::BLOCK_ROWS] - reference.linear(reference.layer_norm(sample), weight)).max()
    print(f"input: {x.nbytes / 2**20:.0f} MiB")
    print(f"worker limit: {WORKER_MEMORY / 2**20:.0f} MiB")
    print(f"result: {result.shape}")
    print(f"largest error: {error:.1e}")


if __name__ == "__main__":
    main()
