"""`Results.evaluate` and `Results.predict`: all models in parallel, on one copy of the data."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from manyfit.devices import Devices, plan
from manyfit.pool import Pool, PoolSlots, pool_on
from manyfit.runs import Trial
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
    apply,
    apply_in_worker,
)


def evaluate(
    trials: Sequence[Trial], x: Any, y: Any, *, sample_weight: Any, **options: Any
) -> list[dict[str, Any] | None]:
    """Return each trial's `Model.evaluate(..., return_dict=True)`, or None without a model."""
    return _for_each(
        trials, "evaluate", {"x": x, "y": y, "sample_weight": sample_weight}, **options
    )


def predict(trials: Sequence[Trial], x: Any, **options: Any) -> list[Any]:
    """Return each trial's `Model.predict`, or None for a trial without a model."""
    return _for_each(trials, "predict", {"x": x, "y": None, "sample_weight": None}, **options)


def _for_each(
    trials: Sequence[Trial],
    method: Literal["evaluate", "predict"],
    data: Mapping[str, Any],
    *,
    batch_size: int | None,
    steps: int | None,
    verbose: object,  # As in Keras, for calls that are carried over. There is nothing to show.
    custom_objects: Mapping[str, Any] | None,
    safe_mode: bool | None,
    pool: Pool | None,
    processes: int | None,
    devices: Devices,
    per_gpu: int,
) -> list[Any]:
    with_model = {n: trial for n, trial in enumerate(trials) if trial.model_path is not None}
    given = {"custom_objects": custom_objects, "safe_mode": safe_mode}
    load_options = {name: value for name, value in given.items() if value is not None}
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    steps = None if steps is None else whole_number("steps", steps, 1)
    checked = _checked(method, data, next(iter(with_model.values()), None))
    if not with_model:
        raise ValueError(f"None of the {len(trials)} trials has a saved model to {method} with.")
    tasks = [_task_for(trial, checked.others) for trial in with_model.values()]
    options = [{"batch_size": batch_size, "steps": steps}]

    outcomes: list[Any] = [None] * len(trials)
    errors: dict[int, Exception] = {}
    with contextlib.ExitStack() as stack:
        is_inline = processes == 0 and pool is None
        if not is_inline:
            workers = stack.enter_context(_workers(pool, processes, devices, per_gpu, len(tasks)))
        others = stack.enter_context(
            pipelines_for(checked.others, None, options, len(tasks), steps={"x": "steps"})
        )
        shared = dataclasses.replace(checked, others=others)
        request = InferenceRequest(method, shared, batch_size, steps, load_options)
        if is_inline:
            for n, task in zip(with_model, tasks, strict=True):
                outcomes[n] = apply(request, task)
            return outcomes
        is_remote = any(placement.is_remote for placement in PoolSlots(workers).placements)
        sent = map(_with_file, tasks) if is_remote else tasks
        answers = workers.imap(functools.partial(apply_in_worker, request), sent)
        for n in with_model:
            try:
                outcomes[n] = next(answers)
            except Exception as error:
                errors[n] = error
    if errors:
        n, first = next(iter(errors.items()))
        if len(errors) == len(with_model):
            raise first
        warnings.warn(
            f"`{method}` failed for {len(errors)} of {len(with_model)} models, which get None. "
            f"The first was {trials[n].name}:\n{type(first).__name__}: {first}",
            RuntimeWarning,
            stacklevel=4,
        )
    return outcomes


def _checked(method: str, given: Mapping[str, Any], first: Trial | None) -> inputs.Data:
    """Check the data, and give it the first trial's order of columns, which most trials share."""
    if given["x"] is None:
        raise ValueError(f"`x` is None. Pass the data, as to `keras.Model.{method}`.")
    data = inputs.prepare(inputs.UNDIVIDED, **given, rows=None, validation_data=None)
    if first is None or data.others:
        return data
    own, wanted = inputs.trained_on(data.columns), first._attachment("columns") or {}
    (x, y), columns = reordered((data.arrays["x"], data.arrays["y"]), own, wanted)
    arrays = {**data.arrays, "x": x, "y": y}
    return dataclasses.replace(data, arrays=arrays, columns={"x": columns, "y": {}})


def _task_for(trial: Trial, others: Mapping[str, Any]) -> InferenceTask:
    """Return a trial's task without its parameters, which may be large or unable to travel."""
    arguments = {
        name: arguments_for(f"`{name}`", value, trial.params, trial.fold)
        for name, value in others.items()
        if callable(value) and not kind_of(value)
    }
    bare = dataclasses.replace(trial, params={}, history={}, schedule=None)
    return InferenceTask(bare, trial._attachment("columns") or {}, arguments)


@contextlib.contextmanager
def _workers(
    pool: Pool | None, processes: int | None, devices: Devices, per_gpu: int, models: int
) -> Iterator[Pool]:
    check_pool(pool)
    if pool is None:
        placements = plan(processes, devices, per_gpu, at_most=models, backend=keras_backend())
        with pool_on(placements) as own:
            yield own
    elif processes is not None or devices is not None or per_gpu != 1:
        raise ValueError("Pass `processes`, `devices` and `per_gpu` to the `Pool`, not beside it.")
    else:
        yield pool


def _with_file(task: InferenceTask) -> InferenceTask:
    assert task.trial.model_path is not None
    try:
        return dataclasses.replace(task, model_file=task.trial.model_path.read_bytes())
    except OSError:  # Then `load_model` says so, for this trial alone.
        return task
