"""Parses the values that are typed on a command line. Nothing is evaluated."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from manyfit import search

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_INTEGER = re.compile(r"[+-]?(0|[1-9](_?\d)*)")
_FRACTION = re.compile(r"[+-]?((\d+\.\d*|\.\d+)(e[+-]?\d+)?|\d+e[+-]?\d+|inf|nan)", re.IGNORECASE)
_RANGE = re.compile(r"\s*(uniform|log_uniform)\((.*)\)\s*")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
# A quotation mark opens a string only where a value begins, so `it's` is plain text.
_TOKEN = re.compile(r"""(?<![^,:(\[{])\s*("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|.""", re.DOTALL)


def points_of(params: Iterable[str], sample: int | None, seed: int) -> list[dict[str, Any]] | None:
    """Return the grid of the `--param` options, or `sample` points drawn from them."""
    axes: dict[str, Any] = {}
    for param in params:
        name, equals, text = param.partition("=")
        if not ((name := name.strip()) and equals and text.strip()):
            raise ValueError(f"--param takes a name and values, as in k1=16,32, not {param!r}.")
        if name in axes:
            raise ValueError(f"--param {name} is given twice. List its values: {name}=1,2.")
        if not (bounds := _RANGE.fullmatch(text)):
            axes[name] = values_of(text)
        elif sample is None:
            raise ValueError(f"--param {param} is a range. Say how many to draw: --sample 64.")
        else:
            axes[name] = getattr(search, bounds[1])(*values_of(bounds[2]))
    if sample is not None:
        return list(search.sample(sample, seed=seed, **axes))
    return search.grid(**axes) if axes else None


def values_of(text: str) -> list[Any]:
    """Parse a list of values that commas separate.

    >>> values_of("16, 1e-3, relu, none, '7', (64,32)")
    [16, 0.001, 'relu', None, '7', (64, 32)]
    """
    items = _split(text, ",")
    if not items[-1]:
        items.pop()
    if not all(items):
        raise ValueError(f"A value is missing in {text!r}. For an empty string, write ''.")
    return [value_of(item) for item in items]


def mapping_of(text: str) -> dict[Any, Any]:
    pairs = [_split(item, ":") for item in _split(text, ",") if item]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"{text!r} is no list of pairs such as 0:1,1:2.5.")
    return {value_of(key): value_of(value) for key, value in pairs}


def value_of(text: str) -> Any:
    ends, inside = text[:1] + text[-1:], text[1:-1]
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FRACTION.fullmatch(text):
        return float(text)
    if ends == "()":  # Also with one item, since `layers=(64),(64,32)` means two tuples.
        return tuple(values_of(inside))
    if ends == "[]":
        return values_of(inside)
    if ends == "{}":
        return mapping_of(inside)
    if ends in ("''", '""') and len(text) > 1:
        return re.sub(rf"\\({text[0]})", r"\1", inside)  # Other backslashes are a Windows path's.
    return text


def _split(text: str, separator: str) -> list[str]:
    """Split text at each separator outside of brackets and quotation marks."""
    items = [""]
    closers: list[str] = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == separator and not closers:
            items.append("")
            continue
        if token in _CLOSERS and (not items[-1].strip() or _CLOSERS[token] in text[match.end() :]):
            closers.append(_CLOSERS[token])
        elif closers and token == closers[-1]:
            closers.pop()
        items[-1] += token
    if closers:
        raise ValueError(f"{text!r} lacks a {closers[-1]!r}. To pass it as text, put it in quotes.")
    return [item.strip() for item in items]
