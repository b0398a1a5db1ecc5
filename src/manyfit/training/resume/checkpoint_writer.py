"""Writes checkpoints in the background, so that no worker waits for the disk."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable

#: The most seconds that the thread rests between writes, since a kill loses what is not written.
_LONGEST_REST = 3.0


class CheckpointWriter:
    """Runs jobs on one thread. A trial's new job replaces that trial's job that still waits.

    After writing, the thread rests for so long that it takes only a `share` of the disk's time.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._waiting: dict[int, Callable[[], None]] = {}
        self._changed = threading.Condition()
        self._is_closing = False
        self._error: Exception | None = None
        self._has_warned = False
        self._thread = threading.Thread(target=self._work, name="manyfit-checkpoints", daemon=True)
        self._thread.start()

    def submit(self, trial: int, job: Callable[[], None]) -> None:
        with self._changed:
            self._waiting[trial] = job
            self._changed.notify()
        self._warn_of_error()

    def close(self) -> None:
        """Do all jobs that wait, and end the thread."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join()
        self._warn_of_error()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closing)
                if not self._waiting:
                    return
                trials = list(self._waiting)
            began = time.monotonic()
            for trial in trials:
                self._do_job_of(trial)
            rest = min((time.monotonic() - began) / self._share, _LONGEST_REST)
            with self._changed:
                self._changed.wait_for(lambda: self._is_closing, rest)

    def _do_job_of(self, trial: int) -> None:
        with self._changed:
            job = self._waiting.pop(trial)
        try:
            job()
        except Exception as error:  # Training can go on without, and the disk may recover.
            self._error = error

    def _warn_of_error(self) -> None:
        if self._error is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"A checkpoint was not saved. {self._error}", RuntimeWarning, stacklevel=1
            )
