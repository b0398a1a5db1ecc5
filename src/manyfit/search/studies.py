"""`manyfit.optimize`: an Optuna study chooses the points, and hears how they did."""

from __future__ import annotations

import math
import statistics
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from manyfit.runs import Results, Trial
from manyfit.runs.direction import mode_by_name
from manyfit.runs.ranking import can_rank, has_diverged
from manyfit.search.asking import keep_busy
from manyfit.serialization.failure import without_our_frames
from manyfit.training.pruning.pruner import NoPruning
from manyfit.training.run.fit import arguments_of, warn_of_failures
from manyfit.training.run.run import Run
from manyfit.training.spec.arguments import Arguments
from manyfit.training.spec.errors import SkipTrial
from manyfit.training.spec.limits import check_points
from manyfit.training.spec.messages import EpochLogged
from manyfit.training.spec.options import whole_number
from manyfit.training.spec.plan import PlannedTrial, is_model


def optimize(
    study: Any,
    build: Callable[..., Any],
    x: Any = None,
    y: Any = None,
    *,
    params: Callable[[Any], Mapping[str, Any]],
    n_trials: int,
    monitor: str | Sequence[str] | None = None,
    **arguments: Any,
) -> Results:
    """Train the points that an Optuna study asks for, several at a time, on warm workers.

    Args:
        study: Its directions say whether a metric is to be low or high. With one objective, its
            pruner hears every epoch, unless `pruner` is passed.
        build: Returns a compiled model, as for `fit`.
        params: Takes an `optuna.Trial` and returns a point, from the trial's `suggest_` methods.
        n_trials: How often the study is asked.
        monitor: The metric for each of the study's objectives. The first ranks the `Results`.
        **arguments: Any other of `fit`. With `folds` or `repeats` the study is told the mean.
    """
    try:
        _check(study, build, params)
        objectives = _objectives(study, monitor, arguments.pop("mode", "auto"))
        given = arguments_of(build, x, y, monitor=objectives[0], mode=_modes(study)[0], **arguments)
        results = _run(study, params, whole_number("n_trials", n_trials, 1), objectives, given)
    except Exception as error:
        raise without_our_frames(error)  # noqa: B904  It is the same error.
    warn_of_failures(results)
    return results


def _run(
    study: Any,
    params: Callable[[Any], Mapping[str, Any]],
    n_trials: int,
    objectives: Sequence[str | None],
    given: Arguments,
) -> Results:
    search = _Search(study, params, n_trials, objectives)
    pruner = search if given.pruner is None and len(objectives) == 1 else None
    try:
        first = search.ask()
        if first is None:
            raise ValueError(f"`params` skipped all {n_trials} points, so none is left to train.")
        with Run(given, [first], expected=n_trials, pruner=pruner) as run:
            search.link(run, range(len(run.trial_table)))
            keep_busy(run, search)
    finally:
        search.fail_running()
    return run.results()


@dataclass(eq=False)
class _StudyTrial:
    """An `optuna.Trial` that has been asked for, and whose outcome the study has not been told."""

    trial: Any
    #: Its folds and repeats in the run, and the name that they have in common.
    numbers: range = range(0)
    point: str | None = None
    last_report: int = -1
    pruned_at: int | None = None


class _Search(NoPruning):
    """Asks a study for points, tells it their outcomes, and acts as its pruner.

    It ignores the trials of earlier calls, since the study has its own memory.
    """

    def __init__(
        self,
        study: Any,
        params: Callable[[Any], Mapping[str, Any]],
        n_trials: int,
        objectives: Sequence[str | None],
    ) -> None:
        import optuna

        self._study, self._params, self._objectives = study, params, objectives
        self._left = n_trials
        self._states, self._skips = optuna.trial.TrialState, (SkipTrial, optuna.TrialPruned)
        self._running: list[_StudyTrial] = []

    @property
    def numbers(self) -> list[int]:
        """The run's trials at the points whose outcomes the study is waiting for."""
        return [number for asked in self._running for number in asked.numbers]

    def ask(self) -> dict[str, Any] | None:
        """Return the next point, or None once the study has been asked often enough."""
        while self._left > 0:
            self._left -= 1
            self._running.append(asked := _StudyTrial(self._study.ask()))
            try:
                point = self._params(asked.trial)
            except self._skips:
                self._close(asked, self._states.PRUNED)
                continue
            if not isinstance(point, Mapping):
                raise TypeError(f"`params` must return a dict, not {point!r}. {_EXAMPLE}")
            check_points([point])
            return dict(point)
        return None

    def link(self, run: Run, numbers: range) -> None:
        """Link the point that was asked for last with its trials in the run."""
        asked, plan = self._running[-1], [run.trial_table[n].planned for n in numbers]
        asked.numbers, asked.point = numbers, plan[0].point
        asked.trial.set_user_attr("manyfit_names", [planned.spec.name for planned in plan])

    def learn(self, run: Run) -> None:
        """Tell the study of each point whose trials have all ended."""
        ended = run.trial_table.results_among(self.numbers)
        for asked in [a for a in self._running if all(n in ended for n in a.numbers)]:
            trials = [ended[number] for number in asked.numbers]
            reasons = {(trial.stop_reason or "").partition(":")[0] for trial in trials}
            if all(trial.status == "completed" and can_rank(trial) for trial in trials):
                values = [_mean(trials, name, n) for n, name in enumerate(self._objectives)]
                if any(map(math.isnan, values)):  # Which `tell` would refuse.
                    self._fail(asked, f"An objective is NaN: {values}.")
                else:
                    self._close(asked, self._states.COMPLETE, values)
            elif reasons & {"pruned", "skipped"} and not any(trial.error for trial in trials):
                self._close(asked, self._states.PRUNED)
            else:
                causes = (trial.error or trial.stop_reason for trial in trials)
                self._fail(asked, next(filter(None, causes), "It diverged."))

    def fail_running(self) -> None:
        while self._running:
            self._close(self._running[-1], self._states.FAIL)

    def rungs(self, planned: PlannedTrial) -> Container[int]:
        return range(planned.spec.options["epochs"])

    def on_epoch(self, planned: PlannedTrial, logged: EpochLogged) -> None:
        asked = self._asked_for(planned)
        is_news = _is_reported_to_study(planned) and logged.epoch > asked.last_report
        if is_news and logged.score is not None and asked.pruned_at is None:
            score = math.nan if has_diverged(logged.logs) else logged.score
            asked.trial.report(score, logged.epoch)
            asked.last_report = logged.epoch

    def goes_on(self, planned: PlannedTrial, logged: EpochLogged) -> bool:
        asked = self._asked_for(planned)
        is_news = _is_reported_to_study(planned) and logged.epoch == asked.last_report
        if is_news and asked.pruned_at is None and asked.trial.should_prune():
            asked.pruned_at = logged.epoch
        return asked.pruned_at is None or logged.epoch < asked.pruned_at

    def _asked_for(self, planned: PlannedTrial) -> _StudyTrial:
        return next(asked for asked in self._running if asked.point == planned.point)

    def _fail(self, asked: _StudyTrial, cause: str) -> None:
        asked.trial.set_user_attr("manyfit_error", cause)
        self._close(asked, self._states.FAIL)

    def _close(self, asked: _StudyTrial, state: Any, values: list[float] | None = None) -> None:
        try:
            self._study.tell(asked.trial, values, state, skip_if_finished=True)
        except RuntimeError as error:
            # How a sampler that has run out of points ends a study. The trial has been told.
            if "Study.stop" not in str(error):
                raise
            self._left = 0
        self._running.remove(asked)


_EXAMPLE = 'Write `params=lambda trial: {"lr": trial.suggest_float("lr", 1e-4, 1e-1, log=True)}`.'


def _is_reported_to_study(planned: PlannedTrial) -> bool:
    """Return whether the study hears this trial's epochs, of all those at its point.

    Optuna takes one value for a step. Always taking the same fold keeps the comparison fair.
    """
    return planned.spec.repeat == 0 and not planned.spec.fold


def _mean(trials: Sequence[Trial], name: str | None, place: int) -> float:
    values: list[Any] = [t.metrics.get(name or "") if place else t.score for t in trials]
    if not all(isinstance(value, Real) for value in values):
        numbers = [key for key, value in trials[0].metrics.items() if isinstance(value, Real)]
        raise ValueError(
            f"The objective {name!r} is no number among the metrics of {trials[0].name}. "
            f"Choose from {', '.join(numbers)}, or have `after` return it."
        )
    return statistics.fmean(values)


def _check(study: Any, build: Any, params: Any) -> None:
    if not hasattr(study, "directions"):
        raise TypeError(
            f"`optimize` takes an `optuna.create_study()` first, not a {type(study).__name__}."
        )
    if not callable(build) or is_model(build):
        raise TypeError(
            "`optimize` takes one function that returns a compiled model. To choose between "
            "several, give it a parameter that says which."
        )
    if not callable(params):
        raise TypeError(f"`params` must be a function of Optuna's trial. {_EXAMPLE}")


def _modes(study: Any) -> list[str]:
    return [direction.name[:3].lower() for direction in study.directions]


def _objectives(study: Any, monitor: str | Sequence[str] | None, mode: str) -> list[str | None]:
    names: list[str | None] = [*monitor] if isinstance(monitor, list | tuple) else [monitor]  # type: ignore[list-item]
    modes = _modes(study)
    if len(names) != len(modes):
        raise ValueError(
            f"The study has {len(modes)} objectives, so `monitor` must name as many metrics, "
            f"but it is {monitor!r}."
        )
    if mode not in ("auto", modes[0]):
        raise ValueError(f"mode={mode!r} goes against the study's direction. Leave it out.")
    if monitor is None and modes == ["max"]:
        raise ValueError(
            "The study maximizes, and the default `monitor` is a loss. Name a metric, as in "
            '`monitor="val_accuracy"`.'
        )
    for name, wanted in zip(names, modes, strict=True):
        if isinstance(name, str) and mode == "auto" and mode_by_name(name) not in (None, wanted):
            warnings.warn(
                f"The study {wanted}imizes {name!r}. If that is not meant, pass another "
                "`direction` to `optuna.create_study`.",
                stacklevel=3,
            )
    return names
