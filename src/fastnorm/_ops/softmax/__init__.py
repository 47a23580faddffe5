"""Softmax, along the lines that the norms use."""
