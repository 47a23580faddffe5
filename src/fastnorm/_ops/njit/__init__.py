"""Some of the operations inside a user's `@njit` function."""
