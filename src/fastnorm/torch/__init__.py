"""PyTorch models, modules and functions on fastnorm's kernels.

`optimize` makes a copy of a model for inference, and `convert` changes one in place for training. The functions
have the signatures of ``torch.nn.functional``, and the modules are subclasses of their ``torch.nn`` namesakes. Whatever
the kernels do not serve runs on PyTorch.

Examples
--------
>>> import torch
>>> import fastnorm.torch
>>> model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU()).eval()
>>> x = torch.ones(3, 4)
>>> torch.allclose(fastnorm.torch.optimize(model)(x), model(x), atol=1e-6)
True
"""

import fastnorm.torch._format_1  # noqa: F401 (it gives old pickles their names)
from fastnorm.torch._bridge.pickles import rebuild
from fastnorm.torch._gguf.api import load_gguf
from fastnorm.torch._layers.activations import GELU, SiLU, Softmax, gelu, silu, softmax
from fastnorm.torch._layers.attention import scaled_dot_product_attention
from fastnorm.torch._layers.channel_norms import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    batch_norm,
    group_norm,
    instance_norm,
)
from fastnorm.torch._layers.convolutions import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from fastnorm.torch._layers.dropout import Dropout, dropout
from fastnorm.torch._layers.linear import Linear, linear
from fastnorm.torch._layers.loss import CrossEntropyLoss, cross_entropy
from fastnorm.torch._layers.norms import DeepNorm, LayerNorm, RMSNorm, layer_norm, rms_norm
from fastnorm.torch._layers.pooling import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from fastnorm.torch._layers.transformer import MultiheadAttention, TransformerDecoderLayer, TransformerEncoderLayer
from fastnorm.torch._models import convert, optimize
from fastnorm.torch._report import report
from fastnorm.torch._warmup import warmup

__all__ = [
    "GELU",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CrossEntropyLoss",
    "DeepNorm",
    "Dropout",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MultiheadAttention",
    "RMSNorm",
    "SiLU",
    "Softmax",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "cross_entropy",
    "dropout",
    "gelu",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear",
    "load_gguf",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "optimize",
    "rebuild",
    "report",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
    "warmup",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # pickles name this module, so the private ones may move
