"""Rewrite rules. Each may change rounding and nothing else."""
