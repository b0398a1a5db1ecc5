"""How much memory a trial needs, as learned from measurements and from running out of it."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from manyfit.scheduler.decisions import Cause
from manyfit.scheduler.hardware import Device

# A peak from the first steps is no promise for the later ones.
_MARGIN = 1.05
# Unless it is told a limit, JAX stops at 75% of a GPU.
_DEFAULT_SHARE = 0.7
# GPUs of one model differ a little in what they have free.
_AS_LARGE = 0.95
# An untried kind's need is guessed from the latest kinds, which are the most like it.
_KINDS_TO_GUESS_FROM = 16
# A last try takes a whole device. After so many have failed, a kind's other trials get none.
_FAILURES_TO_GIVE_UP = 3


class MemoryNeed(NamedTuple):
    memory: int
    #: The limit that its worker must be started with, if not with its slot's own.
    room: int | None
    #: Whether that worker must not have run anything yet.
    wants_new_worker: bool


@dataclass
class _Kind:
    is_untried: bool = True
    peak: int = 0
    #: The memory for the retry of the last trial that ran out.
    floor: int = 0
    #: The least memory with which a trial has reached its end.
    enough: float = math.inf
    #: The number of trials that ran out of memory on a device of their own.
    failures: int = 0

    @property
    def is_hopeless(self) -> bool:
        return self.failures >= _FAILURES_TO_GIVE_UP and self.enough == math.inf


@dataclass(frozen=True)
class _Retry:
    floor: int
    is_last: bool
    #: The trial ran out after its first steps, so a measurement of those says nothing.
    distrusts_peak: bool


class MemoryNeeds:
    def __init__(self, devices: Iterable[Device]) -> None:
        self._known: defaultdict[Hashable, _Kind] = defaultdict(_Kind)
        self._kinds: dict[int, _Kind] = {}
        self._retries: dict[int, _Retry] = {}
        self._measured: set[int] = set()
        self._latest: deque[int] = deque(maxlen=_KINDS_TO_GUESS_FROM)
        self._guess: float = math.inf
        self.fit_to(devices)

    def add(self, trial: int, kind: Hashable) -> None:
        self._kinds[trial] = self._known[kind]

    def fit_to(self, devices: Iterable[Device]) -> None:
        """Cap all needs at the largest of these devices, so that no trial waits for ever."""
        self._largest = _AS_LARGE * max((device.memory for device in devices), default=0)

    def on(self, device: Device, trial: int) -> MemoryNeed | None:
        """Return what the trial needs on a device, or None if it has to wait for a larger one."""
        kind, retry = self._kinds[trial], self._retries.get(trial)
        least = retry.floor if retry else 0
        if device.share is not None:
            least = max(least, device.share, int(min(kind.floor, kind.enough)))
        else:
            least = max(least, int(kind.peak * _MARGIN) or kind.floor)
        if least > device.memory and device.memory < self._largest:
            return None
        if retry and retry.is_last:
            return MemoryNeed(device.memory, device.memory, True)

        least = min(least, device.memory)
        if device.share is not None:
            return MemoryNeed(least, None if least == device.share else least, retry is not None)
        room = device.memory if least > _DEFAULT_SHARE * device.memory else None
        memory = least if kind.peak else max(least, int(min(self._guess, device.memory)))
        return MemoryNeed(memory, room, retry is not None)

    def urgency(self, trial: int, need: MemoryNeed) -> tuple[bool, bool, int]:
        """Return the key by which trials go first: retries, untried kinds, and then large ones.

        Small trials come last, since they fill the gaps.
        """
        return trial in self._retries, self._kinds[trial].is_untried, need.memory

    def on_started(self, trial: int) -> None:
        self._kinds[trial].is_untried = False

    def learn_peak(self, trial: int, peak: int) -> bool:
        """Note a measured peak, and return whether that changes the needs of other trials."""
        kind = self._kinds[trial]
        self._measured.add(trial)
        if peak <= kind.peak:
            return False
        if not kind.peak:
            # The guess for untried kinds is low. Too low a one costs a few seconds at the first
            # step; too high a one leaves a gap on the GPU for as long as the neighbours train.
            self._latest.append(peak)
            self._guess = _MARGIN * sorted(self._latest)[len(self._latest) // 4]
        kind.peak = peak
        return True

    def after_measuring(self, trial: int, peak: int) -> int:
        """Return the memory to reserve for a running trial whose peak has been measured."""
        retry = self._retries.get(trial)
        if retry and retry.distrusts_peak:
            return max(int(peak * _MARGIN), retry.floor)
        self._retries.pop(trial, None)  # Its size is known now, and it may get neighbours.
        return int(peak * _MARGIN)

    def learn_enough(self, trial: int, memory: int) -> bool:
        """Note the memory that a trial ended with, and return whether others' needs change."""
        kind = self._kinds[trial]
        is_news = memory < min(kind.floor, kind.enough)
        kind.enough = min(kind.enough, memory)
        self._measured.discard(trial)
        return is_news

    def raise_floor(self, trial: int, had: int, was_free: int) -> Cause | None:
        """Raise the need of a trial that ran out of memory, or return why it gets no retry.

        Args:
            had: The memory that was reserved for the trial.
            was_free: What it could have taken, which without a limit is more.
        """
        kind, retry = self._kinds[trial], self._retries.get(trial)
        was_last = bool(retry and retry.is_last)
        kind.failures += was_last
        if kind.is_hopeless:
            kind.floor = 0
        if was_last or kind.is_hopeless:
            return Cause.OUT_OF_MEMORY if was_last else Cause.HOPELESS
        floor = 2 * max(had, retry.floor if retry else 0)
        was_measured = trial in self._measured
        if not was_measured:  # Else a new neighbour is the likelier cause.
            floor = max(floor, was_free + was_free // 4)
        self._measured.discard(trial)
        distrusts_peak = was_measured or bool(retry and retry.distrusts_peak)
        self._retries[trial] = _Retry(floor, floor >= self._largest, distrusts_peak)
        kind.floor = floor
        return None
