"""Runs many saved models in parallel, on one copy of the data."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from manyfit.devices import Devices, plan
from manyfit.pool import Pool, PoolSlots, pool_on
from manyfit.runs import Trial
from manyfit.runs.carrying import Carried
from manyfit.serialization.inheritance import keras_backend
from manyfit.training.batches.pipeline import pipelines_for
from manyfit.training.spec import inputs
from manyfit.training.spec.arguments import check_pool
from manyfit.training.spec.columns import reordered
from manyfit.training.spec.kinds import kind_of
from manyfit.training.spec.options import whole_number
from manyfit.training.spec.plan import arguments_for
from manyfit.training.trainer.inference import (
    InferenceRequest,
    InferenceTask,
    Method,
    apply,
    apply_in_worker,
)


@dataclass(kw_only=True)
class Options:
    """Those of `Results.predict`."""

    batch_size: int | None = None
    steps: int | None = None
    #: As in Keras, for calls that are carried over. There is nothing to show.
    verbose: object = 0
    custom_objects: Mapping[str, Any] | None = None
    safe_mode: bool | None = None
    pool: Pool | None = None
    processes: int | None = None
    devices: Devices = None
    per_gpu: int = 1

    def __post_init__(self) -> None:
        for name in ("batch_size", "steps"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, whole_number(name, value, 1))
        check_pool(self.pool)
        if self.pool is not None and (self.processes, self.devices, self.per_gpu) != (
            None,
            None,
            1,
        ):
            raise ValueError(
                "Pass `processes`, `devices` and `per_gpu` to the `Pool`, not beside it."
            )

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise TypeError(f"There is no option {unknown[0]!r}. There are: {', '.join(known)}.")
        return cls(**given)

    @property
    def for_loading(self) -> dict[str, Any]:
        given = {"custom_objects": self.custom_objects, "safe_mode": self.safe_mode}
        return {name: value for name, value in given.items() if value is not None}


def evaluate(
    trials: Sequence[Trial], x: Any, y: Any, *, sample_weight: Any, **options: Any
) -> list[dict[str, Any] | None]:
    """Return each trial's `Model.evaluate(..., return_dict=True)`, or None without a model."""
    data = checked(trials, x, y, sample_weight)
    return list(outcomes(trials, "evaluate", data, Options(**options)))


def predict(trials: Sequence[Trial], x: Any, **options: Any) -> list[Any]:
    """Return each trial's `Model.predict`, or None for a trial without a model."""
    return list(outcomes(trials, "predict", checked(trials, x), Options(**options)))


def checked(trials: Sequence[Trial], x: Any, y: Any = None, weight: Any = None) -> inputs.Data:
    """Check the data, and give it the first model's order of columns, which most share."""
    if x is None:
        raise ValueError("`x` is None. Pass the data, as to `keras.Model.predict`.")
    given = {"x": x, "y": y, "sample_weight": weight, "rows": None, "validation_data": None}
    data = inputs.prepare(inputs.UNDIVIDED, None, **given)
    first = next((trial for trial in trials if trial.model_path), None)
    if first is None or data.others:
        return data
    own, wanted = inputs.trained_on(data.columns), first._attachment("columns") or {}
    (x, y), columns = reordered((data.arrays["x"], data.arrays["y"]), own, wanted)
    arrays = {**data.arrays, "x": x, "y": y}
    return dataclasses.replace(data, arrays=arrays, columns={"x": columns, "y": {}})


def outcomes(
    trials: Sequence[Trial],
    method: Method,
    data: inputs.Data,
    options: Options,
    *,
    with_truth: bool = False,
) -> Generator[Any, None, None]:
    """Yield what each trial's model gives. That is None if it has none, or if its model raises."""
    tasks = [_task_for(trial, data.others) for trial in trials if trial.model_path]
    verb = "evaluate" if method == "evaluate" else "predict"
    if not tasks:
        raise ValueError(f"None of the {len(trials)} trials has a saved model to {verb} with.")
    errors: dict[Trial, Exception] = {}
    request = InferenceRequest(
        method, data, options.batch_size, options.steps, options.for_loading, with_truth
    )
    with _answers(tasks, request, options) as answers:
        for trial in trials:
            try:
                answer = next(answers) if trial.model_path else None
            except Exception as error:
                if options.processes == 0:
                    raise
                answer, errors[trial] = None, error
            yield answer
    if errors:
        trial, first = next(iter(errors.items()))
        if len(errors) == len(tasks):
            raise first
        warnings.warn(
            f"`{verb}` failed for {len(errors)} of {len(tasks)} models, which give nothing. "
            f"The first was {trial.name}:\n{type(first).__name__}: {first}",
            RuntimeWarning,
            stacklevel=4,
        )


@contextlib.contextmanager
def _answers(
    tasks: Sequence[InferenceTask], request: InferenceRequest, options: Options
) -> Iterator[Iterator[Any]]:
    data, sizes = request.data, {"batch_size": options.batch_size, "steps": options.steps}
    with contextlib.ExitStack() as stack:
        if (pool := options.pool) is None and options.processes != 0:
            where = options.processes, options.devices, options.per_gpu
            pool = pool_on(plan(*where, at_most=len(tasks), backend=keras_backend()))
            stack.enter_context(pool)
        others = stack.enter_context(
            pipelines_for(data.others, None, [sizes], len(tasks), steps={"x": "steps"})
        )
        request = dataclasses.replace(request, data=dataclasses.replace(data, others=others))
        if pool is None:
            yield map(functools.partial(apply, request), tasks)
            return
        is_remote = any(placement.is_remote for placement in PoolSlots(pool).placements)
        sent = map(_with_files, tasks) if is_remote else tasks
        yield pool.imap(functools.partial(apply_in_worker, request), sent)


def _task_for(trial: Trial, others: Mapping[str, Any]) -> InferenceTask:
    """Return a trial's task without its parameters, which may be large or unable to travel."""
    trial._check_is_still_there()
    arguments = {
        name: arguments_for(f"`{name}`", value, trial.params, trial.fold)
        for name, value in others.items()
        if callable(value) and not kind_of(value)
    }
    return InferenceTask(
        dataclasses.replace(trial, params={}, history={}, schedule=None), arguments
    )


def _with_files(task: InferenceTask) -> InferenceTask:
    arrives_as_a_trial: Any = Carried(task.trial)
    return dataclasses.replace(task, trial=arrives_as_a_trial)
