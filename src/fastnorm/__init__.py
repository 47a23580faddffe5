"""Fast CPU kernels for neural networks behind a NumPy-style API, compiled by Numba."""

from fastnorm import reference
from fastnorm._ops.activation import gelu, silu, softmax, swiglu
from fastnorm._ops.dropout import dropout, dropout_backward, pack_mask, unpack_mask
from fastnorm._ops.linear import linear
from fastnorm._ops.matmul import matmul, matmul_backward
from fastnorm._ops.norm import (
    add_layer_norm,
    add_rms_norm,
    deep_norm,
    deep_norm_backward,
    group_norm,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from fastnorm._ops.packed_weight import PackedWeight, pack_weight
from fastnorm._ops.reduce import broadcast_to, broadcast_to_backward, mean, mean_backward, sum, sum_backward  # noqa: A004
from fastnorm._ops.rope import rope
from fastnorm._runtime.threads import get_num_threads, num_threads, set_num_threads
