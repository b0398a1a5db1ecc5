"""Waiting that Ctrl-C always ends."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

# The longest that Ctrl-C may go unnoticed.
_SLICE = 0.2


def wait_for(attempt: Callable[[float], object], timeout: float | None) -> bool:
    """Call `attempt(seconds)` until it returns something true; False if `timeout` passes first.

    One long wait on a lock is deaf to Ctrl-C on Windows, and to a notebook's interrupt there.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not attempt(min(_SLICE, max(0, deadline - time.monotonic()))):
        if time.monotonic() >= deadline:
            return False
    return True


def timed_out() -> Exception:
    import multiprocessing

    return multiprocessing.TimeoutError()  # Not the built-in one, nor related to it.
