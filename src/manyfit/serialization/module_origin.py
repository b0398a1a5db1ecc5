"""Where a module comes from, which decides how the things in it travel."""

from __future__ import annotations

import enum
import functools
import os
import sys
from types import ModuleType
from typing import Any

GENERATION_VARIABLE = "MANYFIT_GENERATION"
#: 0 in the user's own process, 1 in its workers, 2 in the workers of a pool that a task opens.
GENERATION = int(os.environ.get(GENERATION_VARIABLE, "0"))

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class ModuleOrigin(enum.Enum):
    #: Installed. A worker imports it.
    LIBRARY = enum.auto()
    #: The user's own. A worker imports it, and is told what the caller has changed in it.
    USER = enum.auto()
    #: A worker cannot import it, or must not: a script, a notebook, a file loaded by its path.
    SCRIPT = enum.auto()


def package_of(kind: type) -> str:
    """Return a type's top-level package. Its `__module__` may be no text: see `origin_of`."""
    return str(kind.__module__).partition(".")[0]


def origin_of(name: str | None) -> ModuleOrigin:
    if not isinstance(name, str | None):  # Cython's type for functions has a descriptor there.
        return ModuleOrigin.LIBRARY
    module = sys.modules.get(name or "")
    if module is None or name is None or name in ("__main__", "__mp_main__"):
        return ModuleOrigin.SCRIPT
    file = file_of(module)
    if is_library(name, file):
        return ModuleOrigin.LIBRARY
    spec = getattr(module, "__dict__", {}).get("__spec__")
    # A module that opens a pool while it is being imported would do so again in each worker.
    if spec is None or getattr(spec, "_initializing", False):
        return ModuleOrigin.SCRIPT
    found = _would_be_found(name, file, tuple(sys.path), current_directory())
    return ModuleOrigin.USER if found else ModuleOrigin.SCRIPT


def file_of(module: object) -> str | None:
    # Not `getattr`, which makes a lazy module load.
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) else None


@functools.lru_cache(maxsize=4096)
def is_library(name: str, file: str | None) -> bool:
    package, _, rest = name.partition(".")
    if package == "manyfit":
        return True
    if file is None:  # Built in, made by an extension, a namespace package, or made by hand.
        if rest:
            return is_library(package, file_of(sys.modules.get(package)))
        return (
            package in sys.stdlib_module_names
            or package in sys.builtin_module_names
            or (any(map(is_installed, getattr(sys.modules.get(name), "__path__", ()))))
        )
    if is_installed(file) or not file.endswith((".py", ".pyc")):
        return True
    depth = name.count(".") + os.path.basename(file).startswith("__init__.")
    return _is_install_target(os.path.normpath(os.path.join(file, *[os.pardir] * (depth + 1))))


def current_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # It was deleted.
        return None


def is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or "site-packages" in path or "dist-packages" in path


@functools.lru_cache(maxsize=256)
def _is_install_target(folder: str) -> bool:
    """Return whether pip has installed into `folder` (`--target`), and the script is not there."""
    if folder == os.path.abspath(sys.path[0] if sys.path else ""):
        return False
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder))
    except OSError:
        return False


@functools.lru_cache(maxsize=1024)
def _would_be_found(name: str, file: str | None, *search_path: object) -> bool:
    """Return whether importing `name` afresh leads to `file`. `search_path` keys the cache."""
    parent = name.rpartition(".")[0]
    path: Any = None
    if parent:
        package = sys.modules.get(parent)
        path = getattr(package, "__path__", None)
        if path is None or not _would_be_found(parent, file_of(package), *search_path):
            return False
    for finder in sys.meta_path:
        try:
            spec = finder.find_spec(name, path)
        except (AttributeError, ImportError, ValueError):
            continue
        if spec is not None:
            if file is None or spec.origin is None:
                return file == spec.origin
            return os.path.realpath(spec.origin) == os.path.realpath(file)
    return False
