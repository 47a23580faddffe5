"""The import and the first compilation, in surroundings that the user set up for other reasons."""

import faulthandler
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
from processes import needs_linux, run_alone, run_python

import fastnorm
from fastnorm._runtime.signals import deferred_signals

LATE_IMPORT = "<module>", "numba.cpython.unicode"
PRINT_FOLDER = "from fastnorm._runtime import cache; print(cache.folder())"


def check_a_call():
    assert fastnorm.swiglu(np.float32([0, 64]), np.float32([5, 2])).tolist() == [0, 128]


def interrupt_numbas_imports():
    """Press Ctrl-C as a module that Numba imports late has registered its types, which it may do only once."""

    def press(frame, event, argument):
        if event == "return" and (frame.f_code.co_name, frame.f_globals.get("__name__")) == LATE_IMPORT:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(press)
    with pytest.raises(KeyboardInterrupt):
        check_a_call()
    check_a_call()
    assert numba.njit(lambda text: text.upper())("own") == "OWN"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_calls_work_after_ctrl_c_in_the_first_compilation(tmp_path):
    run_alone(interrupt_numbas_imports, env={"NUMBA_CACHE_DIR": tmp_path})


def defer_the_users_own_handler():
    events = []
    signal.signal(signal.SIGUSR1, lambda number, frame: events.append(number))
    with pytest.raises(KeyError), deferred_signals():
        signal.raise_signal(signal.SIGUSR1)
        events.append("end of block")
        raise KeyError
    signal.raise_signal(signal.SIGUSR1)
    assert events == ["end of block", signal.SIGUSR1, signal.SIGUSR1]


@needs_linux
def test_any_handler_runs_once_the_block_has_ended():
    run_alone(defer_the_users_own_handler)


def defer_beside_a_native_handler():
    events = []
    signal.signal(signal.SIGUSR1, lambda number, frame: events.append(number))
    with tempfile.TemporaryFile() as dump:
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False, chain=True)
        with deferred_signals():
            signal.raise_signal(signal.SIGUSR1)
            assert not events
        signal.raise_signal(signal.SIGUSR1)
        dump.seek(0)
        assert dump.read().count(b"most recent call first") == len(events) == 2


@needs_linux
def test_a_native_handler_runs_within_the_block_and_after_it():
    run_alone(defer_beside_a_native_handler)


def test_another_thread_has_no_signals_to_defer():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(deferred_signals()(lambda: "ran")).result() == "ran"


def call_with_the_jit_disabled():
    check_a_call()
    assert numba.njit(check_a_call) is check_a_call, "the user's functions stay plain Python"


def test_disabling_the_jit_reaches_the_users_code_alone(tmp_path):
    run_alone(call_with_the_jit_disabled, env={"NUMBA_DISABLE_JIT": 1, "NUMBA_CACHE_DIR": tmp_path})
    assert list(tmp_path.rglob("*.kernel"))


@needs_linux
@pytest.mark.parametrize("variable", ["NUMBA_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_tilde_is_the_home_folder(tmp_path, variable):
    folder = run_python("-c", PRINT_FOLDER, env={"HOME": tmp_path, "NUMBA_CACHE_DIR": None, variable: "~/kernels"})
    assert Path(folder.strip()).parent == tmp_path / "kernels" / "fastnorm"


@needs_linux
def test_a_relative_xdg_cache_home_is_ignored(tmp_path):
    folder = run_python("-c", PRINT_FOLDER, env={"HOME": tmp_path, "NUMBA_CACHE_DIR": None, "XDG_CACHE_HOME": "here"})
    assert Path(folder.strip()).parent == tmp_path / ".cache" / "fastnorm"


@needs_linux
def test_an_editors_litter_changes_nothing(tmp_path):
    package = shutil.copytree(Path(fastnorm.__file__).parent, tmp_path / "fastnorm")
    before = run_python("-c", PRINT_FOLDER, env={"PYTHONPATH": str(tmp_path)})
    (package / ".#onnx.py").symlink_to("someone@somewhere.4242")
    (package / "_plan" / ".#plan.py").write_text("someone@somewhere.4242")
    (package / "moved.py").symlink_to("nowhere.py")
    (package / "folder.py").mkdir()
    assert run_python("-c", PRINT_FOLDER, env={"PYTHONPATH": str(tmp_path)}) == before
