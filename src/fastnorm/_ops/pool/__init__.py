"""Maxima and averages over windows, and their gradients."""
