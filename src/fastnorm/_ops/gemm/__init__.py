"""Matrix products: one GEMM driver and one micro-kernel behind `matmul` and `linear`."""
