"""The public functions, one family to a file: documentation, checks, layout and the choice of kernel."""
