"""Sums, means and broadcasting."""
