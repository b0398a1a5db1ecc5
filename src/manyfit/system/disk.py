"""The folders for what manyfit keeps between runs, and how much room they have."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
import tempfile
import time
from pathlib import Path

from manyfit.system.memory import available_memory

VARIABLE = "MANYFIT_CACHE_DIR"


def array_folder() -> Path:
    return cache_folder("arrays")


def cache_folder(name: str) -> Path:
    """Return a folder of the cache that only this user can enter, and make it if need be."""
    if chosen := os.environ.get(VARIABLE):
        return _private_folder(Path(chosen).expanduser().absolute(), name)
    with contextlib.suppress(OSError, RuntimeError):  # A container may have no home to write to.
        return _private_folder(_users_cache() / "manyfit", name)
    return _private_folder(Path(tempfile.gettempdir()), f"manyfit-{name}")


def remove_old_files(folder: Path, seconds: float) -> None:
    for file in folder.rglob("*"):
        with contextlib.suppress(OSError):  # Another process was first, or it is a folder.
            if time.time() - file.stat().st_mtime > seconds:
                file.unlink()


def free_space(folder: Path) -> int:
    """Return how many more bytes a folder takes. Free memory bounds a folder on tmpfs too."""
    import psutil

    free = shutil.disk_usage(folder).free
    if sys.platform == "linux":
        real = folder.resolve()
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
        if next((kinds[above] for above in (real, *real.parents) if above in kinds), "") == "tmpfs":
            return min(free, available_memory()[0])
    return free


def _users_cache() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _private_folder(parent: Path, name: str) -> Path:
    """Make this user's own folder in `parent`, which may be a scratch disk for many users."""
    parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        folder = parent / name
        folder.mkdir(mode=0o700, exist_ok=True)
    else:
        folder = parent / f"{name}-{os.geteuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "Not a folder of this user's", str(folder))
        if status.st_mode & 0o077:
            folder.chmod(0o700)
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "Cannot be written to", str(folder))
    return folder
