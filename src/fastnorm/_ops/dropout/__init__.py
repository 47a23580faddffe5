"""Dropout and its packed masks."""
