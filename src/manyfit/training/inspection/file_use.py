"""Observes which files the user's code opens, so that a later call can notice changes."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import stat
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.machinery import all_suffixes
from pathlib import PurePath
from typing import Any, Literal

from manyfit.serialization.inheritance import when_imported
from manyfit.serialization.module_origin import is_installed
from manyfit.training.inspection.patches import HDF5_FILE, TENSORFLOW_FILE, TENSORFLOW_READ_FILE
from manyfit.training.spec.messages import FileUse, Stamp

#: How a file is opened. With "list", the path is a pattern, as in `FileUse.listed`.
Mode = Literal["r", "r+", "w", "list"]

_CODE = (*all_suffixes(), ".pyc")
_SYSTEM = ("/proc/", "/sys/", "/dev/pts/", "/etc/")
#: What these modules open is code, a log, or their own settings.
_IGNORED_MODULES = (
    *("importlib._bootstrap", "importlib.metadata", "linecache", "logging"),
    *("manyfit.devices", "manyfit.system", "manyfit.runs", "manyfit.training.resume"),
    *("mlflow", "wandb", "optuna", "comet_ml", "neptune", "clearml", "tensorboard"),
)
_EVENTS = {
    *("open", "os.rename", "os.listdir", "os.scandir", "sqlite3.connect"),
    *("glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob"),
}
#: A longer text is no path on any system.
LONGEST_PATH = 4096

_listening: list[FileLog] = []


class FileLog:
    """A log of the files that are opened inside `listening`, except on the ignored threads."""

    def __init__(self, ignored_threads: Collection[int | None] = ()) -> None:
        self._ignored_threads, self._folder = ignored_threads, os.getcwd()
        #: The beginnings of the names of modules whose reading does not count, with all they call.
        self.ignored_modules: tuple[str, ...] = _IGNORED_MODULES
        self._lock = threading.RLock()
        self._seen: set[tuple[str, Mode]] = set()
        self._untaken = FileUse({}, set(), set())
        #: The files that were opened for update. They count as read only until they change.
        self._writable: dict[str, Stamp | None] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        _install()
        _listening.append(self)
        try:
            yield
        finally:
            _listening.remove(self)

    def add_named(self, texts: Iterable[Any], *, may_be_written: bool = False) -> None:
        """Count as read those of these values that are the paths of files."""
        for text in texts:
            if isinstance(text, str | bytes | PurePath) and len(os.fspath(text)) < LONGEST_PATH:
                self._add(os.fsdecode(text), "r+" if may_be_written else "r")

    def take(self) -> FileUse:
        """Return the files that have been read or written since the last call."""
        with self._lock:
            for path in [path for path, was in self._writable.items() if stamp_of(path) != was]:
                self._untaken.written.add(path)
                del self._writable[path]
            untaken, self._untaken = self._untaken, FileUse({}, set(), set())
        return untaken._replace(written=set(filter(os.path.exists, untaken.written)))

    def on_open(self, path: str, mode: Mode) -> None:
        """Log a file, unless an ignored thread opens it or an ignored module reads it."""
        if threading.get_ident() in self._ignored_threads or (path, mode) in self._seen:
            return
        frame: Any = sys._getframe()
        while frame and not str(frame.f_globals.get("__name__")).startswith(self.ignored_modules):
            frame = frame.f_back
        if frame is None or mode == "w":
            self._add(path, mode)

    def _add(self, path: str, mode: Mode) -> None:
        absolute = os.path.abspath(path)
        if absolute.endswith(_CODE) or absolute.startswith(_SYSTEM) or is_installed(absolute):
            return
        with self._lock:
            if (path, mode) in self._seen:
                return
            self._seen.add((path, mode))
            if mode == "list":
                self._untaken.listed.add(path)
                return
            stamp = None if mode == "w" else stamp_of(path)
            if stamp:
                self._untaken.read.setdefault(
                    path if os.getcwd() == self._folder else absolute, stamp
                )
            if mode == "w":
                self._untaken.written.add(absolute)
            elif mode == "r+":
                self._writable[absolute] = stamp


def stamp_of(path: str) -> Stamp | None:
    """Return the size and the times of a regular file, and None for any other path."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(found.st_mode)
    return (found.st_size, found.st_mtime_ns, found.st_ctime_ns) if is_file else None


@functools.cache
def _install() -> None:
    """Have Python, HDF5 and TensorFlow report each file that they open, from now on."""
    sys.addaudithook(_audit)
    when_imported("h5py", lambda h5py: HDF5_FILE.install(_reporting, h5py.File))
    when_imported("tensorflow", lambda tf: TENSORFLOW_FILE.install(_reporting, tf.io.gfile.GFile))
    when_imported("tensorflow", lambda tf: TENSORFLOW_READ_FILE.install(_reporting_reads, tf.io))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS:  # There is one even for each call of `id`.
        return
    if event == "open":
        path, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_TRUNC):
            _report(path, "w")
        else:
            _report(path, "r+" if flags & os.O_RDWR else "r")
    elif event == "os.rename":
        _report(arguments[1], "w")
    elif not _listening:
        return
    elif event == "sqlite3.connect":
        _report(os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0], "r+")
    elif event == "glob.glob":
        _report(arguments[0], "list")
    elif event in ("pathlib.Path.glob", "pathlib.Path.rglob"):
        below = "**" if event.endswith("rglob") else ""
        _report(os.path.join(glob.escape(str(arguments[0])), below, arguments[1]), "list")
    elif event in ("os.listdir", "os.scandir") and isinstance(arguments[0], str | PurePath):
        _report(os.path.join(glob.escape(str(arguments[0])), ""), "list")


def _reporting(stock: Callable[..., None]) -> Callable[..., None]:
    """Return a file class's `__init__` that first reports the file."""

    @functools.wraps(stock)
    def __init__(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        _report(name, "r" if mode in ("r", "rb") else "w" if str(mode)[:1] in "wx" else "r+")
        stock(self, name, mode, *args, **kwargs)

    return __init__


def _reporting_reads(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `tf.io.read_file` that first reports a file whose name is known."""

    @functools.wraps(stock)
    def read_file(filename: Any, *args: Any, **kwargs: Any) -> Any:
        _report(filename.numpy() if hasattr(filename, "_numpy") else filename, "r")
        return stock(filename, *args, **kwargs)

    vars(read_file)["autograph_info__"] = None  # TensorFlow is to run it as it is written.
    return read_file


def _report(path: Any, mode: Mode) -> None:
    if _listening and isinstance(path, str | bytes | os.PathLike):
        with contextlib.suppress(OSError, ValueError):  # The working directory may be gone.
            for log in _listening:
                log.on_open(os.fsdecode(path), mode)
