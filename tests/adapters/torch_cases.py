"""Calls that the kernels serve: a function's name, the shapes of its tensors, and its other arguments."""

import pytest

torch = pytest.importorskip("torch")


def attention(queries, keys, key_heads=4):
    return {"query": (2, 4, queries, 6), "key": (2, key_heads, keys, 6), "value": (2, key_heads, keys, 6)}


def affine(*shape):
    return {"input": shape, "weight": shape[1:2], "bias": shape[1:2]}


CASES = [
    ("layer_norm", {"input": (3, 4, 7), "weight": (7,), "bias": (7,)}, {"normalized_shape": (7,)}),
    ("layer_norm", {"input": (3, 4, 7), "weight": (4, 7)}, {"normalized_shape": [4, 7], "eps": 0.1}),
    ("layer_norm", {"input": (3, 7), "bias": (7,)}, {"normalized_shape": (7,)}),
    ("layer_norm", {"input": (7,)}, {"normalized_shape": (7,)}),
    ("rms_norm", {"input": (3, 4, 7), "weight": (7,)}, {"normalized_shape": (7,)}),
    ("rms_norm", {"input": (3, 4, 7)}, {"normalized_shape": (4, 7), "eps": 0.1}),
    ("group_norm", affine(2, 6, 3, 4), {"num_groups": 3}),
    ("instance_norm", affine(2, 3, 9), {"eps": 0.1}),
    ("batch_norm", affine(3, 4, 2, 5), {"running_mean": None, "running_var": None, "training": True}),
    ("linear", {"input": (2, 3, 7), "weight": (5, 7), "bias": (5,)}, {}),
    ("linear", {"input": (7,), "weight": (5, 7)}, {}),
    ("conv1d", {"input": (2, 3, 9), "weight": (4, 3, 4), "bias": (4,)}, {"padding": "same"}),
    ("conv2d", {"input": (2, 4, 6, 5), "weight": (6, 2, 3, 2)}, {"stride": 2, "padding": (1, 0), "groups": 2}),
    ("conv3d", {"input": (2, 4, 3, 4, 5), "weight": (6, 2, 2, 3, 1), "bias": (6,)}, {"groups": 2, "padding": [1]}),
    ("conv3d", {"input": (2, 3, 4, 5), "weight": (3, 2, 3, 3, 3)}, {"padding": "same"}),
    ("conv3d", {"input": (1, 2, 5, 4, 5), "weight": (3, 2, 2, 2, 2)}, {"stride": (1, 2, 3), "dilation": [2, 1, 1]}),
    ("conv_transpose1d", {"input": (2, 3, 5), "weight": (3, 2, 3)}, {"stride": 2, "output_padding": 1}),
    ("conv_transpose2d", {"input": (3, 4, 5), "weight": (3, 2, 4, 4), "bias": (2,)}, {"stride": 2, "padding": 1}),
    (
        "conv_transpose3d",
        {"input": (2, 4, 2, 3, 2), "weight": (4, 3, 2, 3, 1), "bias": (6,)},
        {"stride": 2, "padding": (0, 1, 0), "output_padding": (1, 0, 1), "groups": 2, "dilation": (2, 1, 1)},
    ),
    ("conv_transpose3d", {"input": (2, 2, 3, 2), "weight": (2, 3, 2, 2, 2)}, {}),
    ("max_pool1d", {"input": (3, 9)}, {"kernel_size": 2}),
    ("max_pool2d", {"input": (2, 3, 6, 5)}, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("max_pool3d", {"input": (1, 2, 4, 5, 4)}, {"kernel_size": (2, 3, 1)}),
    ("avg_pool1d", {"input": (2, 3, 5)}, {"kernel_size": 2, "padding": 1, "ceil_mode": True}),
    ("avg_pool2d", {"input": (3, 6, 5)}, {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
    ("avg_pool3d", {"input": (1, 2, 4, 5, 4)}, {"kernel_size": [2], "stride": (1, 2, 1)}),
    ("gelu", {"input": (3, 7)}, {}),
    ("gelu", {"input": (3, 7)}, {"approximate": "tanh"}),
    ("silu", {"input": (3, 7)}, {}),
    ("softmax", {"input": (3, 7, 2)}, {"dim": 1}),
    ("cross_entropy", {"input": (4, 7)}, {"target": torch.tensor([1, -100, 6, 0])}),
    ("cross_entropy", {"input": (3, 7)}, {"target": torch.tensor([1, 2, 6]), "ignore_index": 2, "reduction": "none"}),
    ("scaled_dot_product_attention", attention(5, 5, 2), {"is_causal": True, "enable_gqa": True}),
    ("scaled_dot_product_attention", attention(3, 5), {"is_causal": True, "scale": 0.3}),
    ("scaled_dot_product_attention", attention(3, 5), {"attn_mask": torch.arange(15).view(3, 5) % 4 > 0}),
]
each_case = pytest.mark.parametrize(("name", "shapes", "options"), CASES, ids=[case[0] for case in CASES])


def tensors_of(shapes, dtype=torch.float32, requires_grad=True):
    return {key: torch.randn(shape).to(dtype).requires_grad_(requires_grad) for key, shape in shapes.items()}


def randomised(model):
    """With weights and running statistics that differ from their defaults."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5) if name.endswith(("var", "weight")) else tensor.normal_(0, 0.3)
    return model
