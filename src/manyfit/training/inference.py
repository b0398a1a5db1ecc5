"""`Results.evaluate` and `Results.predict`: all models in parallel, on one copy of the data."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from manyfit.devices import Devices, plan
from manyfit.pool import Pool
from manyfit.runs import Trial
from manyfit.training import inputs
from manyfit.training.arguments import check_pool
from manyfit.training.kinds import Kind, kind_of
from manyfit.training.options import whole_number
from manyfit.training.worker.applying import Request, apply, apply_in_worker
from manyfit.workers.inheritance import keras_backend


def evaluate(
    trials: Sequence[Trial], x: Any, y: Any, *, sample_weight: Any, **options: Any
) -> list[dict[str, Any] | None]:
    """What `Model.evaluate(..., return_dict=True)` gives for each trial; None without a model."""
    return _for_each(
        trials, "evaluate", {"x": x, "y": y, "sample_weight": sample_weight}, **options
    )


def predict(trials: Sequence[Trial], x: Any, **options: Any) -> list[Any]:
    """What `Model.predict` gives for each trial; None without a model."""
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
    given = {"custom_objects": custom_objects, "safe_mode": safe_mode}
    request = Request(
        method,
        _part_of(method, data),
        None if batch_size is None else whole_number("batch_size", batch_size, 1),
        None if steps is None else whole_number("steps", steps, 1),
        {name: value for name, value in given.items() if value is not None},
    )
    with_model = {n: trial for n, trial in enumerate(trials) if trial.model_path is not None}
    if not with_model:
        raise ValueError(f"None of the {len(trials)} trials has a saved model to {method} with.")
    outcomes: list[Any] = [None] * len(trials)
    if processes == 0 and pool is None:
        for n, trial in with_model.items():
            outcomes[n] = apply(request, trial)
        return outcomes

    errors: dict[int, Exception] = {}
    with _workers(pool, processes, devices, per_gpu, len(with_model)) as workers:
        is_remote = any(placement.is_remote for placement in workers._placements)
        packed = (_for_the_journey(trial, is_remote) for trial in with_model.values())
        task: Callable[[Any], Any] = functools.partial(apply_in_worker, request)
        answers = workers.imap(task, packed)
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


def _part_of(method: str, data: Mapping[str, Any]) -> inputs.Part:
    if data["x"] is None:
        raise ValueError(f"`x` is None. Pass the data, as to `keras.Model.{method}`.")
    if kind_of(data["x"]) is Kind.GENERATOR:
        raise TypeError("`x` is a generator, which the first model would use up. Pass arrays.")
    normal = {name: inputs.normalize(name, value) for name, value in data.items()}
    whole = {**normal, "rows": None, "validation_data": None}
    part, _ = inputs.split(whole, {"class_weight": None, "validation_split": 0.0})
    return dataclasses.replace(part, y=None) if method == "predict" else part


@contextlib.contextmanager
def _workers(
    pool: Pool | None, processes: int | None, devices: Devices, per_gpu: int, models: int
) -> Iterator[Pool]:
    check_pool(pool)
    if pool is None:
        with Pool._on(
            plan(processes, devices, per_gpu, at_most=models, backend=keras_backend())
        ) as own:
            yield own
    elif processes is not None or devices is not None or per_gpu != 1:
        raise ValueError("Pass `processes`, `devices` and `per_gpu` to the `Pool`, not beside it.")
    else:
        yield pool


def _for_the_journey(trial: Trial, with_file: bool) -> tuple[Trial, bytes | None]:
    """Only what `load_model` needs: parameters may be large, or unable to travel."""
    content = None
    if with_file and trial.model_path is not None:
        with contextlib.suppress(OSError):  # Then `load_model` says so, for this trial alone.
            content = trial.model_path.read_bytes()
    return dataclasses.replace(trial, params={}, history={}, schedule=None), content
