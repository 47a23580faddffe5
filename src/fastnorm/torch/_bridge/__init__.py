"""Between PyTorch and the kernels: operators, autograd, routing, memory and threads."""
