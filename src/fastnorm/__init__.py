"""Fast CPU kernels for neural networks behind a NumPy-style API, compiled by Numba."""

from fastnorm import reference as reference
from fastnorm._ops.attention.api import attention, attention_backward, rope, rope_backward
from fastnorm._ops.conv.api import (
    conv1d,
    conv1d_backward,
    conv2d,
    conv2d_backward,
    conv3d,
    conv3d_backward,
    conv_transpose1d,
    conv_transpose1d_backward,
    conv_transpose2d,
    conv_transpose2d_backward,
    conv_transpose3d,
    conv_transpose3d_backward,
)
from fastnorm._ops.conv.packed_filter import PackedFilter, pack_filter
from fastnorm._ops.dropout.api import dropout, dropout_backward, pack_mask, unpack_mask
from fastnorm._ops.elementwise.api import erf, gelu, gelu_backward, silu, silu_backward, swiglu, swiglu_backward
from fastnorm._ops.gemm.api import linear, linear_backward, matmul, matmul_backward
from fastnorm._ops.gemm.packed_weight import PackedWeight, pack_quantized, pack_weight
from fastnorm._ops.loss.api import cross_entropy, cross_entropy_backward
from fastnorm._ops.njit import api as _njit  # noqa: F401
from fastnorm._ops.norm.api import (
    add_layer_norm,
    add_layer_norm_backward,
    add_rms_norm,
    add_rms_norm_backward,
    deep_norm,
    deep_norm_backward,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from fastnorm._ops.norm.channel_api import batch_norm, batch_norm_backward, group_norm, group_norm_backward
from fastnorm._ops.pool.api import avg_pool, avg_pool_backward, max_pool, max_pool_backward
from fastnorm._ops.reduce.api import broadcast_to, broadcast_to_backward, mean, mean_backward, sum, sum_backward
from fastnorm._ops.softmax.api import softmax, softmax_backward
from fastnorm._ops.warmup import warmup
from fastnorm._runtime.config import VERSION as _VERSION
from fastnorm._runtime.config import show_config
from fastnorm._runtime.profile import Profile, profile
from fastnorm._runtime.threads import get_num_threads, num_threads, set_num_threads

__version__ = _VERSION
__all__ = [
    "PackedFilter",
    "PackedWeight",
    "Profile",
    "add_layer_norm",
    "add_layer_norm_backward",
    "add_rms_norm",
    "add_rms_norm_backward",
    "attention",
    "attention_backward",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "broadcast_to",
    "broadcast_to_backward",
    "conv1d",
    "conv1d_backward",
    "conv2d",
    "conv2d_backward",
    "conv3d",
    "conv3d_backward",
    "conv_transpose1d",
    "conv_transpose1d_backward",
    "conv_transpose2d",
    "conv_transpose2d_backward",
    "conv_transpose3d",
    "conv_transpose3d_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "deep_norm",
    "deep_norm_backward",
    "dropout",
    "dropout_backward",
    "erf",
    "gelu",
    "gelu_backward",
    "get_num_threads",
    "group_norm",
    "group_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "linear_backward",
    "matmul",
    "matmul_backward",
    "max_pool",
    "max_pool_backward",
    "mean",
    "mean_backward",
    "num_threads",
    "pack_filter",
    "pack_mask",
    "pack_quantized",
    "pack_weight",
    "profile",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_backward",
    "set_num_threads",
    "show_config",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_backward",
    "sum",
    "sum_backward",
    "swiglu",
    "swiglu_backward",
    "unpack_mask",
    "warmup",
]
