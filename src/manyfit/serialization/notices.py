"""Where a worker notes how it differs from its caller, for the pool to warn of.

In a worker of `fit`, a difference that would train another model is an error instead.
"""

from __future__ import annotations

_REMEDY = "Set it up in the pool's `initializer`, or in the task."

_noted: set[str] = set()
_untold: list[str] = []
_is_strict = False


def set_strict(is_strict: bool) -> None:
    global _is_strict
    _is_strict = is_strict


def is_strict() -> bool:
    """Whether this worker trains for `fit`."""
    return _is_strict


def require(what: str, reason: str, remedy: str = _REMEDY) -> None:
    """Like `note_missing`, but raise in a worker of `fit`."""
    if _is_strict:
        raise ValueError(_sentence(what, reason, remedy))
    note_missing(what, reason, remedy)


def note_missing(what: str, reason: str, remedy: str = _REMEDY) -> None:
    if (text := _sentence(what, reason, remedy)) not in _noted:
        _noted.add(text)
        _untold.append(text)


def _sentence(what: str, reason: str, remedy: str) -> str:
    return f"Workers lack the caller's {what}: {reason.rstrip('.')}. {remedy}"


def take_warnings() -> list[str]:
    """What has been noted since the last call. Nothing is noted twice."""
    return [_untold.pop(0) for _ in range(len(_untold))] if _untold else []
