"""Recurrent layers, whose inputs have been projected already."""
