"""The compiled programs, which all trials of this process share."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from manyfit.system.counts import counts
from manyfit.training.batches import gpu_feed
from manyfit.training.engines.tracing import StackShape, Trace


class ProgramCache:
    """Compiled programs by fingerprint. The least recently used go first."""

    def __init__(self, most: int = 64, most_bytes: int = 256 << 20) -> None:
        self._most, self._most_bytes = most, most_bytes
        self._kept: OrderedDict[tuple[str, int | StackShape], tuple[Any, int]] = OrderedDict()
        self.compilations = 0

    def get(self, trace: Trace, size: int | StackShape) -> Any:
        """Return the program for one model's chunks of some length, or for a stack."""
        key = trace.fingerprint, size
        if key not in self._kept:
            program = trace.compile(size) if isinstance(size, int) else trace.compile_stack(size)
            self._kept[key] = program, trace.retains * (1 if isinstance(size, int) else size.width)
            self.compilations += 1
            counts["programs"] += 1
        self._kept.move_to_end(key)
        program = self._kept[key][0]
        room = max(self._most_bytes, gpu_feed.room_for_steps())
        while len(self._kept) > self._most or self._retained() > room:
            self._kept.popitem(last=False)
        return program

    def _retained(self) -> int:
        return sum(size for _, size in self._kept.values())


programs = ProgramCache()
