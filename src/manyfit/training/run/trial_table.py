"""Turns the ends of trials into `Trial` records, and commits each to the run directory."""

from __future__ import annotations

import dataclasses
import functools
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from manyfit.runs import Results, RunDirectory, Trial, attachments, files
from manyfit.runs.trial import history_of
from manyfit.training.resume import model_loading
from manyfit.training.resume.run_store import Logs, RunStore
from manyfit.training.spec.messages import Failed, Finished, Observed, SavedModel, Skipped
from manyfit.training.spec.plan import PlannedTrial
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot

_TIMED_OUT = "TimeoutError: The trial ran past its `timeout`."


class TrialTable:
    def __init__(
        self, run: RunDirectory, archive: RunStore, arrays: Mapping[str, Any], keep_best: int | None
    ) -> None:
        self._run, self._archive, self._arrays, self._keep_best = run, archive, arrays, keep_best
        self.plan: list[PlannedTrial] = []
        #: Those that have ended.
        self.trials: dict[int, Trial] = {}
        self._stop_reasons: dict[int, str] = {}
        #: The logs of each epoch so far, which are all that is left of a trial that fails.
        self._logs: dict[int, Logs] = {}
        #: The latest snapshot of each unfinished trial, and the logs up to it.
        self._checkpoints: dict[int, tuple[SerializedSnapshot, Logs]] = {}
        #: Of trials that were trained, and then failed while they were scored.
        self._models: dict[int, SavedModel] = {}
        self._errors: dict[int, Callable[[], BaseException]] = {}
        #: For each trial of a model that is trained in place.
        self.hand_backs: dict[int, Callable[[Any], None]] = {}
        #: For `Trial.schedule`.
        self.schedules: dict[int, list[tuple[int, dict[str, Any]]]] = {}
        #: The trials at each point; and the points whose trials have all ended, and have models.
        self._points: defaultdict[str, list[int]] = defaultdict(list)
        self._leaders: set[str] = set()
        #: By path, the trial whose callback writes there.
        self._writers: dict[str, int] = {}

    def add(self, plan: Sequence[PlannedTrial]) -> range:
        """Their numbers. Any that an earlier call has finished are in `trials` at once."""
        self._archive.add(plan)
        self.plan += plan
        numbers = range(len(self.plan) - len(plan), len(self.plan))
        for index in numbers:
            self._points[self.plan[index].point].append(index)
            if self._archive.entries[index].is_kept:
                self._adopt(index)
            else:
                self._logs[index] = list(self._archive.entries[index].logs)
        for index in self._lacking_their_models(numbers):
            self._archive.train_again(index)
            del self.trials[index]
            self._logs[index] = []
        self._keep_only_the_best(numbers)
        return numbers

    def open(self, index: int) -> tuple[Path, SerializedSnapshot | None]:
        """The trial's folder, and the snapshot that it starts from."""
        snapshot = self.snapshot(index)
        self._logs[index] = list(self._checkpoints[index][1]) if snapshot else []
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
        """Raises where the trial does not belong beside the others."""
        for path in report.outputs:
            if (other := self._writers.setdefault(path, report.trial)) != report.trial:
                raise ValueError(
                    f"The `callbacks` of trials {self.plan[other].spec.name} and "
                    f"{self.plan[report.trial].spec.name} would overwrite each other's {path}. "
                    "Have the function put it in `manyfit.current().directory`."
                )
        self._archive.observe(report)

    def log_epoch(self, index: int, logs: dict[str, Any]) -> None:
        self._logs[index].append(logs)

    def logs_of(self, index: int) -> Logs:
        """Of each epoch that an unfinished trial has done, in this call or an earlier one."""
        return self._logs[index]

    def checkpoint(self, index: int, snapshot: SerializedSnapshot | None) -> None:
        if snapshot is not None:
            self._checkpoints[index] = snapshot, list(self._logs[index])
            self._archive.save(index, *self._checkpoints[index])

    def snapshot(self, index: int) -> SerializedSnapshot | None:
        entry = self._archive.entries[index]
        if index not in self._checkpoints and (stored := entry.load()):
            self._checkpoints[index] = stored, entry.logs
        return self._checkpoints[index][0] if index in self._checkpoints else None

    def mark(self, note: Mapping[str, Any]) -> None:
        """Commit the latest snapshots of all held trials and a note, all or nothing."""
        unfinished = (index for index in range(len(self.plan)) if index not in self.trials)
        snapshots = {n: self._checkpoints[n] for n in unfinished if self.snapshot(n)}
        self._archive.mark(note, snapshots, ended=self.trials)

    @property
    def marked(self) -> dict[str, Any] | None:
        """The note of the last `mark`, whose snapshots the trials of a later call start from."""
        return self._archive.last_mark.note

    def replan(self, index: int, planned: PlannedTrial, *, afresh: bool) -> None:
        """A held trial gets other parameters. With `afresh`, it forgets its training and its end.

        A later call still knows it by the plan that it was added with.
        """
        self.plan[index] = planned
        if afresh:
            self._archive.entries[index].checkpoint, self._logs[index] = None, []
            for table in self._checkpoints, self.trials, self._errors, self._stop_reasons:
                table.pop(index, None)
        elif index in self.trials:  # An earlier call ended it, with these parameters.
            self._adopt(index)

    def note_stop(self, index: int, reason: str) -> None:
        """It has been told to stop, and may yet end by itself."""
        self._stop_reasons.setdefault(index, reason)

    def keep_model(self, index: int, model: SavedModel | None) -> None:
        if model is not None:
            self._models[index] = model

    def finished(self, report: Finished, device: str) -> Trial:
        if report.mode is not None:
            self._run.set_mode(report.mode)
        if report.hand_back is not None:
            self._expect_back(report.trial, report.hand_back)
        self.checkpoint(report.trial, report.snapshot)
        reason = self._stop_reasons.get(report.trial) if report.was_stopped else None
        if reason == "pruned":
            self._archive.forget(report.trial)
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
            _attached=attached,
        )

    def failed(self, report: Failed, device: str) -> Trial:
        self._errors[report.trial] = report.failure.exception
        text = report.failure.text
        return self._commit(report.trial, status="failed", device=device, error=text)

    def skipped(self, report: Skipped) -> Trial:
        return self._commit(report.trial, status="stopped", stop_reason=f"skipped: {report.reason}")

    def cut_off(self, index: int, device: str | None, reason: str) -> Trial:
        """It was to stop, but has no model to show: it never began, or its worker was killed."""
        text = f"{_TIMED_OUT} It did not stop when asked, so its worker was killed."
        error = text if reason == "timeout" else None
        return self._commit(index, status="stopped", device=device, error=error, stop_reason=reason)

    def lost(self, index: int, device: str | None, error: BaseException) -> Trial:
        self._errors[index] = lambda: error
        text = "".join(traceback.format_exception(error))
        return self._commit(index, status="failed", device=device, error=text)

    def results(self) -> Results:
        """Raises the first trial's error if all have failed."""
        if len(self._errors) == len(self.plan):
            raise self._errors[0]()
        return self._results_of(self.trials[index] for index in range(len(self.plan)))

    def _results_of(self, trials: Iterable[Trial]) -> Results:
        return Results(trials, self._run.path, self._run.monitor, self._run.mode)

    def _commit(self, index: int, saved: SavedModel | None = None, **outcome: Any) -> Trial:
        planned, folder = self.plan[index], self._run.folder(index)
        self._checkpoints.pop(index, None)
        kept = self._models.pop(index, None)
        saved = saved or kept
        outcome.setdefault("history", history_of(self._logs.pop(index, [])))
        if saved is not None:
            outcome["model_path"] = folder / saved.file_name
            outcome["_loader"] = saved.skeleton and model_loading.loader_from(
                saved.skeleton, saved.structure
            )
        trial = Trial(
            name=planned.spec.name,
            params=planned.params,
            seed=planned.spec.seed,
            repeat=planned.spec.repeat,
            fold=planned.spec.fold,
            point=planned.point,
            schedule=self.schedules.get(index),
            directory=folder,
            **outcome,
        )
        if not self._archive.commit(index, trial, saved):  # The file is the earlier call's.
            trial = dataclasses.replace(trial, model_path=None, _loader=None)
        self.trials[index] = trial
        self._keep_only_the_best([index])
        return self.trials[index]

    def _adopt(self, index: int) -> None:
        planned = self.plan[index]
        # `replan` may have changed the parameters that the archive knows.
        trial = dataclasses.replace(self._archive.adopt(index), params=planned.params)
        notes = self._archive.entries[index].notes
        building = self._arrays, notes.get("structure")
        if trial.model_path and notes["needs_code"]:
            loader = model_loading.loader_for(planned, trial, *building)
            trial = dataclasses.replace(trial, _loader=loader)
        if trial.model_path and planned.spec.is_in_place:
            first = planned.spec.options["initial_epoch"]
            self._expect_back(index, model_loading.hand_back_for(trial, first, *building))
        self.trials[index] = trial

    def _expect_back(self, index: int, hand_back: Callable[[Any], None]) -> None:
        self.hand_backs[index] = functools.partial(self._hand_back, hand_back)

    def _hand_back(self, hand_back: Callable[[Any], None], model: Any) -> None:
        hand_back(model)
        self._archive.origins.note_change_of(model)

    def _lacking_their_models(self, numbers: Iterable[int]) -> list[int]:
        """Return the kept trials whose models this call needs, and `keep_best` has removed."""
        lacking = {n for n in numbers if n in self.trials and not self.trials[n].model_path}
        if not lacking or self._archive.holds:
            return []
        done = {trial: n for n, trial in self.trials.items() if trial.status == "completed"}
        in_order = [done[trial] for trial in self._results_of(done)._in_order()]
        return sorted(lacking & self._staying(in_order))

    def _staying(self, in_order: Sequence[int]) -> set[int]:
        """Return those of these trials, the best first, that are to have their models."""
        # A later call can give a compiled model its weights only from the file of its best trial.
        in_place = [n for n in in_order if self.plan[n].spec.is_in_place]
        best_of_each = {id(self.plan[n].model): n for n in reversed(in_place)}
        return {*in_order[: self._keep_best], *best_of_each.values()}

    def _keep_only_the_best(self, ended: Sequence[int]) -> None:
        """A trial's rank depends on its point's other repeats and folds, so it waits for them."""
        if self._keep_best is None:
            return
        for point in (self.plan[index].point for index in ended):
            if all(index in self.trials for index in self._points[point]):
                self._leaders.add(point)
        numbers = sorted(n for point in self._leaders for n in self._points[point])
        contenders = {self.trials[n]: n for n in numbers if n in self.trials}
        in_order = self._results_of(contenders)._in_order()
        with_models = [contenders[trial] for trial in in_order if trial.model_path]
        staying = self._staying(with_models)
        for index in set(with_models) - staying:
            self._remove_model(index)
        self._leaders = {self.plan[index].point for index in staying}

    def _remove_model(self, index: int) -> None:
        trial = self.trials[index]
        assert trial.model_path is not None
        self.trials[index] = dataclasses.replace(trial, model_path=None, _loader=None)
        self._run.commit(self.trials[index])
        files.remove(trial.model_path)
        if trial.status == "completed":  # Others may yet go on.
            self._archive.forget(index)
