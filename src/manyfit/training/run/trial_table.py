"""The caller's record of each trial, which becomes a `Trial` in the run directory when it ends."""

from __future__ import annotations

import dataclasses
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manyfit.runs import Results, RunDirectory, Trial, attachments, files
from manyfit.runs.details import Details
from manyfit.runs.source import call_of, source_of
from manyfit.runs.trial import history_of
from manyfit.training.resume import model_loading
from manyfit.training.resume.run_store import Logs, ResumePoint, RunStore
from manyfit.training.spec.messages import Declared, Failed, Finished, Observed, SavedModel, Skipped
from manyfit.training.spec.plan import PlannedTrial
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot

_TIMED_OUT = "TimeoutError: The trial ran past its `timeout`."


@dataclass(eq=False)
class TrialRecord:
    """All that the caller knows of one trial. Where it runs is the scheduler's business."""

    planned: PlannedTrial
    #: The logs of each epoch so far, in this call or an earlier one. They pass to `result`.
    logs: Logs
    #: What the trial goes on from if it is opened again, until it ends.
    resume_point: ResumePoint | None = None
    #: Why it has been told to stop. It may yet end by itself.
    stop_reason: str | None = None
    #: The model of an attempt that trained, and then failed while it was scored.
    unscored_model: SavedModel | None = None
    #: The search space, once a builder that declares its parameters has told it.
    space: Any = None
    #: For `Trial.schedule`.
    schedule: list[tuple[int, dict[str, Any]]] | None = None
    #: None until it has ended.
    result: Trial | None = None
    #: Makes the exception of a trial that has failed.
    error: Callable[[], BaseException] | None = None
    #: Gives a model that is trained in place this trial's state.
    update_model: Callable[[Any], None] | None = None

    @property
    def has_ended(self) -> bool:
        return self.result is not None

    def on_opened(self, epoch: int) -> None:
        """Forget a checkpoint that the trial has turned out not to go on from."""
        if self.resume_point and epoch < self.resume_point.snapshot.epoch:
            self.logs, self.resume_point = [], None
            self.stop_reason = None if self.stop_reason == "pruned" else self.stop_reason

    def on_declared(self, report: Declared) -> None:
        self.planned = dataclasses.replace(self.planned, params=report.params)
        self.space = report.space

    def note_stop(self, reason: str) -> None:
        """Note that the trial has been told to stop. The first reason counts."""
        self.stop_reason = self.stop_reason or reason


class TrialTable:
    """The records of a run's trials, by number, in the order in which they were added."""

    def __init__(
        self,
        run: RunDirectory,
        store: RunStore,
        arrays: Mapping[str, Any],
        keep_best: int | None,
        class_names: Sequence[str],
    ) -> None:
        self._class_names = list(class_names)
        #: By the id of a builder, the attachments that all its trials have.
        self._attached: dict[int, dict[str, str]] = {}
        self._run, self._store, self._arrays, self._keep_best = run, store, arrays, keep_best
        self._records: list[TrialRecord] = []
        #: The trials at each point; and the points whose trials have all ended, and have models.
        self._points: defaultdict[str, list[int]] = defaultdict(list)
        self._leaders: set[str] = set()
        #: By path, the trial whose callback writes there.
        self._writers: dict[str, int] = {}

    def __getitem__(self, index: int) -> TrialRecord:
        return self._records[index]

    def __iter__(self) -> Iterator[TrialRecord]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    @property
    def trials(self) -> dict[int, Trial]:
        """The results of all trials that have ended, by number."""
        return self.results_among(range(len(self)))

    def results_among(self, numbers: Iterable[int]) -> dict[int, Trial]:
        """Return the results of those of these trials that have ended, by number."""
        return {n: result for n in numbers if (result := self[n].result) is not None}

    def add(self, plan: Sequence[PlannedTrial]) -> range:
        """Add trials, and return their numbers. Those that an earlier call finished have ended."""
        self._store.add(plan)
        numbers = range(len(self), len(self) + len(plan))
        for index, planned in zip(numbers, plan, strict=True):
            stored = self._store.entries[index]
            self._records.append(TrialRecord(planned, stored.take_logs()))
            self._points[planned.point].append(index)
            if stored.is_kept:
                self._adopt(index)
        for index in self._lacking_their_models(numbers):
            if self._store.train_again(index):
                self[index].result = None
        self._keep_only_the_best(numbers)
        return numbers

    def open(self, index: int) -> tuple[Path, SerializedSnapshot | None]:
        """Begin an attempt, and return the trial's folder and the snapshot to start from."""
        snapshot, logs = self.resume_point(index) or (None, [])
        self[index].logs = list(logs)
        if snapshot and snapshot.lacks:
            warnings.warn(
                f"A trial goes on from a checkpoint that lacks {snapshot.lacks}, so its result may "
                "differ from that of an uninterrupted run.",
                RuntimeWarning,
                stacklevel=1,
            )
        folder = self._run.folder(index)
        with files.explaining(folder):
            folder.mkdir(parents=True, exist_ok=True)
        return folder, snapshot

    def observe(self, report: Observed) -> None:
        """Note what a trial depends on, and raise if it does not belong beside the others."""
        for path in report.outputs:
            if (other := self._writers.setdefault(path, report.trial)) != report.trial:
                raise ValueError(
                    f"The `callbacks` of trials {self[other].planned.spec.name} and "
                    f"{self[report.trial].planned.spec.name} would overwrite each other's {path}. "
                    "Have the function put it in `manyfit.current().directory`."
                )
        self._store.observe(report)

    def checkpoint(self, index: int, snapshot: SerializedSnapshot) -> None:
        """Keep and save a snapshot of the epoch that the trial has logged last."""
        record = self[index]
        record.resume_point = ResumePoint(snapshot, list(record.logs))
        self._store.save(index, record.resume_point)

    def resume_point(self, index: int) -> ResumePoint | None:
        """Return what the trial would go on from. An earlier call's is read on first use."""
        record = self[index]
        if record.resume_point is None and (stored := self._store.entries[index].take_snapshot()):
            record.resume_point = ResumePoint(stored, list(record.logs))
        return record.resume_point

    def snapshot(self, index: int) -> SerializedSnapshot | None:
        point = self.resume_point(index)
        return point.snapshot if point else None

    def replan(self, index: int, planned: PlannedTrial) -> None:
        """Give a held trial other parameters. A later call still knows it by its first ones."""
        self[index].planned = planned
        if self[index].has_ended:  # An earlier call ended it, with these parameters.
            self._adopt(index)

    def reset(self, index: int, planned: PlannedTrial) -> None:
        """Give a held trial other parameters, and forget its training and its end."""
        self._store.entries[index].checkpoint = None
        old = self[index]
        self._records[index] = TrialRecord(planned, [], update_model=old.update_model)

    def finished(self, report: Finished, device: str) -> Trial:
        record = self[report.trial]
        if report.mode is not None:
            self._run.set_mode(report.mode)
        if report.update_model is not None:
            record.update_model = report.update_model
        if report.snapshot is not None:
            self.checkpoint(report.trial, report.snapshot)
        reason = record.stop_reason if report.was_stopped else None
        if reason == "pruned":
            self._store.remove_checkpoint(report.trial)
        attached = {k: attachments.attach(self._run.path, v) for k, v in report.attachments.items()}
        return self._commit(
            report.trial,
            report.model,
            status="stopped" if report.was_stopped else "completed",
            error=_TIMED_OUT if reason == "timeout" else None,
            stop_reason=reason,
            history=report.history,
            metrics=report.metrics,
            score=report.score,
            device=device,
            engine=report.engine,
            engine_reason=report.engine_reason,
            jit_compile=report.jit_compile,
            _attached=attached | self._attachments_of(record.planned),
            _details=report.details,
        )

    def failed(self, report: Failed, device: str) -> Trial:
        self[report.trial].error = report.failure.exception
        return self._commit(report.trial, status="failed", device=device, error=report.failure.text)

    def skipped(self, report: Skipped) -> Trial:
        return self._commit(report.trial, status="stopped", stop_reason=f"skipped: {report.reason}")

    def cut_off(self, index: int, device: str | None, reason: str) -> Trial:
        """End a trial that was to stop, and has no model: it never began, or was killed."""
        text = f"{_TIMED_OUT} It did not stop when asked, so its worker was killed."
        error = text if reason == "timeout" else None
        return self._commit(index, status="stopped", device=device, error=error, stop_reason=reason)

    def lost(self, index: int, device: str | None, error: BaseException) -> Trial:
        """Fail a trial whose worker could not report an error of its own."""
        self[index].error = lambda: error
        text = "".join(traceback.format_exception(error))
        return self._commit(index, status="failed", device=device, error=text)

    def results(self) -> Results:
        """Return the results once all trials have ended, or raise the first error if all failed."""
        if all(record.error for record in self) and (error := self[0].error):
            raise error()
        return self._results_of(self.trials.values())

    def _results_of(self, trials: Iterable[Trial]) -> Results:
        return Results(trials, self._run.path, self._run.monitor, self._run.mode)

    def _commit(self, index: int, saved: SavedModel | None = None, **outcome: Any) -> Trial:
        record, folder = self[index], self._run.folder(index)
        planned, saved = record.planned, saved or record.unscored_model
        outcome.setdefault("history", history_of(record.logs))
        record.logs, record.resume_point, record.unscored_model = [], None, None
        if saved is not None:
            outcome["model_path"] = folder / saved.file_name
            outcome["_loader"] = saved.skeleton and model_loading.loader_from(
                saved.skeleton, saved.structure
            )
        if saved is not None and saved.needs_code:
            details = outcome.get("_details", Details())
            outcome["_details"] = dataclasses.replace(details, call=_call_of(planned))
        trial = Trial(
            name=planned.spec.name,
            params=planned.params,
            seed=planned.spec.seed,
            repeat=planned.spec.repeat,
            fold=planned.spec.fold,
            point=planned.point,
            schedule=record.schedule,
            directory=folder,
            _monitor=self._run.monitor,
            _mode=self._run.mode,
            **outcome,
        )
        if not self._store.commit(index, trial, saved):  # The file is the earlier call's.
            trial = dataclasses.replace(trial, model_path=None, _loader=None)
        record.result = trial
        self._keep_only_the_best([index])
        return record.result

    def _attachments_of(self, planned: PlannedTrial) -> dict[str, str]:
        """Store what a reader of the run needs beside the models, once for each builder."""
        if (key := id(planned.model)) not in self._attached:
            values = {
                "source": None if planned.spec.is_in_place else source_of(planned.model),
                "classes": self._class_names and {"class_names": self._class_names},
            }
            self._attached[key] = {
                name: attachments.attach(self._run.path, value)
                for name, value in values.items()
                if value
            }
        return self._attached[key]

    def _adopt(self, index: int) -> None:
        """Take over the result that an earlier call has stored."""
        record = self[index]
        planned, notes = record.planned, self._store.entries[index].notes
        # `replan` may have changed the parameters that the store knows.
        trial = dataclasses.replace(self._store.adopt(index), params=planned.params)
        building = self._arrays, notes.get("structure")
        if trial.model_path and notes["needs_code"]:
            loader = model_loading.loader_for(planned, trial, *building)
            trial = dataclasses.replace(trial, _loader=loader)
        if trial.model_path and planned.spec.is_in_place:
            first = planned.spec.options["initial_epoch"]
            record.update_model = model_loading.update_from(trial, first, *building)
        record.result = trial

    def _lacking_their_models(self, numbers: Iterable[int]) -> list[int]:
        """Return the kept trials whose models this call needs, and `keep_best` has removed."""
        lacking = {n for n, trial in self.results_among(numbers).items() if not trial.model_path}
        if not lacking:
            return []
        done = {trial: n for n, trial in self.trials.items() if trial.status == "completed"}
        in_order = [done[trial] for trial in self._results_of(done)._in_order()]
        return sorted(lacking & self._keeping_models(in_order))

    def _keeping_models(self, in_order: Sequence[int]) -> set[int]:
        """Return which of these trials, the best first, are to have their models."""
        # A later call can give a compiled model its weights only from the file of its best trial.
        in_place = [n for n in in_order if self[n].planned.spec.is_in_place]
        best_of_each = {id(self[n].planned.model): n for n in reversed(in_place)}
        return {*in_order[: self._keep_best], *best_of_each.values()}

    def _keep_only_the_best(self, ended: Sequence[int]) -> None:
        """Remove the models that `keep_best` has no place for, now that these trials have ended.

        A trial's rank depends on its point's other repeats and folds, so it waits for them.
        """
        if self._keep_best is None:
            return
        for point in (self[index].planned.point for index in ended):
            if all(self[index].has_ended for index in self._points[point]):
                self._leaders.add(point)
        numbers = sorted(n for point in self._leaders for n in self._points[point])
        contenders = {trial: n for n, trial in self.results_among(numbers).items()}
        in_order = self._results_of(contenders)._in_order()
        with_models = [contenders[trial] for trial in in_order if trial.model_path]
        keeping = self._keeping_models(with_models)
        for index in set(with_models) - keeping:
            self._remove_model(index)
        self._leaders = {self[index].planned.point for index in keeping}

    def _remove_model(self, index: int) -> None:
        record = self[index]
        trial = record.result
        assert trial is not None
        assert trial.model_path is not None
        record.result = dataclasses.replace(trial, model_path=None, _loader=None)
        self._run.commit(record.result)
        files.remove(trial.model_path)
        if trial.status == "completed":  # Others may yet go on.
            self._store.remove_checkpoint(index)


def _call_of(planned: PlannedTrial) -> str:
    if planned.spec.is_in_place:
        return "your_model"
    known = {"fold": planned.spec.fold, **planned.params}
    return call_of(planned.model, {n: known[n] for n in planned.spec.takes["model"] if n in known})
