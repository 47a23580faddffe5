"""The report of what was chosen for this machine."""

import numba
import numpy as np

import fastnorm


def test_show_config_says_what_was_chosen(capsys):
    with fastnorm.num_threads(13):
        fastnorm.show_config()
    text = capsys.readouterr().out
    for fact in (fastnorm.__version__, numba.__version__, np.__version__, "13", "cpu", "vector", "thread", "cache"):
        assert fact in text.lower()
