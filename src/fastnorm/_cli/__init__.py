"""The demo and warm-up commands, on the public names and the families' examples."""
