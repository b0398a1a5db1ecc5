"""Functions that are sent to held trials, to read or change them between two epochs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from manyfit.serialization import Failure
from manyfit.training.spec.trial import Serialized


@dataclass
class _List:
    entries: list[tuple[Serialized, Future[Any]]] = field(default_factory=list)
    #: How many of them the trial's present attempt has been sent, and has done.
    sent: int = 0
    done: int = 0


class CommandQueue:
    """An errand is kept until a snapshot has its effect. A trial that is rebuilt does it again."""

    def __init__(self) -> None:
        self._lists: defaultdict[int, _List] = defaultdict(_List)

    def add(self, trial: int, errand: Serialized) -> Future[Any]:
        outcome: Future[Any] = Future()
        self._lists[trial].entries.append((errand, outcome))
        return outcome

    def take_unsent(self, trial: int) -> list[Serialized]:
        own = self._lists[trial]
        unsent, own.sent = own.entries[own.sent :], len(own.entries)
        return [errand for errand, _ in unsent]

    def on_open(self, trial: int) -> None:
        self._lists[trial] = _List(self._lists[trial].entries)

    def on_done(self, trial: int, outcomes: Sequence[Any]) -> None:
        own = self._lists[trial]
        for (_, future), outcome in zip(own.entries[own.done :], outcomes, strict=False):
            if future.done():
                continue
            if isinstance(outcome, Failure):
                future.set_exception(outcome.exception())
            else:
                future.set_result(outcome)
        own.done += len(outcomes)

    def on_checkpoint(self, trial: int) -> None:
        own = self._lists[trial]
        self._lists[trial] = _List(own.entries[own.done :], sent=own.sent - own.done)

    def on_ended(self, trial: int) -> None:
        for _, future in self._lists.pop(trial, _List()).entries:
            future.cancel()
