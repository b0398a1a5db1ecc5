"""What a run writes for a later call, and what it takes over from an earlier one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from manyfit.runs import RunDirectory, Trial, checkpoint, files
from manyfit.training.resume.checkpoint_writer import CheckpointWriter
from manyfit.training.resume.dependencies import Dependencies, received_by
from manyfit.training.resume.generation_commit import GenerationCommit
from manyfit.training.resume.interrupts import Interrupts, saying_how_to_resume
from manyfit.training.resume.origins import Origins
from manyfit.training.resume.resume_plan import FROZEN_NOTES, ResumePlan, StoredTrial
from manyfit.training.spec.arguments import Arguments
from manyfit.training.spec.inputs import Data
from manyfit.training.spec.kinds import kind_of
from manyfit.training.spec.messages import Observed, SavedModel
from manyfit.training.spec.plan import PlannedTrial
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot

Logs = list[dict[str, Any]]

#: The scribe knows the job of writing a mark by this, which is no trial's number.
_MARKING = -1


class RunStore:
    """It knows trials by the ledger's numbers. Get it from `of`."""

    def __init__(
        self,
        run: RunDirectory,
        origins: Origins,
        dependencies: Dependencies,
        interrupts: Interrupts,
        scribe: CheckpointWriter,
        *,
        timeout: float | None,
        holds: bool,
    ) -> None:
        self._run, self.origins, self._interrupts, self._scribe = run, origins, interrupts, scribe
        self._timeout, self.holds = timeout, holds
        self.last_mark = GenerationCommit.read(run.path) if holds else GenerationCommit()
        self._dependencies = dependencies
        self._shelf = ResumePlan(
            run, origins, dependencies, timeout, self.last_mark if holds else None
        )
        #: What data functions gave the trials that the directory holds.
        self.received = received_by(self._shelf.inputs)
        self._plan: list[PlannedTrial] = []
        self.entries: list[StoredTrial] = []

    @classmethod
    @contextlib.contextmanager
    def of(
        cls, run: RunDirectory, given: Arguments, data: Data, *, holds: bool
    ) -> Iterator[RunStore]:
        """For the length of a run. However that ends, the checkpoints are on disk by then."""
        datasets = list(filter(kind_of, data.others.values()))
        with (
            Interrupts() as interrupts,
            saying_how_to_resume(run.path),
            contextlib.closing(Origins(given, data.arrays, run.monitor, holds=holds)) as origins,
            Dependencies.of(run.path, datasets) as dependencies,
        ):
            scribe = CheckpointWriter()
            try:
                parts = origins, dependencies, interrupts, scribe
                yield cls(run, *parts, timeout=given.timeout, holds=holds)
            finally:
                with interrupts.deferred():
                    scribe.close()

    def add(self, plan: Sequence[PlannedTrial]) -> None:
        entries, folders = self._shelf.match(plan)
        self._run.mode = self._run.mode or self._shelf.mode
        self._run.add(folders)
        for index, entry in enumerate(entries, len(self.entries)):
            self._dependencies.inherit(index, entry.inputs)
        self._plan += plan
        self.entries += entries

    def adopt(self, index: int) -> Trial:
        """The record of a kept trial, with the names and the very parameters of this call."""
        planned, stored = self._plan[index], self.entries[index].trial
        assert stored is not None
        names: dict[str, Any] = {"name": planned.spec.name, "point": planned.point}
        trial = dataclasses.replace(stored, params=planned.params, **names)
        if (trial.name, trial.point) != (stored.name, stored.point):  # As with more `repeats`.
            self._run.commit(trial)
        if not trial.model_path and (left_by_a_kill := self.entries[index].notes["model_file"]):
            files.remove(trial.directory / os.path.basename(left_by_a_kill))
        return trial

    def observe(self, report: Observed) -> None:
        changes = [f"the function for `{name}` gives other data now" for name in report.changed]
        if report.callbacks_act:
            changes += self.origins.changes_to_watchers
        self.origins.refuse(changes, self._run.path)
        self._dependencies.add(report)

    def train_again(self, index: int) -> None:
        """Have a kept trial start from its first epoch."""
        self.origins.check_begins_alike(self._plan[index])
        self.entries[index].is_kept = False

    def save(self, index: int, snapshot: SerializedSnapshot, logs: Logs) -> None:
        """In the background. Held trials are saved by `mark` alone."""
        if snapshot.extras is None and not self.holds:
            self._scribe.give(index, functools.partial(self._write, index, snapshot, logs, None))

    def forget(self, index: int) -> None:
        """Remove the checkpoint of a trial that will not go on from it."""
        path = self._run.folder(index) / checkpoint.file_name()
        self._scribe.give(index, functools.partial(files.remove, path))

    def mark(
        self,
        note: Mapping[str, Any],
        snapshots: Mapping[int, tuple[SerializedSnapshot, Logs]],
        ended: Iterable[int],
    ) -> None:
        """In the background."""
        keys = [self.entries[index].key for index in ended]
        mark = self.last_mark = GenerationCommit(self.last_mark.number + 1, dict(note), keys)
        content = files.to_json(vars(mark))  # Now, since the note's parts may change.
        folders = [self._run.folder(index) for index in range(len(self._plan))]

        def write() -> None:
            for index, folder in enumerate(folders):
                if index in snapshots:
                    self._write(index, *snapshots[index], mark.number)
                else:  # A call that was cut may have left one.
                    (folder / checkpoint.file_name(mark.number)).unlink(missing_ok=True)
            mark.commit(self._run.path, content, folders)

        self._scribe.give(_MARKING, write)

    def commit(self, index: int, trial: Trial, model: SavedModel | None) -> bool:
        """False where it failed to train further: what it had reached before is not to be lost."""
        planned, entry = self._plan[index], self.entries[index]
        had_model = entry.trial and entry.trial.model_path and entry.trial.status != "failed"
        if had_model and (model is None or trial.status == "failed"):
            return False
        options = planned.spec.options
        with self._interrupts.deferred():
            notes = {
                "key": entry.key,
                "origin": self.origins.of(planned),
                "inputs": self._dependencies.of_trial(index),
                "epoch": options["initial_epoch"]
                + max(map(len, trial.history.values()), default=0),
                "epochs": options["epochs"],
                "timeout": self._timeout,
                "model_file": model and model.file_name,
                "structure": model and model.structure,
                "needs_code": model is not None and model.skeleton is not None,
            }
            self._run.commit(trial, model.content if model else None, notes)
        return True

    def _write(
        self, index: int, snapshot: SerializedSnapshot, logs: Logs, mark: int | None
    ) -> None:
        origin, key = self.origins.of(self._plan[index]), self.entries[index].key
        about = {"key": key, "origin": origin, "logs": logs}
        about["inputs"] = self._dependencies.of_trial(index)
        about |= {name: getattr(snapshot, name) for name in FROZEN_NOTES}
        path = self._run.folder(index) / checkpoint.file_name(mark)
        with files.explaining(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        checkpoint.write(path, about, snapshot.state, snapshot.arrays)
