"""Run code in a new interpreter, so that a crash or a hang is one failed test, and a first call is really the first."""

import gc
import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

TIMEOUT = 600  # against hangs only: a process may have to compile many kernels on a busy machine

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")


def collect_rarely():
    """Planning and tracing make many objects, and each collection would walk every test and all that Numba keeps."""
    gc.freeze()
    gc.set_threshold(100_000, 10, 100)


def run_python(*arguments, env=None, status=0):
    """Run Python, assert its exit status, and return what it printed. ``None`` in ``env`` removes a variable."""
    variables = {**os.environ, "PYTHONFAULTHANDLER": "1", **(env or {})}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(Path(__file__).parent)]))
    with subprocess.Popen(
        [sys.executable, *arguments],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=TIMEOUT)
        except BaseException:
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)  # with any children that it forked
            raise
    assert process.returncode == status, f"exit status {process.returncode}\n{output}\n{errors}"
    return output


def run_alone(function, *arguments, env=None):
    """Call a test module's function in a new interpreter, and return what it printed. The arguments are literals."""
    module = function.__module__
    folder = str(Path(inspect.getfile(function)).parent)
    code = f"import sys; sys.path.append({folder!r}); import {module}; {module}.{function.__name__}(*{arguments!r})"
    return run_python("-c", code, env=env)
