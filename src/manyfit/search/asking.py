"""Keeps a run's workers busy with the points of a search that learns as it goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from manyfit.training.run.run import Run


class Search(Protocol):
    @property
    def numbers(self) -> list[int]:
        """The run's trials at the points whose outcomes it is waiting for."""

    def learn(self, run: Run) -> None:
        """Take in what has become of those trials."""

    def ask(self) -> Mapping[str, Any] | None:
        """Return the next point, or None if there is none for now."""

    def link(self, run: Run, numbers: range) -> None:
        """Hear the numbers of the trials at the point that was asked for last."""


def keep_busy(run: Run, search: Search) -> None:
    """Keep one trial more than there are workers, so that none waits while the search thinks.

    A trial that waits for its equal needs no worker. Only as many again may do so, since the search
    chooses blindly meanwhile.
    """
    while True:
        search.learn(run)
        unfinished = [n for n in search.numbers if not run.trial_table[n].has_ended]
        due, workers = sum(map(run.scheduler.is_due, unfinished)), len(run.executor.placements)
        has_room = due <= workers and len(unfinished) <= 2 * workers
        if has_room and not run.scheduler.is_out_of_time and (point := search.ask()) is not None:
            search.link(run, run.add([dict(point)]))
        elif run.scheduler.is_done:
            return
        else:
            _wait_for_news(run, unfinished)


def _wait_for_news(run: Run, trials: Sequence[int]) -> None:
    """Wait until a trial ends, declares its parameters, or begins or ceases to wait."""

    def states() -> list[tuple[bool, bool, bool]]:
        records = ((n, run.trial_table[n]) for n in trials)
        return [(r.has_ended, r.space is None, run.scheduler.is_due(n)) for n, r in records]

    before = states()
    run.wait(lambda: states() != before)
