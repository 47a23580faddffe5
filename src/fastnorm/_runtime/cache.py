"""Machine code on disk: one file for each compiled variant.

Numba's own cache misses edits in other files, mixes up variants and rewrites a shared index without a lock. Here the
folder's name is a hash of all that the code depends on, and a file appears whole, by rename, behind a checksum.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
import time
from pathlib import Path

import llvmlite
import numba
import numpy as np
from numba.core import config

from fastnorm._runtime import target

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_UNUSED_SECONDS = 30 * 24 * 3600  # after which another version's folder is removed


def _stamp() -> str | None:
    """A hash of the private packages' sources, the compiler and the CPU; None for an install without sources."""
    found = Path(__file__).parent.parent.glob("_*/**/*.py")
    sources = sorted(path for path in found if path.stem.isidentifier() and path.is_file())  # not an editor's locks
    sources = [path for path in sources if "_graph" not in path.parts[-3:]]  # which holds no kernel
    compiler = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__, repr(config.OPT)
    digest = hashlib.sha256(repr((compiler, object.__basicsize__, target.TRIPLE, target.CPU, target.FEATURES)).encode())
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20] if sources else None


# Taken at import, so that an upgrade under a running process cannot file old code under the new name.
_STAMP = _stamp()


@functools.cache
def folder() -> Path | None:
    """Where this version's kernels are kept, if anywhere."""
    users = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", ""))  # whose standard calls a relative path invalid
    root = Path(os.path.expanduser(config.CACHE_DIR or (users if os.path.isabs(users) else "~/.cache")))
    if _STAMP is None or root.parts[:1] == ("~",):  # a user without a home
        return None
    return root.absolute() / "fastnorm" / _STAMP


def _path(name: str, variant: str) -> Path | None:
    where = folder()
    return where and where / f"{name}-{hashlib.sha256(variant.encode()).hexdigest()[:16]}.kernel"


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(f"{_STAMP}/{path.name}".encode() + payload).digest()


@functools.cache
def _mark_used(where: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(where)


@functools.cache
def _prune_beside(where: Path) -> None:
    """Remove our own files from long unused folders. A process that still has one at worst compiles again."""
    for other in where.parent.iterdir():
        with contextlib.suppress(OSError):
            is_ours = re.fullmatch("[0-9a-f]{20}", other.name) and not other.is_symlink()
            if is_ours and other != where and time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                for file in *other.glob("*.kernel"), *other.glob("*.draft"):
                    file.unlink(missing_ok=True)
                other.rmdir()


def load(name: str, variant: str) -> bytes | None:
    """What `save` stored, or None if it is absent or damaged."""
    path = _path(name, variant)
    if path is None:
        return None
    _mark_used(path.parent)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(path, payload) else None


def save(name: str, variant: str, payload: bytes) -> None:
    """Store `payload` if the folder can be written: the cache only saves time."""
    path = _path(name, variant)
    if path is None:
        return
    # Not by `tempfile`, which on Windows takes a folder that denies writing for a clash of names, and tries on and on.
    draft = path.with_suffix(f".{os.urandom(8).hex()}.draft")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(path, payload) + payload)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _prune_beside(path.parent)
