"""Stopping trials that do worse than the others."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, Protocol

from manyfit.runs import Trial
from manyfit.serialization.module_origin import package_of
from manyfit.training.pruning.asha import ASHA, Halving, spelt_out
from manyfit.training.spec.messages import EpochLogged
from manyfit.training.spec.plan import PlannedTrial


class Pruner(Protocol):
    """Decides for the trials of one run."""

    def rungs(self, planned: PlannedTrial) -> Container[int]:
        """The epochs after which the trial waits to hear whether it `goes_on`."""

    def see(self, planned: PlannedTrial, logged: EpochLogged) -> None:
        """Every epoch. Trials that advance as a group are all seen before the first one asks."""

    def goes_on(self, planned: PlannedTrial, logged: EpochLogged) -> bool:
        """After a retry it may be shown the same epoch, and asked about it, again."""

    def see_kept(self, planned: PlannedTrial, trial: Trial, monitor: str) -> None:
        """A trial that an earlier call has ended."""

    def takes_up(
        self, planned: PlannedTrial, logs: Sequence[dict[str, Any]], monitor: str, mode: str
    ) -> bool:
        """Whether a trial goes on from its checkpoint. `logs` has each epoch up to there."""


class NoPruning:
    def rungs(self, planned: PlannedTrial) -> Container[int]:
        return ()

    def see(self, planned: PlannedTrial, logged: EpochLogged) -> None:
        pass

    def goes_on(self, planned: PlannedTrial, logged: EpochLogged) -> bool:
        return True

    def see_kept(self, planned: PlannedTrial, trial: Trial, monitor: str) -> None:
        pass

    def takes_up(
        self, planned: PlannedTrial, logs: Sequence[dict[str, Any]], monitor: str, mode: str
    ) -> bool:
        return True


def pruner_for(pruner: object) -> Pruner:
    """From the argument of `fit`."""
    if pruner is None:
        return NoPruning()
    if isinstance(settings := spelt_out(pruner), ASHA):
        return Halving(settings)
    is_optunas = package_of(type(pruner)) == "optuna"
    raise ValueError(
        f'`pruner` must be "asha", a `manyfit.ASHA(...)` or None, not {pruner!r}.'
        + " Give Optuna's pruner to a study, and that to `manyfit.optimize`." * is_optunas
    )
