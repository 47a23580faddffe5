"""What kernels run on: the CPU, the compiler and its cache, and the threads."""
