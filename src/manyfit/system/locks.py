"""An exclusive lock between processes, also on a file system that has no locks.

Where the file system has locks, the system's own is used, and ends with its process. Elsewhere, as
on NFS without its lock daemon or on Lustre without `flock`, each contender writes a marker file of
its own and then looks for those of others. No name is used twice, so anyone may remove the marker
of a process that has ended.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import random
import re
import secrets
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from manyfit.system.process.exit import is_running

#: What a call to lock a file gives where there are no locks. 524 is Linux's internal ENOTSUPP.
UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, 524}
#: The seconds between two renewals of a marker, and those after which another host's has expired.
RENEWAL, EXPIRY = 2.0, 60.0
#: Two processes that arrive together see each other, and both step back. So they try again.
_ATTEMPTS = 3
#: The end of a marker's name: its host, its process's id, the time, and a random part.
_OWNER = re.compile(r"\.(\w+)-(\d+)-(\d+)-\w+")


class Held(Exception):
    """Another process holds the lock."""


@contextlib.contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[None]:
    """Hold the lock that is named `path`. Without `wait`, raise `Held` if it is taken."""
    with contextlib.ExitStack() as stack:
        if not _take_system_lock(path, stack, wait=wait):
            stack.enter_context(marker_lock(path, wait=wait))
        yield


@contextlib.contextmanager
def lockable(path: Path) -> Iterator[Path]:
    """Yield a saved model's path or, if HDF5 would fail to lock the file, a temporary copy's."""
    try:
        is_fine = path.suffix != ".h5" or _has_locks(path.parent)
    except OSError:  # The folder is read-only or gone.
        is_fine = True
    if is_fine:
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="manyfit-") as folder:
        yield Path(shutil.copy(path, folder))


def _take_system_lock(path: Path, stack: contextlib.ExitStack, *, wait: bool) -> bool:
    """Lock the file until the stack closes. Return False if its file system has no locks."""
    import filelock  # Not at the top, since importing it takes long.

    if not _has_locks(path.parent):
        return False
    try:
        stack.enter_context(filelock.FileLock(path).acquire(blocking=wait))
    except filelock.Timeout:
        raise Held from None
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def _has_locks(folder: Path) -> bool:
    """Try a lock that nobody can hold. Some versions of filelock report any failure as "held"."""
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            try:
                fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True


@contextlib.contextmanager
def marker_lock(
    path: Path, *, wait: bool, host: str | None = None, renewal: float = RENEWAL
) -> Iterator[None]:
    """Hold the lock by a marker file, which names its `host` and is renewed every so often."""
    host = host or _host()
    owner = f"{host}-{os.getpid()}-{int(time.time())}-{secrets.token_hex(4)}"
    marker = path.with_name(f"{path.name}.{owner}")
    attempts = 0
    while True:
        with _renewed(marker, renewal):
            others = (each for each in path.parent.glob(f"{path.name}.*") if each != marker)
            if not any(_is_held(other, marker, host) for other in others):
                yield
                return
        attempts += 1
        if not wait and attempts == _ATTEMPTS:
            raise Held
        time.sleep(random.SystemRandom().uniform(0.02, 0.2))


@contextlib.contextmanager
def _renewed(marker: Path, renewal: float) -> Iterator[None]:
    """Keep a marker in place, with a fresh modification time, as long as the block lasts."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(renewal):
            with contextlib.suppress(OSError):  # A full disk is for the lock's holder to report.
                marker.write_text(socket.gethostname())

    renewer = threading.Thread(target=renew, name="manyfit-lock", daemon=True)
    renewer.start()
    try:
        marker.write_text(socket.gethostname())
        yield
    finally:
        done.set()
        renewer.join()
        with contextlib.suppress(OSError):
            marker.unlink()


def _is_held(marker: Path, own: Path, own_host: str) -> bool:
    """Tell whether a marker's process still runs, and remove the marker if it does not."""
    if not (owner := _OWNER.fullmatch(marker.suffix)):
        return False
    host, pid, since = owner.groups()
    if is_running(int(pid), int(since)) if host == own_host else _is_renewed(marker, own):
        return True
    with contextlib.suppress(OSError):
        marker.unlink()
    return False


def _is_renewed(marker: Path, own: Path) -> bool:
    """Watch another host's marker until it is renewed, is removed or has expired.

    Its age is taken from this process's own marker, since the hosts' clocks may differ.
    """
    with contextlib.suppress(FileNotFoundError):
        first = _modified(marker)
        deadline = time.monotonic() + EXPIRY - max(0.0, _modified(own) - first)
        while time.monotonic() < deadline:
            time.sleep(RENEWAL / 10)
            if _modified(marker) != first:
                return True
    return False


def _modified(path: Path) -> float:
    with open(path, "rb") as file:  # NFS asks its server for the time only when a file is opened.
        return os.fstat(file.fileno()).st_mtime


def _host() -> str:
    """Return a name that processes share only if they can look each other up by their ids."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Containers and cloned machines may have one host name.
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
