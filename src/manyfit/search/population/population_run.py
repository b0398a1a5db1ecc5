"""A run whose trials stay in their workers, and can be replaced."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from manyfit.devices import CONTEXT_BYTES, Placement
from manyfit.runs import progress
from manyfit.system.memory import available_memory
from manyfit.training.resume.generations import GenerationStore
from manyfit.training.run.held_trials import HeldCoordinator
from manyfit.training.run.run import Run
from manyfit.training.spec.arguments import Arguments
from manyfit.training.spec.order import architecture_of
from manyfit.training.spec.plan import PlannedTrial
from manyfit.training.spec.trial import OptimizerSpec

#: What a member takes beside its variables: Keras's objects, and traced steps.
_OVERHEAD = 32 << 20
#: The host may hold a member's variables so many times: in its model, and in snapshots.
_COPIES = 3


class PopulationRun(Run):
    """A run whose workers hold one member each, until `make_room` says how large members are."""

    _coordinator: HeldCoordinator
    _store: GenerationStore

    def __init__(self, arguments: Arguments, points: Sequence[dict[str, Any]]) -> None:
        super().__init__(arguments, points, holds=1)
        self._first_plans: list[PlannedTrial] = []
        self._training_seconds: Counter[int] = Counter()

    @property
    def committed_note(self) -> dict[str, Any] | None:
        """The note of the last generation that was committed, in this call or an earlier one."""
        return self._store.last_commit.note

    def commit_generation(self, note: Mapping[str, Any]) -> None:
        """Save the members' latest snapshots and a note, from which a later call goes on."""
        table = self.trial_table
        points = {
            n: point
            for n, record in enumerate(table)
            if not record.has_ended and (point := table.resume_point(n))
        }
        self._store.commit_generation(note, points, ended=table.trials)

    def plan_at(
        self, member: int, params: dict[str, Any], optimizer: OptimizerSpec | None
    ) -> PlannedTrial:
        """Plan a member at another point. Raise for an unknown parameter or an invalid option."""
        first = self._first_plans[member]
        planned = next(
            planned
            for planned in self.planner.plan([params])
            if planned.model is first.model and planned.spec.repeat == first.spec.repeat
        )
        spec = dataclasses.replace(planned.spec, name=first.spec.name, optimizer=optimizer)
        return dataclasses.replace(first, spec=spec, params=planned.params)

    def rebuild(self, member: int, planned: PlannedTrial) -> None:
        """Have a member built from nothing when it next goes on, even if it has ended."""
        has_ended = self.trial_table[member].has_ended
        self.set_aside([member])
        self._coordinator.cancel_commands(member)
        self.trial_table.reset(member, planned)
        if has_ended:
            self._coordinator.add({member: architecture_of(planned)})

    def make_room(self, size: int) -> None:
        """Let each worker hold as many members of `size` bytes as fit in half its free memory."""
        workers = Counter(self.executor.placements)
        on_the_host = available_memory()[0] // workers.total() // (_COPIES * size + _OVERHEAD)
        on_gpus = [_share(where, n) // max(size, 1) for where, n in workers.items() if where.memory]
        self.hold(max(1, min([on_the_host, *on_gpus]) // 2))

    def take_training_seconds(self) -> float:
        """Return the seconds of the worker that has trained longest since the last call."""
        longest = max(self._training_seconds.values(), default=0.0)
        self._training_seconds.clear()
        return longest

    def _schedule(self, plan: Sequence[PlannedTrial]) -> range:
        """Name the members by number, since they outlive their parameters, and schedule them."""
        for planned in plan:
            name = f"member-{len(self._first_plans)}"
            spec = dataclasses.replace(planned.spec, name=name)
            self._first_plans.append(dataclasses.replace(planned, spec=spec, point=name))
        return super()._schedule(self._first_plans)

    def _watch(self, event: progress.Progress) -> None:
        if isinstance(event, progress.TimeSpent):
            seconds = sum(event.seconds.get(activity, 0.0) for activity in ("training", "input"))
            self._training_seconds.update({event.worker: seconds})
        super()._watch(event)


def _share(placement: Placement, workers: int) -> int:
    return placement.memory_limit or (placement.memory or 0) // workers - CONTEXT_BYTES
