"""One folder for each family of operations: its public functions, planners, kernels and examples."""
