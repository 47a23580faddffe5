"""The one list of workloads, which feeds both asv and the comparison table."""

from .problems import (
    Workload,
    attention,
    convolution,
    dropout_backward,
    group_norm,
    linear,
    matmul,
    reshaping,
    rope,
    streaming,
)

_NO_BIAS = (True, True, False)

FAMILIES: dict[str, list[Workload]] = {
    "norm": [
        streaming("layer_norm", "f32", (1, 768)),
        streaming("layer_norm", "f32", (512, 768)),
        streaming("layer_norm", "f32", (2000, 67)),
        streaming("layer_norm", "f32", (16384, 1024)),
        streaming("layer_norm", "f16", (512, 768)),
        streaming("layer_norm", "f64", (512, 768)),
        streaming("layer_norm", "f32", (2, 96, 56, 56), axis=1),
        streaming("layer_norm_backward", "f32", (512, 768)),
        streaming("layer_norm_backward", "f32", (2000, 67)),
        streaming("layer_norm_backward", "bf16", (2048, 1024)),
        streaming("rms_norm", "f32", (1, 4096)),
        streaming("rms_norm", "f32", (512, 64)),
        streaming("rms_norm", "f32", (512, 4096)),
        streaming("rms_norm", "bf16", (512, 4096)),
        streaming("rms_norm_backward", "f32", (512, 4096), needs=_NO_BIAS),
        streaming("rms_norm_backward", "f16", (16, 32), needs=_NO_BIAS),
        streaming("deep_norm", "f32", (48, 2048), alpha=0.3, eps=1e-5),
        streaming("deep_norm_backward", "f32", (48, 2048), alpha=0.3, eps=1e-5),
    ],
    "dropout": [
        streaming("dropout", "f32", (512, 768), p=0.1, rng=7),
        dropout_backward("f32", (4, 32)),
        dropout_backward("f32", (512, 768)),
        dropout_backward("f32", (4096, 4096)),
        dropout_backward("f16", (512, 768)),
        dropout_backward("bf16", (2048, 1023)),
    ],
    "reduce": [
        streaming("sum", "f32", (2048, 1024), axis=(1,)),
        streaming("sum", "f32", (2048, 1024), axis=(0,)),
        streaming("sum", "f16", (2048, 1024), axis=(0, 1)),
        streaming("mean", "f32", (32, 48, 50, 6), axis=(1, 3)),
        streaming("mean", "f32", (200000, 3), axis=(0,)),
        reshaping("sum_backward", "f32", (2048, 1), (2048, 1024), axis=1),
        reshaping("mean_backward", "f32", (1, 1024), (2048, 1024), axis=0),
        reshaping("broadcast_to_backward", "f32", (8, 128, 768), (8, 1, 768)),
    ],
    "matmul": [
        matmul("f32", (7,), 4, 6, 5),
        matmul("f32", (33,), 23, 17, 13),
        matmul("f32", (33,), 23, 17, 13, "TT"),
        matmul("f32", (20000,), 4, 4, 4),
        matmul("f32", (96,), 128, 64, 128, "NT"),
        matmul("f32", (96,), 128, 128, 64),
        matmul("f32", (), 1, 2048, 2048, "NT"),
        matmul("f32", (), 8, 768, 3072),
        matmul("f32", (), 512, 768, 3072),
        matmul("f32", (), 1024, 1024, 1024, "TN"),
        matmul("f64", (), 768, 768, 768),
        matmul("f16", (4,), 256, 512, 256),
        matmul("bf16", (4,), 256, 512, 256),
        matmul("f32", (33,), 23, 17, 13, backward=True),
        matmul("f32", (96,), 128, 64, 128, backward=True),
    ],
    "linear": [
        linear("f32", 1, 576, 1536),
        linear("bf16", 1, 576, 49152),
        linear("f32", 8, 768, 3072),
        linear("bf16", 40, 1536, 576),
        linear("f32", 512, 384, 1536),
        linear("f32", 128, 384, 1536, fused=True),
    ],
    "conv": [
        convolution("conv_transpose3d", "f32", (12, 12, 4, 14, 14), 12, 3, padding=1),
        convolution("conv_transpose3d", "f32", (12, 64, 4, 14, 14), 64, 3, padding=1),
        convolution("conv_transpose3d", "f32", (12, 51, 1, 4, 4), 51, 3, padding=1),
        convolution("conv_transpose3d", "f16", (12, 50, 2, 7, 7), 50, 3, padding=1),
        convolution("conv_transpose3d", "f32", (1, 64, 24, 24, 24), 32, 2, stride=2),
        convolution("conv_transpose3d", "f32", (2, 128, 8, 8, 8), 64, 4, stride=2, padding=1),
        convolution("conv_transpose3d", "f32", (2, 32, 16, 16, 16), 1, 4, stride=2, padding=1),
        convolution(
            "conv_transpose3d", "f32", (1, 32, 16, 16, 16), 32, 3, stride=2, padding=1, output_padding=1, groups=32
        ),
        convolution("conv_transpose3d_backward", "f32", (12, 12, 4, 14, 14), 12, 3, padding=1),
        convolution("conv_transpose3d_backward", "f32", (1, 64, 24, 24, 24), 32, 2, stride=2),
        convolution("conv_transpose3d_backward", "f32", (2, 128, 8, 8, 8), 64, 4, stride=2, padding=1),
        convolution("conv3d", "f32", (1, 32, 24, 24, 24), 32, 3, padding=1),
        convolution("conv3d", "f32", (1, 1, 48, 48, 48), 16, 3, padding=1),
        convolution("conv3d_backward", "f32", (2, 24, 16, 16, 16), 24, 3, padding=1),
    ],
    "inference": [
        streaming("softmax", "f32", (12, 128, 128)),
        streaming("softmax", "f32", (1, 49152)),
        streaming("gelu", "f32", (128, 3072)),
        streaming("silu", "f32", (128, 3072)),
        streaming("swiglu", "f32", (128, 1536)),
        streaming("add_layer_norm", "f32", (1024, 384)),
        streaming("add_rms_norm", "f32", (128, 576)),
        group_norm("f32", (1, 32, 32, 32, 32), 8),
        rope("f32", (1, 9, 128, 64)),
        attention("f32", (8, 12, 64, 32), 12, 64),
        attention("f32", (1, 9, 512, 64), 3, 512, causal=True),
        attention("f32", (1, 9, 1, 64), 3, 1024),
        attention("f32", (8, 12, 64, 32), 12, 64, backward=True),
        attention("f32", (1, 9, 1024, 64), 3, 1024, causal=True, backward=True),
    ],
}

# Calls with few rows, heads or samples, which a large team can share only by cutting them otherwise.
FEW_UNITS = [
    streaming("layer_norm", "f32", (1, 8_000_000)),
    streaming("layer_norm_backward", "f32", (1024, 4096)),
    streaming("layer_norm_backward", "f32", (4, 1_000_000)),
    streaming("softmax", "f32", (1, 4_000_000)),
    streaming("sum", "f32", (1, 16_000_000), axis=(1,)),
    group_norm("f32", (1, 32, 64, 64, 64), 8),
    attention("f32", (1, 8, 5, 128), 8, 8192),
    matmul("f32", (), 64, 32768, 64),
    linear("f32", 64, 4096, 576),
    convolution("conv3d", "f32", (1, 128, 16, 24, 24), 128, 3, padding=1),
    convolution("conv_transpose3d_backward", "f32", (12, 64, 4, 14, 14), 64, 3, padding=1),
]

WORKLOADS = {workload.name: workload for family in FAMILIES.values() for workload in family}

# A mid-sized workload of each family, for the benchmarks that would take too long over the whole list.
TYPICAL = {
    "norm": "rms_norm f32 512x4096",
    "dropout": "dropout_backward f32 512x768",
    "reduce": "sum f32 2048x1024 axis=(0,)",
    "matmul": "matmul f32 96x128x64 @ 64x128 NT",
    "linear": "linear f32 512x384 to 1536",
    "conv": "conv_transpose3d f32 1x64x24x24x24 to 32 k2 s2",
    "inference": "attention f32 8x12x64x32 on 12x64 keys",
}
