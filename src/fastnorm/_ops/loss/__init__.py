"""Losses, along the lines that softmax uses."""
