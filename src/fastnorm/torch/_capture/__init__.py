"""Whole forward passes as native programs: one recorder, which is shown only code that is known to be pure."""
