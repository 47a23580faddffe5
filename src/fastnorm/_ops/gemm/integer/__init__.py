"""Products with weights that came quantised, in the arithmetic that their file states."""
