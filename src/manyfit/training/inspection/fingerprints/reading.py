"""Finds the parts of an object that code reads.

A builder that uses `args.units` does not depend on `args.epochs`. Nor does a builder that is a
method depend on the results that its object has stored since.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.training.inspection.fingerprints.bytecode import parts_read


class _ReadsWhole(Exception):
    """Raised when code may read any part of a value."""


def read_by(code: CodeType, name: str, value: Any) -> Any:
    """Return what code reads of a variable: a dict of some parts, or else the whole value."""
    found: dict[str, Any] = {}
    try:
        _gather(value, parts_read(code, name), found)
    except _ReadsWhole:
        return value
    return found or value  # Code that names no part looks it up by a text, as in `eval`.


def read_by_method(method: MethodType) -> Any:
    """Return what a method reads of its object: a dict of some parts, or else the whole."""
    found: dict[str, Any] = {}
    try:
        _gather(method.__self__, _parts_read_by(method.__func__), found)
    except _ReadsWhole:
        return method.__self__
    return found


def _gather(value: Any, parts: Iterable[tuple[str, Any]] | None, found: dict[str, Any]) -> None:
    """Add these parts of a value to `found`, with the parts that the methods among them read."""
    if parts is None or isinstance(value, ModuleType | type):
        raise _ReadsWhole
    for how, name in parts:
        if (label := f"{how}{name!r}") in found:
            continue
        if how == "[":
            if type(value) is not dict or name not in value:
                raise _ReadsWhole
            found[label] = value[name]
            continue
        found[label] = part = _attribute(value, name)
        if isinstance(part, FunctionType) and name not in getattr(value, "__dict__", ()):
            _gather(value, _parts_read_by(part), found)


def _attribute(value: Any, name: str) -> Any:
    """Return a value's attribute without running a property, which may read anything."""
    own = getattr(value, "__dict__", {})
    in_classes = [vars(cls)[name] for cls in type(value).__mro__ if name in vars(cls)]
    if not in_classes:
        if name in own or _has_plain_lookup(type(value)):
            return own.get(name)  # The code may be about to set it.
    elif isinstance(in_classes[0], FunctionType) or not hasattr(in_classes[0], "__get__"):
        return own.get(name, in_classes[0])
    elif isinstance(in_classes[0], MemberDescriptorType) and hasattr(value, name):  # A slot.
        return getattr(value, name)
    raise _ReadsWhole


def _has_plain_lookup(cls: Any) -> bool:
    return not hasattr(cls, "__getattr__") and cls.__getattribute__ is object.__getattribute__


def _parts_read_by(function: Any) -> Iterable[tuple[str, Any]] | None:
    """Return the parts of `self` that a method reads, or None if it may read any."""
    if not isinstance(function, FunctionType):
        return None
    code, module = function.__code__, function.__globals__.get("__name__")
    # `super()` passes the object on without naming it.
    if (
        not code.co_argcount
        or "super" in code.co_names
        or origin_of(module) is ModuleOrigin.LIBRARY
    ):
        return None
    return parts_read(code, code.co_varnames[0])
