"""The disk cache saves compiling, is never stale, and cannot make a result wrong."""

import itertools
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import run_python

import fastnorm
from fastnorm._runtime import cache as disk

pytestmark = pytest.mark.xdist_group("cache")  # so that one worker fills the module's folder

PUBLIC_CALL = """
dx = fastnorm.dropout_backward(np.arange(8, dtype=np.float32), np.array([0b10100110], np.uint8), 2.0)
assert dx.tolist() == [0, 2, 4, 0, 0, 10, 0, 14], dx
"""
# A public call first compiles the executor and the pool, for seconds. These take the same road through the cache.
TINY_ENTRIES = """
for name in "abc":
    address = int(jit.request(name, "", lambda symbol: native.modules_of(lambda x: x + 1, symbol)))
    assert ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_ssize_t)(address)(41) == 42
"""
SCRIPT = """
{prelude}
import ctypes
import numpy as np
from numba.core import event
import fastnorm
from fastnorm._runtime import jit, native

with event.install_recorder("numba:run_pass") as recorder:
    exec({work!r}, globals())
print(len(recorder.buffer))
"""


def compiles(cache, work=TINY_ENTRIES, prelude="", **variables):
    """Check a result in a new process, and return whether that took a compilation."""
    script = SCRIPT.format(prelude=prelude, work=work)
    return int(run_python("-c", script, env={"NUMBA_CACHE_DIR": cache, **variables})) > 0


def kernels(folder):
    return sorted(folder.rglob("*.kernel"))


@pytest.fixture(scope="module")
def filled_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    assert compiles(folder)
    return folder


@pytest.fixture
def cache(filled_once, tmp_path):
    """A filled cache of the test's own."""
    return shutil.copytree(filled_once, tmp_path / "cache")


def test_importing_compiles_nothing(tmp_path):
    code = """
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    import fastnorm
print(len(recorder.buffer))
"""
    assert run_python("-c", code, env={"NUMBA_CACHE_DIR": tmp_path}) == "0\n"
    assert not kernels(tmp_path)


def test_a_second_process_loads_from_numba_cache_dir(tmp_path):
    assert compiles(tmp_path, PUBLIC_CALL)
    before = kernels(tmp_path / "fastnorm")
    assert before
    assert not compiles(tmp_path, PUBLIC_CALL)
    assert kernels(tmp_path) == before


def test_the_default_folder_is_the_users(tmp_path):
    assert compiles(None, XDG_CACHE_HOME=tmp_path)
    assert kernels(tmp_path / "fastnorm")


def test_an_edit_to_another_file_is_noticed(cache, tmp_path):
    source = tmp_path / "source"
    package = shutil.copytree(Path(fastnorm.__file__).parent, source / "fastnorm")
    assert not compiles(cache, PYTHONPATH=str(source)), "the same sources in another place should share the cache"
    with (package / "_simd" / "__init__.py").open("a") as file:
        file.write("# an edit\n")
    assert compiles(cache, PYTHONPATH=str(source))


def test_an_upgrade_of_numba_is_noticed(cache):
    assert compiles(cache, prelude="import numba; numba.__version__ += '.post1'")


def test_another_cpu_gets_kernels_of_its_own(cache):
    assert compiles(cache, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert not compiles(cache)


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def test_damaged_files_are_replaced(cache):
    damages = [flip_a_bit, lambda data: data[: len(data) // 2], lambda data: b""]
    damaged = {path: damage(path.read_bytes()) for path, damage in zip(kernels(cache), itertools.cycle(damages))}
    assert len(damaged) >= len(damages)
    for path, data in damaged.items():
        path.write_bytes(data)
    assert compiles(cache)
    assert all(path.read_bytes() != data for path, data in damaged.items())
    assert not compiles(cache)


def test_processes_may_fill_the_cache_at_once(tmp_path, filled_once):
    with ThreadPoolExecutor(3) as pool:
        assert any(list(pool.map(compiles, [tmp_path] * 3)))
    assert not compiles(tmp_path)
    left = sorted(path.name for path in (tmp_path / "fastnorm").rglob("*") if path.is_file())
    assert left == sorted(path.name for path in (filled_once / "fastnorm").rglob("*") if path.is_file())


@pytest.mark.parametrize("is_named", [True, False], ids=["NUMBA_CACHE_DIR", "default"])
def test_no_writable_folder(tmp_path, is_named):
    # Permissions do not stop root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    blocked = tmp_path / "file" / "folder"
    assert compiles(blocked if is_named else None, XDG_CACHE_HOME=blocked, HOME=blocked)
    assert not kernels(tmp_path)


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
def test_a_denied_write_is_tried_once_and_leaves_nothing(tmp_path, monkeypatch, step):
    tries = []

    def deny(*arguments):
        tries.append(arguments)
        raise PermissionError

    monkeypatch.setattr(disk, "folder", lambda: tmp_path)
    monkeypatch.setattr(Path, step, deny)
    disk.save("kernel", "variant", b"code")
    assert (len(tries), list(tmp_path.iterdir())) == (1, [])


def test_saving_prunes_the_long_unused_folders_of_other_versions(tmp_path, monkeypatch):
    def folder(name, days, *files):
        (path := tmp_path / name).mkdir()
        for file in "a.kernel", *files:
            (path / file).touch()
        os.utime(path, (time.time() - days * 24 * 3600,) * 2)
        return path

    own, read, old = (folder(digit * 20, 40, "a.draft") for digit in "012")
    recent, foreign, shared = folder("3" * 20, 20), folder("notes", 40), folder("4" * 20, 40, "notes.txt")
    monkeypatch.setattr(disk, "folder", lambda: read)
    disk.load("kernel", "variant")
    monkeypatch.setattr(disk, "folder", lambda: own)
    disk.save("kernel", "variant", b"code")
    assert {path.parent for path in kernels(tmp_path)} == {own, read, recent, foreign}
    assert not old.exists()
    assert (shared / "notes.txt").exists()

    shutil.rmtree(own)  # as another version's process might, under one that has run for a month
    disk.save("kernel", "variant", b"code")
    assert disk.load("kernel", "variant") == b"code"
