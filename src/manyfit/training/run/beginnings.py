"""Keeps the first epochs of trials, within a bound, for others that would take the same."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from manyfit.system.memory import available_memory
from manyfit.training.spec.messages import EpochLogged
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot

#: So much is kept although no trial is expected to ask for it.
_SPARE_BYTES = 128 << 20
#: What is expected to be asked for may take this share of the free memory.
_SHARE_OF_MEMORY = 1 / 8


@dataclass(frozen=True, eq=False)
class Beginning:
    """The epochs that a trial has trained, and its state after them."""

    identity: str
    #: The name and the family of that trial.
    name: str
    family: Hashable
    logged: Sequence[EpochLogged]
    snapshot: SerializedSnapshot
    metric_values: Sequence[Any]
    #: Whether a callback has ended the training there.
    is_last: bool

    @property
    def epoch(self) -> int:
        return self.snapshot.epoch

    @property
    def size(self) -> int:
        return len(self.snapshot.state) + len(self.snapshot.arrays)


class Beginnings:
    """The beginnings of a run. The oldest are dropped first, and the newest is always kept."""

    def __init__(self) -> None:
        self._by_identity: dict[str, dict[int, Beginning]] = {}
        self._by_age: dict[Beginning, None] = {}
        self._bytes = 0

    def longest(self, identity: str, most_epochs: int) -> Beginning | None:
        kept = self._by_identity.get(identity, {})
        return kept.get(max((epoch for epoch in kept if epoch <= most_epochs), default=-1))

    def keep(self, beginning: Beginning, is_expected: Callable[[Beginning], bool]) -> None:
        kept = self._by_identity.setdefault(beginning.identity, {})
        if kept.setdefault(beginning.epoch, beginning) is beginning:
            self._bytes += beginning.size
            self._make_room(is_expected)
            self._by_age[beginning] = None

    def _make_room(self, is_expected: Callable[[Beginning], bool]) -> None:
        if self._bytes <= _SPARE_BYTES:
            return
        most = _SHARE_OF_MEMORY * available_memory(with_swap=False)[0]
        for old in list(self._by_age):
            if self._bytes <= _SPARE_BYTES:
                break
            if self._bytes > most or not is_expected(old):
                self._drop(old)

    def _drop(self, beginning: Beginning) -> None:
        kept = self._by_identity[beginning.identity]
        del self._by_age[beginning], kept[beginning.epoch]
        self._bytes -= beginning.size
        if not kept:
            del self._by_identity[beginning.identity]
