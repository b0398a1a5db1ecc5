"""Tells when a worker has grown so much that a fresh one is worth its start-up."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Iterable

from manyfit.serialization import Payload
from manyfit.system.process.usage import private_memory

#: Less growth than this, or than half the baseline, is not worth the start-up of a new worker.
_LEAST_GROWTH = 512 << 20
#: In seconds. Measuring after each of many tiny tasks would slow them.
_MEASURE_EVERY = 0.02
#: So many new modules mean that a framework was imported, which a fresh worker would do as well.
_MODULES_OF_A_FRAMEWORK = 300


class Growth:
    """Compares a worker's private memory with a baseline.

    The baseline is what the first task left behind: the initializer's data, and the imports.
    """

    def __init__(self) -> None:
        self._limit: int | None = None
        self._modules = 0
        self._measured_at = 0.0

    def is_excessive(self, *, in_transit: Iterable[Payload]) -> bool:
        """Return, after a task, whether the worker should be replaced.

        `in_transit` is what is about to be freed.
        """
        now = time.monotonic()
        if now - self._measured_at < _MEASURE_EVERY:
            return False
        self._measured_at = now
        transient = sum(payload.size for payload in in_transit)
        held = max(0, private_memory() - transient)
        if self._limit is None or len(sys.modules) > self._modules + _MODULES_OF_A_FRAMEWORK:
            self._limit = held + max(_LEAST_GROWTH, held // 2)
            self._modules = len(sys.modules)
        if held <= self._limit:
            return False
        gc.collect()
        return private_memory() - transient > self._limit
