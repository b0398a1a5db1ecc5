"""A run that is under way: its workers, its data and its directory.

`fit` gives it all points at once and waits. A search adds points as it learns. A population holds
its trials, and advances them bit by bit.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from manyfit import cluster
from manyfit.data.board import Board
from manyfit.decoding.classes import class_names_in, require_same_classes
from manyfit.display import watching
from manyfit.runs import Results, RunDirectory, journal, logs, progress
from manyfit.scheduler import events
from manyfit.serialization import one_submission
from manyfit.training.batches.pipeline import DatasetClient, pipelines_for
from manyfit.training.pruning.pruner import Pruner
from manyfit.training.pruning.registry import pruner_for
from manyfit.training.resume.generations import GenerationStore
from manyfit.training.resume.run_store import RunStore
from manyfit.training.run import in_place
from manyfit.training.run.coordinator import Coordinator
from manyfit.training.run.executor_setup import scheduler_for, start_executor
from manyfit.training.run.held_trials import HeldCoordinator
from manyfit.training.run.trial_table import TrialTable
from manyfit.training.spec import inputs, kinds, limits
from manyfit.training.spec.arguments import Arguments
from manyfit.training.spec.member_commands import MemberCommand
from manyfit.training.spec.messages import Job
from manyfit.training.spec.options import options_at
from manyfit.training.spec.order import architecture_of, longest_first
from manyfit.training.spec.plan import PlannedTrial, Planner, named_models, trials_in
from manyfit.training.trainer.shared_state import shared_places_of


class Run:
    """Trains within its `with` block. Its trials are numbered in the order in which they come.

    Args:
        points: The points that the run begins with.
        expected: The points that there will be in all, if more are to come.
        is_a_guess: Whether `expected` is only good for choosing the number of workers.
        holds: Up to so many trials stay in each worker, and train only when told to `advance`.
        pruner: One to use in place of what `arguments` ask for.
    """

    def __init__(
        self,
        arguments: Arguments,
        points: Sequence[dict[str, Any]],
        *,
        expected: int | None = None,
        is_a_guess: bool = False,
        holds: int = 0,
        pruner: Pruner | None = None,
    ) -> None:
        cluster.rendezvous(arguments.cluster)
        self._arguments, self._first_points, self._holds = arguments, points, holds
        self._has_all_points = expected is None and not holds
        self._coordinator_type = HeldCoordinator if holds else Coordinator
        self._store_type = GenerationStore if holds else RunStore
        self._models = named_models(arguments.models)
        in_place.check_are_independent(self._models)
        self._pruner = pruner or pruner_for(arguments.pruner)
        by_scores = pruner, holds, arguments.pruner, arguments.keep_best
        self._decides_by_scores = any(by_scores) or arguments.restore_best_weights
        require_same_classes(arguments.y, arguments.validation_data)
        self._data = inputs.prepare(
            arguments.options,
            arguments.folds,
            x=arguments.x,
            y=arguments.y,
            sample_weight=arguments.sample_weight,
            validation_data=arguments.validation_data,
            rows=arguments.rows,
        )
        arguments.folds = self._data.folds or arguments.folds  # A splitter has been asked by now.
        self._folds = arguments.folds and arguments.folds.count
        trials_at_a_point = len(self._models) * arguments.repeats * (self._folds or 1)
        self._count = (expected or len(points)) * trials_at_a_point
        self._count_to_show = 1 if is_a_guess else self._count
        # Points to come cost nothing yet, and a `time_budget` may end the run long before them.
        planned = len(points) * trials_at_a_point
        limits.check_count(planned, "With all its models, points, repeats and folds, the call")

    def __enter__(self) -> Run:
        with contextlib.ExitStack() as stack:
            self._begin(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        del self._coordinator  # It refers back to this run, which would keep the data in memory.
        self._stack.__exit__(*exc_info)

    def add(self, points: Sequence[dict[str, Any]]) -> range:
        """Add the trials at more points, and return their numbers."""
        with one_submission():
            return self._schedule(self.planner.plan(points))

    def wait(self, until: Callable[[], bool] | None = None) -> None:
        """Let the trials train: to their ends, or until something is true."""
        self._coordinator.run(lambda: self.scheduler.is_done or bool(until and until()))

    def send(self, trial: int, command: MemberCommand) -> Future[Any]:
        """Have a held trial carry out a command, first thing in its next `advance`."""
        assert isinstance(self._coordinator, HeldCoordinator)
        return self._coordinator.commands[trial].add(self.executor.serialize(command))

    def advance(self, goals: Mapping[int, int | None]) -> None:
        """Take held trials to an epoch each, which may be behind it; with None to its end."""
        self._coordinator.tell(events.Wanted(goals))
        self.wait(lambda: not any(map(self.scheduler.is_due, goals)))

    def hold(self, trials: int) -> None:
        """Let up to so many held trials stay in each worker from now on."""
        self._coordinator.tell(events.CapacityRaised(self._capacity_for(trials)))

    def set_aside(self, trials: Iterable[int]) -> None:
        """Have these held trials built anew when they go on, from their records by then."""
        for trial in trials:
            self._coordinator.tell(events.Outdated(trial))

    def results(self) -> Results:
        """Return the results once all trials have ended, and update models trained in place."""
        results = self.trial_table.results()
        in_place.update_models(self.trial_table, results, self._store.origins)
        return results

    def _begin(self, stack: contextlib.ExitStack) -> None:
        given, count = self._arguments, self._count
        arrays, others = self._data.arrays, self._data.others
        per_point = [options_at(point, given.options) for point in self._first_points or [{}]]
        fractions = [options["validation_split"] for options in per_point]
        if doubt := inputs.split_warning(arrays, fractions):
            warnings.warn(doubt, stacklevel=4)
        monitor = _monitor_of(given, fractions)

        # Workers import Keras while the data is shared.
        executor = self.executor = stack.enter_context(start_executor(count, given))
        served = stack.enter_context(pipelines_for(others, given.callbacks, per_point, count))
        piped = {name: value for name, value in others.items() if served[name] is not value}
        self._pipelines: list[DatasetClient] = [served[name] for name in piped]
        board = stack.enter_context(Board.put_up())
        with one_submission():
            self.planner = Planner(
                self._models,
                given.repeats,
                self._folds,
                arguments={**served, "callbacks": given.callbacks, "after": given.after},
                options=given.options,
                names_model=len(self._models) > 1 or isinstance(given.models, Mapping),
                has_hosts=any(where.host is not None for where in executor.placements),
                serialize=executor.serialize,
            )
            plan = self.planner.plan(self._first_points)
            _check_batch_sizes(plan, others.get("x"))
            job = Job(
                data=executor.serialize_data(dataclasses.replace(self._data, others={})),
                monitor=monitor,
                requires_monitor=given.monitor is not None or self._decides_by_scores,
                mode=given.mode,
                restore_best_weights=given.restore_best_weights,
                engine=given.engine,
                split=given.split,
                has_many_trials=count > 1,
                holds_trials=self._coordinator_type.holds_trials,
                tuning=dataclasses.replace(given.tuning, board=board),
                shared_places=shared_places_of(given.callbacks, arrays | piped),
            )
        _check_trials_among_params(plan, given.directory if given.overwrite else None)
        claim = RunDirectory.claim(given.directory, monitor, overwrite=given.overwrite)
        self.directory = stack.enter_context(claim)
        store = stack.enter_context(self._store_type.of(self.directory, given, self._data))
        self._store = store
        self.trial_table = TrialTable(
            self.directory, store, arrays, given.keep_best, class_names_in(given.x, given.y)
        )
        job = dataclasses.replace(job, logs=self._watch_from_now(stack), received=store.received)
        self.scheduler = scheduler_for(executor, given, self._capacity_for(self._holds))
        self._coordinator = self._coordinator_type(
            job, self.scheduler, executor, self.trial_table, self._pruner, self._watch
        )
        self._schedule(plan)

    def _watch_from_now(self, stack: contextlib.ExitStack) -> str:
        """Start the journal, the logs and the display, and return the workers' key to the logs."""
        verbose, run = self._arguments.verbose, self.directory
        self._write_journal = stack.enter_context(journal.recording(run.path))
        key = stack.enter_context(logs.capturing(run.path, run.folder, tells=verbose != 0))
        display = watching(
            verbose,
            self._count_to_show,
            run.path,
            may_redraw=self._arguments.processes != 0,
            ranking=run,
            placements=self.executor.placements,
        )
        self._show = stack.enter_context(display)
        return key

    def _capacity_for(self, trials: int) -> int:
        """Cap the trials in a worker at its share, however late the other workers start."""
        return max(1, min(trials, math.ceil(self._count / len(self.executor.placements))))

    def _schedule(self, plan: Sequence[PlannedTrial]) -> range:
        numbers = self.trial_table.add(plan)
        kept = self.trial_table.results_among(numbers)
        due = {n: self.trial_table[n].planned for n in numbers if n not in kept}
        for pipeline in self._pipelines if kept else ():
            pipeline.excuse(len(kept))
        for n, trial in kept.items():
            self._pruner.on_kept(self.trial_table[n].planned, trial, self.directory.monitor)
        epochs = {p.spec.name: 0 if self._holds else p.spec.options["epochs"] for p in due.values()}
        self._watch(progress.TrialsAdded(epochs, list(kept.values())))
        # With a pruner or a budget, the order decides which trials get to train.
        order_is_free = self._arguments.pruner is None and self._arguments.time_budget is None
        if order_is_free and self._has_all_points and 1 < len(self.executor.placements) < len(due):
            due = longest_first(due)
        self._coordinator.add({n: architecture_of(planned) for n, planned in due.items()})
        return numbers

    def _watch(self, event: progress.Progress) -> None:
        self._write_journal(event)
        self._show(event)


def _check_batch_sizes(plan: Sequence[PlannedTrial], x: Any) -> None:
    """Refuse trials that would differ in `batch_size` only by their names."""
    if kinds.kind_of(x) in (None, kinds.Kind.TORCH_ROWS, kinds.Kind.TORCH_STREAM):
        return
    is_taken = any("batch_size" in names for each in plan for names in each.spec.takes.values())
    if len({each.spec.options["batch_size"] for each in plan}) > 1 and not is_taken:
        raise ValueError(
            "`x` makes its own batches, so the parameter `batch_size` would not change them. Pass "
            "a function instead, as in `x=lambda batch_size: dataset_of(batch_size)`."
        )


def _check_trials_among_params(plan: Sequence[PlannedTrial], to_overwrite: Any) -> None:
    run = to_overwrite and Path(to_overwrite).expanduser().resolve()
    values = {id(value): value for planned in plan for value in planned.params.values()}
    for trial in (trial for value in values.values() for trial in trials_in(value)):
        trial._check_is_still_there()
        if trial._run.resolve() == run:
            raise ValueError(
                f"`overwrite` would remove the model of trial {trial.name}, which is among the "
                "`params`. Pass another `directory`."
            )


def _monitor_of(given: Arguments, fractions: Sequence[float]) -> str:
    validates = given.validation_data is not None or given.folds is not None or all(fractions)
    if given.monitor is None:
        return "val_loss" if validates else "loss"
    may_be_added = given.callbacks is not None or given.after is not None
    if given.monitor.startswith("val_") and not (validates or may_be_added):
        raise ValueError(
            f"monitor={given.monitor!r} needs validation. "
            "Pass `validation_data` or `validation_split`."
        )
    return given.monitor
