"""Which modules the caller has imported, and which version of each of the user's own."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from manyfit.serialization.module_origin import file_of, is_library

#: A file's time of modification and its size.
Version = tuple[int, int]
#: The version of a module whose file was edited before it was first looked at.
_OVERWRITTEN: Version = (0, 0)
#: No worker is older than this, give or take the grain of a file system's clock.
_START = time.time_ns() - 2 * 10**9


class Imports(NamedTuple):
    """The modules that the caller has imported."""

    #: The top-level modules, and those without a file.
    packages: frozenset[str]
    #: The user's own modules, each with its file's version at the import.
    versions: Mapping[str, Version]

    def include(self, module: str) -> bool:
        return module in self.versions or module in self.packages

    def outdate(self, old: Imports) -> bool:
        """Return whether a worker that knew `old` may hold a module that was edited since."""
        # A task can import what the caller has not, so a module that is new here counts too.
        return self.versions is not old.versions and any(
            old.versions[name] != version if name in old.versions else version[0] > _START
            for name, version in self.versions.items()
        )


class ModuleTexts(NamedTuple):
    """The user's modules as the caller imported them, whatever has happened to their files."""

    #: By name. None for a module whose file was edited before it could be read.
    texts: Mapping[str, bytes | None]
    #: True if any file differs by now, so that an earlier task may have imported other code.
    are_edited: bool


_lock = threading.RLock()
_texts: dict[str, bytes | None] = {}
_module_count = 0
_libraries: set[str] = set()
#: Importing or reloading a module gives it a new spec.
_specs: dict[str, object] = {}
_imports = Imports(frozenset(), {})


def capture() -> Imports:
    """Return the caller's imports, as the same object while nothing is imported or reloaded."""
    global _module_count, _imports
    with _lock:
        modules = sys.modules
        names = [n for n, spec in _specs.items() if _spec_of(modules.get(n)) is not spec]
        if len(modules) != _module_count:
            _module_count = len(modules)
            names += modules.copy().keys() - _libraries - _specs.keys()
        if names:
            news = {name: version for name in names if (version := _record(name))}
            packages = _imports.packages | {
                name for name in names if "." not in name or file_of(modules.get(name)) is None
            }
            _imports = Imports(packages, {**_imports.versions, **news})
        return _imports


def texts() -> ModuleTexts:
    with _lock:
        versions = capture().versions
        files = {name: file for name in _texts if (file := file_of(sys.modules.get(name)))}
        are_edited = any(_version(file) != versions.get(name) for name, file in files.items())
        return ModuleTexts({name: _texts[name] for name in files}, are_edited)


def _spec_of(module: object) -> object:
    return getattr(module, "__spec__", None)


def _record(name: str) -> Version | None:
    """Note a newly imported module, and return its version if it is the user's own."""
    module = sys.modules.get(name)
    if module is None and name in _specs:
        _specs[name] = None
        return None
    file = file_of(module)
    if file is None or name in ("__main__", "__mp_main__") or is_library(name, file):
        _libraries.add(name)
        return None
    _specs[name] = _spec_of(module)
    version = _version(file)
    if version and _was_edited(module, file, version):
        _texts[name] = None
        return _OVERWRITTEN
    _texts.pop(name, None)
    if file.endswith(".py"):
        with contextlib.suppress(OSError):
            _texts[name] = Path(file).read_bytes()
    return version


def _version(file: str) -> Version | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _was_edited(module: Any, file: str, version: Version) -> bool:
    """Return whether a file changed between its import and now, when it is first looked at."""
    import psutil

    loader = vars(module).get("__loader__")
    if (
        type(loader) is not SourceFileLoader
        or version[0] < (psutil.Process().create_time() - 2) * 1e9
    ):
        return False
    try:
        with warnings.catch_warnings():  # The import has given them already.
            warnings.simplefilter("ignore")
            on_disk = set(
                map(_logic_of, _code_in(loader.source_to_code(loader.get_data(file), file)))
            )
    except (OSError, SyntaxError, ValueError):
        return True
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    return any(
        value.__code__.co_filename == file and _logic_of(value.__code__) not in on_disk
        for owner in (module, *classes)
        for value in list(vars(owner).values())
        if isinstance(value, FunctionType)
    )


def _logic_of(code: CodeType) -> object:
    """Return a value that is equal for code that only a comment or a blank line has moved."""
    constants = [_logic_of(c) if isinstance(c, CodeType) else (type(c), c) for c in code.co_consts]
    return code.co_name, code.co_code, code.co_names, code.co_varnames, *constants


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_in(constant)
