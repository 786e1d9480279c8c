"""The user's cache of archives, wheels and logs. Several builds may share it, and no build fails because of it."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Iterator

_warned = False


def folder(name: str) -> Path:
    """A folder of the cache. It may be missing or read-only."""
    root = os.environ.get("GRACE_DL_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "grace_dl")
    expanded = os.path.expanduser(root)
    # A container's user may have no home.
    path = (_scratch() if expanded.startswith("~") else Path(expanded).absolute()) / name
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return path


def keep(content: bytes, path: Path) -> Path:
    """Stores a file in the cache, or failing that until this process ends. Returns where it is."""
    try:
        return write_whole(content, path)
    except OSError as error:
        warn(
            f"cannot write to {path.parent} ({error.strerror}), so the next build repeats this work. "
            "Set GRACE_DL_CACHE to a writable folder with free space."
        )
        return write_whole(content, _scratch() / path.name)


def write_whole(content: bytes, path: Path) -> Path:
    """Writes a file so that no reader ever sees part of it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return path


def warn(message: str) -> None:
    """One fault of the cache tends to show several times. Only the first is printed."""
    global _warned
    if not _warned:
        print(f"grace-dl: warning: {message}", file=sys.stderr, flush=True)
    _warned = True


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Waits for other holders, where the cache can hold a lock. The kernel frees the lock of a process that dies."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            lock = stack.enter_context((folder("locks") / name).open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print(f"Waiting for another grace-dl that is working on {name}", flush=True)
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@functools.lru_cache(maxsize=None)
def _scratch() -> Path:
    path = tempfile.mkdtemp(prefix="grace-dl-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)
