"""A run whose trials stay in their workers, and can be replaced."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from manyfit.devices import CONTEXT_BYTES, Placement
from manyfit.runs import progress
from manyfit.scheduler import events
from manyfit.system.memory import available_memory
from manyfit.training.run.run import Run
from manyfit.training.spec.arguments import Arguments
from manyfit.training.spec.order import kind_of
from manyfit.training.spec.plan import PlannedTrial
from manyfit.training.spec.trial import OptimizerSpec

#: What a member takes beside its variables: Keras's objects, and traced steps.
_OVERHEAD = 32 << 20


class PopulationRun(Run):
    """Each worker holds one member, until `make_room` says how large they are."""

    def __init__(self, arguments: Arguments, points: Sequence[dict[str, Any]]) -> None:
        super().__init__(arguments, points, holds=1)
        self._founders: list[PlannedTrial] = []
        self._training_seconds: Counter[int] = Counter()

    def plan_at(
        self, member: int, params: dict[str, Any], optimizer: OptimizerSpec | None
    ) -> PlannedTrial:
        """It raises for a parameter that nobody takes, or an option that is not valid."""
        founder = self._founders[member]
        planned = next(
            planned
            for planned in self.planner.plan([params])
            if planned.model is founder.model and planned.spec.repeat == founder.spec.repeat
        )
        spec = dataclasses.replace(planned.spec, name=founder.spec.name, optimizer=optimizer)
        return dataclasses.replace(founder, spec=spec, params=planned.params)

    def rebuild(self, member: int, planned: PlannedTrial) -> None:
        """It is built from nothing when it next goes on, even if it has ended."""
        has_ended = member in self.trial_table.trials
        self.set_aside([member])
        self._coordinator.errands.on_ended(member)
        self.trial_table.replan(member, planned, afresh=True)
        if has_ended:
            self._coordinator.tell(events.Added({member: kind_of(planned)}, are_held=True))

    def make_room(self, size: int) -> None:
        """For as many members of this many bytes as half of the free memory holds."""
        workers = Counter(self.executor.placements)
        on_the_host = available_memory()[0] // workers.total() // (3 * size + _OVERHEAD)
        on_gpus = [_share(where, n) // max(size, 1) for where, n in workers.items() if where.memory]
        self.hold(max(1, min([on_the_host, *on_gpus]) // 2))

    def take_training_seconds(self) -> float:
        """Those of the worker that has trained longest since the last call."""
        longest = max(self._training_seconds.values(), default=0.0)
        self._training_seconds.clear()
        return longest

    def _enrol(self, plan: Sequence[PlannedTrial]) -> range:
        """A member outlives its parameters, so they are no name for it."""
        for planned in plan:
            name = f"member-{len(self._founders)}"
            spec = dataclasses.replace(planned.spec, name=name)
            self._founders.append(dataclasses.replace(planned, spec=spec, point=name))
        return super()._enrol(self._founders)

    def _watch(self, event: progress.Progress) -> None:
        if isinstance(event, progress.TimeSpent):
            seconds = sum(event.seconds.get(activity, 0.0) for activity in ("training", "input"))
            self._training_seconds.update({event.worker: seconds})
        super()._watch(event)


def _share(placement: Placement, workers: int) -> int:
    return placement.memory_limit or (placement.memory or 0) // workers - CONTEXT_BYTES
