"""Measures how many of a worker's seconds go to each activity."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Literal

Activity = Literal["building", "compiling", "input", "training", "saving"]


class Stopwatch:
    """Charges each second to the activity of the innermost open block."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._seconds: defaultdict[str, float] = defaultdict(float)
        #: The blocks that are open, the innermost last, and when that one was last charged.
        self._open: list[Activity] = []
        self._since = 0.0
        #: The thread whose blocks those are, and the seconds that others have spent on its input.
        self._training_thread: int | None = None
        self._input_elsewhere = 0.0

    @contextlib.contextmanager
    def spending(self, activity: Activity) -> Iterator[None]:
        """Charge the block's time to an activity.

        Any thread may spend on "input": TensorFlow fetches batches on its own while training waits.
        """
        if activity != "input":
            self._training_thread = threading.get_ident()
        elif threading.get_ident() != self._training_thread:
            began = self._clock()
            try:
                yield
            finally:
                self._input_elsewhere += self._clock() - began
            return
        self._charge()
        self._open.append(activity)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def switch_to(self, activity: Activity) -> None:
        """Change the innermost block's activity, where the change falls inside a call of Keras."""
        if self._open:
            self._charge()
            self._open[-1] = activity

    def take_seconds(self) -> dict[str, float]:
        """Return the seconds of each activity since the last call."""
        self._charge()
        if waited := min(self._input_elsewhere, self._seconds.get("training", 0.0)):
            self._seconds["training"] -= waited
            self._seconds["input"] += waited
        self._input_elsewhere = 0.0
        taken = dict(self._seconds)
        self._seconds.clear()
        return taken

    def _charge(self) -> None:
        now = self._clock()
        if self._open:
            self._seconds[self._open[-1]] += now - self._since
        self._since = now


_of_this_process = Stopwatch()
spending = _of_this_process.spending
switch_to = _of_this_process.switch_to
take_seconds = _of_this_process.take_seconds
