"""Collects in a worker the values and settings that did not arrive, for the pool to warn of.

In a worker of `fit`, a difference that would train another model is an error instead.
"""

from __future__ import annotations

_REMEDY = "Set it up in the pool's `initializer`, or in the task."

_noted: set[str] = set()
_unreported: list[str] = []
_is_strict = False


def set_strict(is_strict: bool) -> None:
    global _is_strict
    _is_strict = is_strict


def is_strict() -> bool:
    """Return whether this worker trains for `fit`."""
    return _is_strict


def require(what: str, reason: str, remedy: str = _REMEDY) -> None:
    """Raise that `what` is missing in a worker of `fit`, and note it in any other."""
    if _is_strict:
        raise ValueError(_sentence(what, reason, remedy))
    note_missing(what, reason, remedy)


def note_missing(what: str, reason: str, remedy: str = _REMEDY) -> None:
    if (text := _sentence(what, reason, remedy)) not in _noted:
        _noted.add(text)
        _unreported.append(text)


def _sentence(what: str, reason: str, remedy: str) -> str:
    return f"Workers lack the caller's {what}: {reason.rstrip('.')}. {remedy}"


def take_warnings() -> list[str]:
    """Return the warnings that were noted since the last call. None is noted twice."""
    return [_unreported.pop(0) for _ in range(len(_unreported))] if _unreported else []
