"""The kernels. Each runs a range of units of its job on one thread, and neither checks nor allocates."""
