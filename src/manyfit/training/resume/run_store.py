"""What a run writes for a later call, and what it takes over from an earlier one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from manyfit.runs import RunDirectory, Trial, checkpoint, files
from manyfit.training.resume.checkpoint_writer import CheckpointWriter
from manyfit.training.resume.dependencies import Dependencies, received_by
from manyfit.training.resume.interrupts import Interrupts, saying_how_to_resume
from manyfit.training.resume.origins import Origins
from manyfit.training.resume.resume_plan import SNAPSHOT_NOTES, ResumePlan, StoredTrial
from manyfit.training.spec.arguments import Arguments
from manyfit.training.spec.inputs import Data
from manyfit.training.spec.kinds import kind_of
from manyfit.training.spec.messages import Observed, SavedModel
from manyfit.training.spec.plan import PlannedTrial
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot

Logs = list[dict[str, Any]]


class ResumePoint(NamedTuple):
    """A trial's snapshot, and the logs of the epochs up to it."""

    snapshot: SerializedSnapshot
    logs: Logs


class RunStore:
    """Saves checkpoints and results, by the trial table's numbers. Get it from `of`."""

    #: Part of each trial's origin, so that a directory holds only one kind.
    kind_of_run = "independent trials"

    def __init__(
        self,
        run: RunDirectory,
        origins: Origins,
        dependencies: Dependencies,
        interrupts: Interrupts,
        writer: CheckpointWriter,
        timeout: float | None,
    ) -> None:
        self._run, self.origins, self._interrupts, self._writer = run, origins, interrupts, writer
        self._dependencies, self._timeout = dependencies, timeout
        self._resume_plan = self._read_directory()
        #: What data functions gave the trials that the directory holds.
        self.received = received_by(self._resume_plan.inputs)
        #: Each trial as it was added, which is how a later call knows it.
        self._plan: list[PlannedTrial] = []
        self.entries: list[StoredTrial] = []

    @classmethod
    @contextlib.contextmanager
    def of(cls, run: RunDirectory, given: Arguments, data: Data) -> Iterator[RunStore]:
        """Open the store for a run. However the block ends, the checkpoints are on disk by then."""
        datasets = list(filter(kind_of, data.others.values()))
        with (
            Interrupts() as interrupts,
            saying_how_to_resume(run.path),
            contextlib.closing(
                Origins(given, data.arrays, run.monitor, cls.kind_of_run)
            ) as origins,
            Dependencies.of(run.path, datasets) as dependencies,
        ):
            writer = CheckpointWriter(given.tuning.share_of_time_for_checkpoints)
            try:
                yield cls(run, origins, dependencies, interrupts, writer, given.timeout)
            finally:
                with interrupts.deferred():
                    writer.close()

    def add(self, plan: Sequence[PlannedTrial]) -> None:
        entries, folders = self._resume_plan.match(plan)
        self._run.mode = self._run.mode or self._resume_plan.mode
        self._run.add(folders)
        for index, entry in enumerate(entries, len(self.entries)):
            self._dependencies.inherit(index, entry.inputs)
        self._plan += plan
        self.entries += entries

    def adopt(self, index: int) -> Trial:
        """Return the result of a kept trial, with the names and the parameters of this call."""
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

    def train_again(self, index: int) -> bool:
        """Have a kept trial start from its first epoch, and return whether it will."""
        self.origins.check_begins_alike(self._plan[index])
        self.entries[index].is_kept = False
        return True

    def save(self, index: int, point: ResumePoint) -> None:
        """Write the trial's checkpoint in the background, unless no file could hold all of it."""
        if point.snapshot.extras is None:
            write = functools.partial(self._write, index, point, checkpoint.file_name())
            self._writer.submit(index, write)

    def remove_checkpoint(self, index: int) -> None:
        """Remove the checkpoint of a trial that will not go on from it."""
        path = self._run.folder(index) / checkpoint.file_name()
        self._writer.submit(index, functools.partial(files.remove, path))

    def commit(self, index: int, trial: Trial, model: SavedModel | None) -> bool:
        """Write the trial's result, and return whether it was written.

        A trial that failed to train further is not, so that what it had reached before is kept.
        """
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
                "epoch": options["initial_epoch"] + trial._epochs_run,
                "epochs": options["epochs"],
                "timeout": self._timeout,
                "model_file": model and model.file_name,
                "structure": model and model.structure,
                "needs_code": model is not None and model.skeleton is not None,
            }
            self._run.commit(trial, model.content if model else None, notes)
        return True

    def _read_directory(self) -> ResumePlan:
        return ResumePlan(
            self._run, self.origins, self._dependencies, self._timeout, checkpoint.file_name()
        )

    def _write(self, index: int, point: ResumePoint, file_name: str) -> None:
        snapshot, logs = point
        origin, key = self.origins.of(self._plan[index]), self.entries[index].key
        about = {"key": key, "origin": origin, "logs": logs}
        about["inputs"] = self._dependencies.of_trial(index)
        about |= {name: getattr(snapshot, name) for name in SNAPSHOT_NOTES}
        path = self._run.folder(index) / file_name
        with files.explaining(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        checkpoint.write(path, about, snapshot.state, snapshot.arrays)
