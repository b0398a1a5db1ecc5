"""When a trial that goes on training sends a snapshot, from which a retry can start."""

from __future__ import annotations

import time
from collections.abc import Callable

from manyfit.training.spec.messages import Checkpoint
from manyfit.training.trainer.live_trial import LiveTrial

_SHARE_OF_THE_TIME = 0.02
#: To have one every so many seconds, it spends up to the larger share.
_INTERVAL, _LARGEST_SHARE = 2.0, 0.05


class Checkpoints:
    """One trial's: after each epoch, or less often where that would slow it."""

    def __init__(self, send: Callable[[Checkpoint], None]) -> None:
        self._send = send
        self._due = 0.0

    def on_epoch_end(self, trial: LiveTrial) -> None:
        began = time.monotonic()
        if began < self._due or trial.is_over:
            return
        if (snapshot := trial.snapshot()) is not None:
            self._send(Checkpoint(trial.id, trial.attempt, snapshot))
        cost = time.monotonic() - began
        self._due = began + min(cost / _SHARE_OF_THE_TIME, max(_INTERVAL, cost / _LARGEST_SHARE))
