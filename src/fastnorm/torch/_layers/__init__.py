"""The functions and modules on the kernels, a file for each family."""
