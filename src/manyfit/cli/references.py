"""Resolves references such as `model.py:build` and `data.h5:LOW,HIGH` to objects and arrays."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from manyfit.cli import startup_logs
from manyfit.data import load

_DRIVE = re.compile(r"(\\\\[?.]\\)?[A-Za-z]:[\\/]")
_MODULE = re.compile(r"[^\W\d]\w*(\.\w+)*")


def split(reference: str) -> tuple[str, str]:
    """Split a reference into its file or module, and the names after the colon.

    A drive's colon, or one in a file's name, does not count.
    """
    colons = [index for index, character in enumerate(reference) if character == ":"]
    for end in [len(reference), *reversed(colons)]:
        if os.path.isfile(os.path.expanduser(reference[:end])):
            return reference[:end], reference[end + 1 :]
    drive = _DRIVE.match(reference)
    end = next((index for index in colons if not drive or index >= drive.end()), len(reference))
    return reference[:end], reference[end + 1 :]


def object_at(reference: str, default_name: str) -> Any:
    """Import the file or module of a reference, and return the object that the reference names."""
    place, name = split(reference)
    with startup_logs.filtered():
        module = _users_code(place, lambda: _import(place))
    name = name or default_name
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        guess = difflib.get_close_matches(name, own, n=1) or own[:1] or ["NAME"]
        defines = f" It defines {', '.join(own)}." if own else ""
        raise ValueError(
            f"{place} has no {name!r}.{defines} Name one after a colon: {place}:{guess[0]}"
        ) from None


def data_at(references: Iterable[str], option: str) -> tuple[Any, ...]:
    """Load the inputs, the targets and the sample weights, as far as they are given."""
    parts = tuple(part for reference in references for part in _parts_at(reference))
    if len(parts) > 3:
        raise ValueError(
            f"{option} names {len(parts)} arrays, and takes up to three: x, y and sample weights. "
            "For a model with several inputs, name a function that returns ([a, b], y)."
        )
    return parts


def _parts_at(reference: str) -> tuple[Any, ...]:
    place, names = split(reference)
    is_file = os.path.isfile(os.path.expanduser(place))
    if place.endswith(".py") or (names and not is_file and _is_importable(place)):
        source = object_at(reference, "load")
        data = _users_code(reference, source) if callable(source) else source
        return data if isinstance(data, tuple) else (data,)
    if not is_file:
        raise ValueError(f"There is no file {place}. Write FILE, or FILE:X,Y for its arrays.")
    if not names:
        return (load(place),)
    wanted = [name.strip() for name in names.split(",")]
    distinct = list(dict.fromkeys(wanted))  # An autoencoder's X,X is in memory once.
    arrays = load(place, *distinct) if len(distinct) > 1 else [load(place, distinct[0])]
    return tuple(arrays[distinct.index(name)] for name in wanted)


class _Missing(ValueError):
    pass


def _users_code(label: str, run: Callable[[], Any]) -> Any:
    """Run the user's code, and report its error from the first frame that is the user's."""
    try:
        return run()
    except _Missing:
        raise
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(
            (__name__, "importlib")
        ):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        raise ValueError(f"{label} could not be run.\n{text.rstrip()}") from None


def _import(place: str) -> ModuleType:
    path = Path(place).expanduser()
    if path.suffix == ".py" and path.is_file():
        return _import_file(path.absolute())
    if path.suffix == ".py" or not _is_importable(place):
        raise _Missing(
            f"There is no Python file or module {place}. Write FILE.py:NAME or PACKAGE.MODULE:NAME."
        )
    return importlib.import_module(place)


def _is_importable(name: str) -> bool:
    _search_first(Path.cwd())  # As `python -m` does.
    return bool(_MODULE.fullmatch(name) and importlib.util.find_spec(name.partition(".")[0]))


@functools.cache
def _import_file(path: Path) -> ModuleType:
    """Import a file, if possible under a name that workers can import too.

    Otherwise its functions travel by value.
    """
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    for folder in (Path.cwd(), root):
        _search_first(folder)
    if root != path.parent:
        sys.path.append(str(path.parent))
    parts = path.relative_to(root).with_suffix("").parts
    other = getattr(sys.modules.get(parts[0]), "__file__", None)
    is_taken = parts[0] in sys.stdlib_module_names or (other and root not in Path(other).parents)
    if "." not in path.stem and not is_taken:
        return importlib.import_module(".".join(parts))
    name = re.sub(r"\W", "_", f"{path.parent.name}_{path.stem}_py")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
