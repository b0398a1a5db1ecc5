"""Where a worker's time goes."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

Activity = Literal["building", "compiling", "input", "training", "saving"]

_seconds: defaultdict[str, float] = defaultdict(float)
#: The blocks that are open, the innermost last, and when that one was last charged.
_open: list[Activity] = []
_since = 0.0
#: The thread whose blocks those are, and the seconds that others have spent on its input.
_trainer: int | None = None
_aside = 0.0


@contextlib.contextmanager
def spending(activity: Activity) -> Iterator[None]:
    """A second counts for the innermost block alone.

    Only "input" is for any thread: TensorFlow fetches batches on its own, while training waits.
    """
    global _trainer, _aside
    if activity != "input":
        _trainer = threading.get_ident()
    elif threading.get_ident() != _trainer:
        began = time.perf_counter()
        try:
            yield
        finally:
            _aside += time.perf_counter() - began
        return
    _charge()
    _open.append(activity)
    try:
        yield
    finally:
        _charge()
        _open.pop()


def switch_to(activity: Activity) -> None:
    """For the rest of the innermost block, where the change falls inside a call of Keras's."""
    if _open:
        _charge()
        _open[-1] = activity


def take_seconds() -> dict[str, float]:
    """Those since the last call."""
    global _aside
    _charge()
    if waited := min(_aside, _seconds.get("training", 0.0)):
        _seconds["training"] -= waited
        _seconds["input"] += waited
    _aside = 0.0
    taken = dict(_seconds)
    _seconds.clear()
    return taken


def _charge() -> None:
    global _since
    now = time.perf_counter()
    if _open:
        _seconds[_open[-1]] += now - _since
    _since = now
