"""Sends the user's modules to a host that may not see the caller's files.

A task may import what the caller has not. So besides the imported modules go the `.py` files and
packages in each of the user's folders on `sys.path`.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from manyfit.cluster.host_channel import HostChannel
from manyfit.cluster.messages import InheritanceWithModules, ModuleFile
from manyfit.serialization.inheritance import Inheritance
from manyfit.serialization.module_origin import file_of, is_library

#: The limit on each folder's files that nobody has imported: a home folder may be on the path.
_MAX_UNIMPORTED_BYTES = 8 * 2**20
#: The entries of a folder that are searched for a module, since it may hold a million images.
_MAX_ENTRIES = 100


class ModuleSender:
    """Sends modules to one host, and remembers which versions it has."""

    def __init__(self, channel: HostChannel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._sent: dict[tuple[str, Path], tuple[int, int]] = {}

    def post(
        self, inheritance: Inheritance, message_with: Callable[[InheritanceWithModules], object]
    ) -> None:
        """Post a message that carries the inheritance and the modules that the host lacks."""
        with self._lock:  # The modules must arrive ahead of any message that counts on them.
            self._channel.post(message_with(self._with_modules(inheritance)))

    def _with_modules(self, inheritance: Inheritance) -> InheritanceWithModules:
        base = inheritance.directory or ""
        roots = [os.path.abspath(os.path.join(base, entry)) for entry in inheritance.search_path]
        wanted = {
            root: set(_importable_files(Path(root))) for root in roots if _is_user_folder(root)
        }
        for name in inheritance.imports.versions:
            if file := file_of(sys.modules.get(name)):
                path = Path(os.path.abspath(file))
                depth = name.count(".") + (path.stem == "__init__")
                if depth < len(path.parents):
                    wanted.setdefault(str(path.parents[depth]), set()).add(path)
        modules = {root: dict(self._changed_files(root, files)) for root, files in wanted.items()}
        return InheritanceWithModules(inheritance, modules)

    def _changed_files(self, root: str, files: set[Path]) -> Iterator[tuple[str, ModuleFile]]:
        for file in files:
            with suppress(OSError):  # The file is gone, or is not ours to read.
                status = file.stat()
                key, version = (root, file), (status.st_mtime_ns, status.st_size)
                if self._sent.get(key) != version:
                    source = ModuleFile(status.st_mtime_ns, file.read_bytes())
                    self._sent[key] = version
                    yield file.relative_to(root).as_posix(), source


def _is_user_folder(root: str) -> bool:
    return os.path.isdir(root) and not is_library("module", os.path.join(root, "module.py"))


def _importable_files(root: Path) -> Iterator[Path]:
    """Yield the modules under a folder, the nearest first, until they exceed the limit."""
    folders, room = [root], _MAX_UNIMPORTED_BYTES
    for folder in folders:
        with suppress(OSError):
            for entry in sorted(folder.iterdir()):
                if entry.suffix == ".py" and entry.stem.isidentifier() and entry.is_file():
                    if (room := room - entry.stat().st_size) < 0:
                        return
                    yield entry
                elif _is_package(entry) and entry != root / "manyfit":
                    folders.append(entry)


def _is_package(entry: Path) -> bool:
    """Return whether a folder holds modules. It needs no `__init__.py` to be imported."""
    if not entry.name.isidentifier() or entry.is_symlink() or not os.path.isdir(entry):
        return False
    with suppress(OSError), os.scandir(entry) as inside:
        names = (found.name for found in itertools.islice(inside, _MAX_ENTRIES))
        return (entry / "__init__.py").exists() or any(name.endswith(".py") for name in names)
    return False
