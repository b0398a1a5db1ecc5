"""Observes which files the user's code opens, so that a later call can notice changes."""

from __future__ import annotations

import contextlib
import functools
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
from manyfit.training.spec.messages import FileUse, Stamp

Mode = Literal["r", "r+", "w"]

_CODE = (*all_suffixes(), ".pyc")
_SYSTEM = ("/proc/", "/sys/", "/dev/pts/", "/etc/")
#: What these modules open is code, a log, or their own settings.
_BYSTANDERS = (
    *("importlib._bootstrap", "importlib.metadata", "linecache", "logging"),
    *("manyfit.devices", "manyfit.system", "manyfit.runs"),
    *("mlflow", "wandb", "optuna", "comet_ml", "neptune", "clearml", "tensorboard"),
)
_LONGEST_PATH = 4096

_listening: list[FileLog] = []


class FileLog:
    """The files that are opened inside `listening`, on the threads that it does not ignore."""

    def __init__(self, ignored_threads: Collection[int | None] = ()) -> None:
        self._ignored_threads, self._folder = ignored_threads, os.getcwd()
        #: The beginnings of the names of modules whose reading does not count, with all they call.
        self.bystanders: tuple[str, ...] = _BYSTANDERS
        self._lock = threading.RLock()
        self._seen: set[tuple[str, Mode]] = set()
        self._news = FileUse({}, set())
        #: Those that count as read only for as long as they stay as they were.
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
            if isinstance(text, str | bytes | PurePath) and len(os.fspath(text)) < _LONGEST_PATH:
                self._add(os.fsdecode(text), "r+" if may_be_written else "r")

    def take(self) -> FileUse:
        """Return what is new since the last call."""
        with self._lock:
            for path in [path for path, was in self._writable.items() if stamp_of(path) != was]:
                self._news.written.add(path)
                del self._writable[path]
            news, self._news = self._news, FileUse({}, set())
        return FileUse(news.read, set(filter(os.path.exists, news.written)))

    def on_open(self, path: str, mode: Mode) -> None:
        if threading.get_ident() in self._ignored_threads or (path, mode) in self._seen:
            return
        frame: Any = sys._getframe()
        while frame and not str(frame.f_globals.get("__name__")).startswith(self.bystanders):
            frame = frame.f_back
        if frame is None or mode == "w":
            self._add(path, mode)

    def _add(self, path: str, mode: Mode) -> None:
        whole = os.path.abspath(path)
        if whole.endswith(_CODE) or whole.startswith(_SYSTEM) or is_installed(whole):
            return
        with self._lock:
            if (path, mode) in self._seen:
                return
            self._seen.add((path, mode))
            stamp = None if mode == "w" else stamp_of(path)
            if stamp:
                self._news.read.setdefault(path if os.getcwd() == self._folder else whole, stamp)
            if mode == "w":
                self._news.written.add(whole)
            elif mode == "r+":
                self._writable[whole] = stamp


def stamp_of(path: str) -> Stamp | None:
    """None for what is no regular file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(found.st_mode)
    return (found.st_size, found.st_mtime_ns, found.st_ctime_ns) if is_file else None


@functools.cache
def _install() -> None:
    """Python tells of the files that it opens. HDF5 and TensorFlow open theirs by themselves."""
    sys.addaudithook(_audit)
    when_imported("h5py", lambda h5py: _report_opening(h5py.File))
    when_imported("tensorflow", lambda tf: _report_opening(tf.io.gfile.GFile))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        _tell(
            path, "w" if flags & (os.O_WRONLY | os.O_TRUNC) else "r+" if flags & os.O_RDWR else "r"
        )
    elif event == "os.rename":
        _tell(arguments[1], "w")


def _report_opening(kind: Any) -> None:
    stock: Callable[..., None] = kind.__init__

    @functools.wraps(stock)
    def __init__(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        _tell(name, "r" if mode in ("r", "rb") else "w" if str(mode)[:1] in "wx" else "r+")
        stock(self, name, mode, *args, **kwargs)

    kind.__init__ = __init__


def _tell(path: Any, mode: Mode) -> None:
    if _listening and isinstance(path, str | bytes | os.PathLike):
        with contextlib.suppress(OSError, ValueError):  # The working directory may be gone.
            for log in _listening:
                log.on_open(os.fsdecode(path), mode)
