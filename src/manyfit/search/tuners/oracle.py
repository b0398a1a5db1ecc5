"""Asks a tuner's oracle for trials, and tells it their outcomes."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras_tuner
import numpy as np

from manyfit.runs import Trial
from manyfit.search.tuners import grids, project
from manyfit.search.tuners.hypermodels import Choice
from manyfit.training.run.run import Run
from manyfit.training.run.trial_table import TrialRecord

#: An oracle that has no `max_trials` and no known plan gets workers for so many.
_TRIALS_IF_UNKNOWN = 256


@dataclass(eq=False)
class _Asked:
    """One of the oracle's trials, whose outcome it has not been told."""

    trial: Any
    #: Its executions in the run.
    numbers: range = range(0)
    #: The hyperparameters that its code has declared, once it has.
    space: Any = None


class OracleSearch:
    """The `Search` of a `keras_tuner.Tuner`. It is asked inside `running`.

    Args:
        has_own_fit: Whether the hypermodel's own `fit` runs, which gets Hyperband's epochs itself.
    """

    def __init__(self, tuner: Any, seed: int, *, has_own_fit: bool) -> None:
        self._tuner, self._oracle, self._seed = tuner, tuner.oracle, seed
        self._is_hyperband = isinstance(tuner, keras_tuner.Hyperband)
        self._has_own_fit = has_own_fit
        self._running: list[_Asked] = []
        #: How many trials in a row have declared no hyperparameter that the oracle lacked.
        self._without_news = 0
        #: By the id of each trial that has ended in this call, its executions.
        self.trials: dict[str, list[Trial]] = {}

    @property
    def expected(self) -> tuple[int, bool]:
        """How many trials there will be, and whether that is only a guess."""
        oracle, total, is_a_guess = self._oracle, self._oracle.max_trials, False
        if self._is_hyperband and isinstance(oracle.hyperband_iterations, int):
            brackets = range(oracle._get_num_brackets())
            sizes = (oracle._get_size(each, n) for each in brackets for n in range(each + 1))
            total = oracle.hyperband_iterations * sum(sizes)
        elif grids.is_grid(oracle) or not total:
            is_known = grids.is_grid(oracle) and not self._has_own_fit
            size = grids.size_of(oracle) if is_known else _TRIALS_IF_UNKNOWN
            total, is_a_guess = min(size, total or size), True
        return max(1, total - len(oracle.end_order)), is_a_guess

    @property
    def numbers(self) -> list[int]:
        return [number for asked in self._running for number in asked.numbers]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        oracle = self._oracle
        verbose, oracle.verbose = oracle.verbose, 0
        self._requeue()
        # A tie goes to the first, and the oracle has read them in any order.
        oracle.trials = dict(sorted(oracle.trials.items(), key=lambda item: int(item[0])))
        self._tuner.on_search_begin()
        try:
            with grids.mended(oracle) if grids.is_grid(oracle) else contextlib.nullcontext():
                yield
        finally:
            oracle.verbose = verbose
            self._requeue()
            self._tuner.save()
        self._tuner.on_search_end()

    def ask(self) -> Mapping[str, Any] | None:
        """Begin slowly: a trial gets the default of each hyperparameter that is not known yet."""
        if sum(asked.space is None for asked in self._running) > self._without_news:
            return None
        oracle = self._oracle
        name = next(
            n for n in map("manyfit{}".format, itertools.count()) if n not in oracle.ongoing_trials
        )
        while True:
            self._tuner.pre_create_trial()
            trial = oracle.create_trial(name)
            if trial.status != "IDLE" or self._running:
                break
        oracle.tuner_ids.discard(name)
        if trial.status != "RUNNING":
            return None
        if grids.is_grid(oracle):
            grids.go_on_from(oracle, trial.trial_id)
        self._tuner.on_trial_begin(trial)
        self._running.append(_Asked(trial))
        return self._point_of(trial)

    def link(self, run: Run, numbers: range) -> None:
        self._running[-1].numbers = numbers

    def learn(self, run: Run) -> None:
        """Tell the oracle of failures in the order in which the trials began.

        They end sooner than the others, and the oracle gives up after a few in a row.
        """
        is_first, is_behind_a_failure = True, False
        for asked in list(self._running):
            records = [run.trial_table[number] for number in asked.numbers]
            self._learn_space(asked, records)
            has_failed = any(r.result and r.result.status != "completed" for r in records)
            is_due = is_first or not (has_failed or is_behind_a_failure)
            if is_due and all(record.has_ended for record in records):
                self._end(asked, records)
            else:
                is_first, is_behind_a_failure = False, is_behind_a_failure or has_failed

    def _point_of(self, trial: Any) -> dict[str, Any]:
        values = trial.hyperparameters.values
        choice = Choice(trial.trial_id, trial.hyperparameters.get_config())
        point: dict[str, Any] = {"trial": choice}
        if self._is_hyperband and "tuner/trial_id" in values:
            point["start"] = project.checkpoint_of(self._tuner, values["tuner/trial_id"])
        if self._is_hyperband and not self._has_own_fit:
            point |= {name: values[f"tuner/{name}"] for name in ("epochs", "initial_epoch")}
        if retries := self._oracle._run_times.get(trial.trial_id):
            point["seed"] = self._seed + retries  # The same seed would fail in the same way.
        return point

    def _learn_space(self, asked: _Asked, records: Sequence[TrialRecord]) -> None:
        own = asked.trial.hyperparameters
        spaces = (record.space for record in records if record.space is not None)
        space = next(spaces, own.get_config() if records[0].has_ended else None)
        if space is None or space is asked.space:
            return
        known = len(self._oracle.hyperparameters.space)
        declared = keras_tuner.HyperParameters.from_config(space)
        own.merge(declared, overwrite=False)
        own.values.update(declared.values)
        self._oracle.update_space(own)
        has_news = len(self._oracle.hyperparameters.space) > known
        if has_news and hasattr(self._oracle, "gpr"):  # It would be asked with longer vectors.
            self._oracle.gpr = self._oracle._make_gpr()
        if asked.space is None:
            self._without_news = self._without_news // 2 if has_news else self._without_news + 1
        asked.space = space

    def _end(self, asked: _Asked, records: Sequence[TrialRecord]) -> None:
        trial, executions = asked.trial, [record.result for record in records if record.result]
        if failed := [r for r in records if r.result and r.result.status != "completed"]:
            error = failed[0].error and failed[0].error()
            if isinstance(error, keras_tuner.errors.FatalError):
                raise error
            may_pass = error and not isinstance(error, keras_tuner.errors.FailedTrialError)
            trial.status = "INVALID" if may_pass else "FAILED"
            trial.message = next(filter(None, (e.error or e.stop_reason for e in executions)))
        else:
            project.write_checkpoint(self._tuner, trial.trial_id, executions)
            trial.metrics = type(trial.metrics)()  # An earlier try may have left a NaN there.
            self._oracle.update_trial(trial.trial_id, *_outcome_of(executions))
            trial.status = "COMPLETED"
        self._running.remove(asked)
        self.trials[trial.trial_id] = executions
        self._tuner.on_trial_end(trial)

    def _requeue(self) -> None:
        """Have the trials that a cut search has left running come first in the next."""
        oracle = self._oracle
        for trial in oracle.ongoing_trials.values():
            if trial.status == "FAILED" and trial.trial_id in oracle.end_order:
                # The oracle gave up there, and would again.
                oracle.end_order.remove(trial.trial_id)
        ids = [*oracle._retry_queue, *(t.trial_id for t in oracle.ongoing_trials.values())]
        # The oracle saves a trial's end before it takes it off those that are running.
        oracle._retry_queue = sorted(set(ids) - set(oracle.end_order), reverse=True)
        oracle.ongoing_trials.clear()


def _outcome_of(executions: Sequence[Trial]) -> tuple[dict[str, float], int]:
    """Return the mean of the executions' metrics at their best epochs, and that of those epochs."""
    names = [name for name, value in executions[0].metrics.items() if not isinstance(value, dict)]
    means = {name: float(np.mean([each.metrics[name] for each in executions])) for name in names}
    steps = (e.best_epoch - e._details.first_epoch - 1 if e.best_epoch else 0 for e in executions)
    return means, int(statistics.mean(steps))
