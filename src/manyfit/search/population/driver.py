"""Drives a population from generation to generation: its training, fitnesses and record."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from manyfit.runs import Results, lineage
from manyfit.runs.encoding import abridged
from manyfit.search.population import stored_state
from manyfit.search.population.population_run import PopulationRun
from manyfit.search.population.rounds import Rounds
from manyfit.search.population.state import differing, fitness_in
from manyfit.training.spec.member_commands import EndTraining, Evaluate, GetMode


class PopulationDriver(Rounds):
    """Trains a population, measures it and commits it. It resumes what the directory holds.

    Args:
        settings: What has to be the same for the population to resume, as text.
        known: The values that each parameter is given.
    """

    def __init__(
        self,
        run: PopulationRun,
        settings: Mapping[str, str],
        known: Mapping[str, Sequence[Any]],
        per_worker: int | None,
    ) -> None:
        super().__init__(run)
        self._settings, self._known = settings, known
        self.lineage: list[lineage.Generation] = []
        self._began, self._training_seconds = time.perf_counter(), 0.0
        with self._closing_on_error():
            if run.committed_note is not None:
                self._resume(run.committed_note)
            self._generations_before = len(self.lineage)
            if not self.lineage:  # The first few show their size, and any mistake.
                self._run_round(self.active[: len(run.executor.placements)])
            if per_worker is None:
                run.make_room(max((s.layout.size for s in self.states if s.layout), default=0))
            else:
                run.hold(per_worker)

    @property
    def mode(self) -> str:
        if self.run.directory.mode is None:
            self.run.directory.set_mode(self.ask_any_member(0, GetMode()))
        return str(self.run.directory.mode)

    @property
    def has_time_for_a_generation(self) -> bool:
        """Tell whether a generation like the last one would end within the `time_budget`."""
        if self.run.scheduler.is_out_of_time:
            return False
        last = self.lineage[-1]
        has_waited_for_workers = len(self.lineage) == self._generations_before + 1
        seconds = last.training_seconds if has_waited_for_workers else last.seconds
        return time.monotonic() + seconds < self.run.scheduler.ends_at

    def train(self, epochs: int) -> None:
        members = self.active
        self._run_round(members, self.epoch + epochs)
        self._training_seconds += self.run.take_training_seconds()
        for n in set(members).intersection(self.active):
            state = self.states[n]
            if not state.schedule or differing(state.schedule[-1][1], state.settings):
                schedule = *state.schedule, (self.epoch, state.settings)
                self._note(n, schedule=schedule)
            self._note(n, metrics=self.run.trial_table[n].logs[-1])
            self.run.trial_table[n].schedule = list(self.states[n].schedule)
        self.epoch += epochs

    def fitnesses(self) -> list[float | None]:
        """Return each member's fitness, first measuring the weights that no epoch has measured."""
        monitor = self.run.directory.monitor
        self.measure([n for n in self.active if monitor not in (self.states[n].metrics or {})])
        active = set(self.active)
        return [
            fitness_in(state.metrics or {}, monitor) if n in active else None
            for n, state in enumerate(self.states)
        ]

    def measure(self, members: Iterable[int], *, on_training_data: bool = False) -> None:
        commands = dict.fromkeys(members, Evaluate(on_training_data=on_training_data))
        for n, metrics in self.ask(commands).items():
            self._note(n, metrics=(self.states[n].metrics or {}) | metrics)

    def end_generation(self) -> None:
        """Commit the generation, unless the time has run out. A later call resumes from here."""
        self._run_round([n for n in self.active if self._has_changed(n)])
        fitnesses = self.fitnesses()
        if self.run.scheduler.is_out_of_time:
            return
        members = [
            lineage.Individual(
                self.name(n),
                fitness,
                abridged(s.schedule[-1][1] if s.schedule else s.settings),
                s.parents,
            )
            for n, (fitness, s) in enumerate(zip(fitnesses, self.states, strict=True))
        ]
        if any(member.fitness is not None for member in members):
            _ = self.mode  # A reader of the lineage needs it.
        now = time.perf_counter()
        seconds = now - self._began, self._training_seconds
        self.lineage.append(lineage.Generation(self.epoch, members, *seconds))
        self._began, self._training_seconds = now, 0.0
        for n in range(len(self.states)):
            self._note(n, parents=(n,))
        self._commit()

    def finish(self) -> Results:
        self._run_round([n for n in self.active if self._has_changed(n)])
        with self._closing_on_error():
            if self._is_uncommitted and self.lineage and not self.run.scheduler.is_out_of_time:
                self._commit()
            members = self.active
            for n in members:
                self.run.send(n, EndTraining())
            self._advance(members, None)
        self.close()
        return self.run.results()

    def _commit(self) -> None:
        self._is_uncommitted = False
        self.run.commit_generation(
            {
                "settings": dict(self._settings),
                "epoch": self.epoch,
                "members": [stored_state.note_of(state, self._known) for state in self.states],
                "lineage": lineage.to_plain(self.lineage),
            }
        )
        lineage.write(self.run.directory.path, self.lineage)

    def _resume(self, note: Mapping[str, Any]) -> None:
        run = self.run
        stored_state.check_is_resumable(note["settings"], self._settings, run.directory.path)
        self.epoch, self.lineage = note["epoch"], lineage.from_plain(note["lineage"])
        for n, member in enumerate(note["members"]):
            state = stored_state.state_from(member, run.trial_table.snapshot(n), self._known)
            self.states[n] = self._sent_states[n] = state
            run.trial_table.replan(n, run.plan_at(n, state.params, state.optimizer))
            if not run.trial_table[n].has_ended:
                run.trial_table[n].schedule = list(state.schedule)
                if state.trained is None:  # The member would begin anew, as if it had trained.
                    gone = RuntimeError(f"{run.directory.path} has no checkpoint of this member.")
                    run.trial_table.lost(n, None, gone)
        lineage.write(run.directory.path, self.lineage)
