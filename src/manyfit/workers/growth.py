"""Tells when a worker has grown so much that a fresh one is worth its start-up."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Iterable

from manyfit.serialization import Payload
from manyfit.system.process.usage import private_memory

_LEAST_GROWTH = 512 << 20
_MEASURE_EVERY = 0.02
# As many new modules mean that a framework was imported, which a fresh worker would do as well.
_A_FRAMEWORK = 300


class Growth:
    """The baseline is what the first task left behind: the initializer's data, and the imports."""

    def __init__(self) -> None:
        self._limit: int | None = None
        self._modules = 0
        self._measured_at = 0.0

    def is_excessive(self, *, in_transit: Iterable[Payload]) -> bool:
        """Ask after each task. `in_transit` is what is about to be freed."""
        now = time.monotonic()
        if now - self._measured_at < _MEASURE_EVERY:
            return False
        self._measured_at = now
        passing = sum(payload.size for payload in in_transit)
        held = max(0, private_memory() - passing)
        if self._limit is None or len(sys.modules) > self._modules + _A_FRAMEWORK:
            self._limit = held + max(_LEAST_GROWTH, held // 2)
            self._modules = len(sys.modules)
        if held <= self._limit:
            return False
        gc.collect()
        return private_memory() - passing > self._limit
