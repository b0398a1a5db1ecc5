"""The interface between the coordinator and a pruning algorithm."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, Protocol

from manyfit.runs import Trial
from manyfit.training.spec.messages import EpochLogged
from manyfit.training.spec.plan import PlannedTrial


class Pruner(Protocol):
    """Decides which of one run's trials go on. All calls come on the caller's thread."""

    def rungs(self, planned: PlannedTrial) -> Container[int]:
        """Return the epochs after which the trial waits to hear whether it `goes_on`."""

    def on_epoch(self, planned: PlannedTrial, logged: EpochLogged) -> None:
        """Note an epoch's logs. A group's trials are all noted before the first one asks."""

    def goes_on(self, planned: PlannedTrial, logged: EpochLogged) -> bool:
        """Return whether a trial passes a rung. A retry may log and ask about an epoch again."""

    def on_kept(self, planned: PlannedTrial, trial: Trial, monitor: str) -> None:
        """Note a trial that an earlier call has ended."""

    def resumes(
        self, planned: PlannedTrial, logs: Sequence[dict[str, Any]], monitor: str, mode: str
    ) -> bool:
        """Return whether a trial goes on from its checkpoint, up to which `logs` reach."""


class NoPruning:
    """Lets every trial go on. It is also a base for pruners that need only some methods."""

    def rungs(self, planned: PlannedTrial) -> Container[int]:
        return ()

    def on_epoch(self, planned: PlannedTrial, logged: EpochLogged) -> None:
        pass

    def goes_on(self, planned: PlannedTrial, logged: EpochLogged) -> bool:
        return True

    def on_kept(self, planned: PlannedTrial, trial: Trial, monitor: str) -> None:
        pass

    def resumes(
        self, planned: PlannedTrial, logs: Sequence[dict[str, Any]], monitor: str, mode: str
    ) -> bool:
        return True
