"""The language of the kernels: vectors as wide as the CPU has, traced into LLVM IR inside a Numba intrinsic."""
