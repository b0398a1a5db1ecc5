"""Evaluates or predicts with one saved model. Keras is imported only when that is done."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from manyfit.runs import Trial
from manyfit.runs.framework import import_keras
from manyfit.training.spec import inputs
from manyfit.training.spec.columns import Columns, columns_in, reordered
from manyfit.workers import output_marks


@dataclass(frozen=True)
class InferenceRequest:
    """The part of the work that is the same for all models."""

    method: Literal["evaluate", "predict"]
    data: inputs.Data
    batch_size: int | None
    steps: int | None
    load_options: Mapping[str, Any]


@dataclass(frozen=True)
class InferenceTask:
    """The part of the work that belongs to one model."""

    trial: Trial
    #: The columns that the model was trained on.
    columns: Columns
    #: The keyword arguments for each data argument that is a function.
    arguments: Mapping[str, Mapping[str, Any]]
    #: The content of the model's file, for a host that may not see the run's directory.
    model_file: bytes | None = None


def apply_in_worker(request: InferenceRequest, task: InferenceTask) -> Any:
    with output_marks.diverting():  # To nowhere: this is the frameworks' start-up noise.
        import_keras()
    if task.model_file is None or task.trial.model_path is None:
        return apply(request, task)
    with tempfile.TemporaryDirectory(prefix="manyfit-") as folder:
        path = Path(folder, task.trial.model_path.name)
        path.write_bytes(task.model_file)
        return apply(request, replace(task, trial=replace(task.trial, model_path=path)))


def apply(request: InferenceRequest, task: InferenceTask) -> Any:
    import_keras()
    from manyfit.training.batches.from_data import batches_of
    from manyfit.training.compat.keras_api import plain

    batches = batches_of(_part_for(request, task), request.batch_size or 32, request.steps)
    predicts = request.method == "predict"
    # To predict, a loss or metric of the user's own need not be found.
    model = task.trial.load_model(**{"compile": False} if predicts else {}, **request.load_options)
    with batches.for_inference(model) as arguments, _compiling_once():
        if predicts:
            return model.predict(**arguments, steps=request.steps, verbose=0)
        return plain(model.evaluate(**arguments, steps=request.steps, verbose=0, return_dict=True))


def _compiling_once() -> contextlib.AbstractContextManager[Any]:
    if import_keras().backend.backend() != "jax":
        return contextlib.nullcontext()
    from manyfit.training.trainer.shared_compiling import sharing_programs

    return sharing_programs()


def _part_for(request: InferenceRequest, task: InferenceTask) -> inputs.Part:
    data, columns = {**request.data.arrays, **request.data.others}, dict(request.data.columns)
    for name, arguments in task.arguments.items():
        value = data[name](**arguments)
        data[name], columns[name] = inputs.normalize(name, value), columns_in(name, value)
    part, _ = inputs.split(data, inputs.UNDIVIDED)
    (x, y), _ = reordered((part.x, part.y), inputs.trained_on(columns), task.columns)
    return replace(part, x=x, y=None if request.method == "predict" else y)
