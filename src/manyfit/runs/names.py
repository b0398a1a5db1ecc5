"""Names for trials, and for their folders."""

from __future__ import annotations

import ast
import hashlib
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

_LONGEST_FOLDER = 80  # Windows allows 260 characters for a whole path.
_LONGEST_VALUE = 120
_MOST_ITEMS = 10_000
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def describe(value: Any) -> str:
    """Return a parameter's value as text for people; `1`, `1.0`, `"1"` and `True` all differ."""
    if isinstance(value, str):
        is_plain = value.isprintable() and not _reads_as_another_value(value)
        return str(value) if is_plain else repr(str(value))
    if isinstance(value, np.generic):
        return str(value)
    if isinstance(value, tuple | list):
        inside = ",".join(map(describe, value))
        return f"({inside})" if isinstance(value, tuple) else f"[{inside}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{describe(k)}:{describe(v)}" for k, v in value.items()) + "}"
    if isinstance(name := getattr(value, "__name__", None), str):
        return name.strip("<>")
    text = " ".join(repr(value).split())
    # Such as `<Adam object at 0x7f...>`, which would differ from run to run.
    return type(value).__name__ if text.startswith("<") or " at 0x" in text else text


def brief(value: Any) -> str:
    """Return a short description of a value, in which a hash stands for what is left out."""
    if is_large(value):
        shape = value.shape if isinstance(value, np.ndarray) else [len(value)]
        return f"{type(value).__name__}[{'x'.join(map(str, shape))}]~{_hash(_contents(value))}"
    if len(text := describe(value)) <= _LONGEST_VALUE:
        return text
    end = _LONGEST_VALUE // 3
    return f"{text[:end]}...{text[-end:]}~{_hash(text)}"


def is_large(value: Any) -> bool:
    """Tell whether a value is data, such as an embedding, and too long to spell out."""
    pending, items = [value], 0
    while pending and items <= _MOST_ITEMS:
        if isinstance(item := pending.pop(), np.ndarray):
            items += item.size
        elif isinstance(item, list | tuple | set | frozenset | dict):
            items += len(item)
            inside = item.values() if isinstance(item, dict) else item
            pending += itertools.islice(inside, _MOST_ITEMS)
    return items > _MOST_ITEMS


def _contents(value: Any) -> str:
    """Return text to hash that depends on all of an array, and on no address or set order."""
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return _contents(value.tolist())
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return f"{value.dtype}{value.shape}{hashlib.sha256(data.data).hexdigest()}"
    if isinstance(value, dict):
        return _contents([list(value), list(value.values())])
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_contents, value)))
    if not isinstance(value, list | tuple):
        return describe(value)
    is_flat = set(map(type, value)) <= {bool, int, float, str, type(None)}
    return repr(value if is_flat else list(map(_contents, value)))


def folders(names: Sequence[str]) -> list[str]:
    """Return a folder name for each name, which every file system accepts and tells apart."""
    spellings = Counter(name.lower() for name in names)
    return [_folder(name, is_ambiguous=spellings[name.lower()] > 1) for name in names]


def _folder(name: str, is_ambiguous: bool) -> str:
    safe = re.sub(r"[^A-Za-z0-9_=,.+()#-]", "_", name)[:_LONGEST_FOLDER].strip(".-")
    if not safe or _WINDOWS_DEVICES.match(safe):
        safe = f"_{safe}"
    if safe == name and not is_ambiguous:
        return name
    return f"{safe}~{_hash(name)}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _reads_as_another_value(text: str) -> bool:
    if text in ("", "nan", "inf", "None", "True", "False") or text != text.strip():
        return True
    if text.isidentifier():
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return False
    return True
