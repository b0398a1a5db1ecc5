"""Evaluates or predicts with one saved model. Keras is imported only when that is done."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from manyfit.runs import Trial
from manyfit.runs.framework import import_keras
from manyfit.runs.judging import Truth, with_masks
from manyfit.training.spec import inputs, nest
from manyfit.training.spec.columns import columns_in, reordered
from manyfit.training.spec.conversion import as_array
from manyfit.workers import output_marks

#: "out_of_fold" predicts the trial's validation rows.
Method = Literal["evaluate", "predict", "out_of_fold"]


@dataclass(frozen=True)
class InferenceRequest:
    """The part of the work that is the same for all models."""

    method: Method
    data: inputs.Data
    batch_size: int | None
    steps: int | None
    load_options: Mapping[str, Any]
    #: Each prediction is then a pair of the outputs and their `Truth`, as far as `x` holds it.
    with_truth: bool


@dataclass(frozen=True)
class InferenceTask:
    """The part of the work that belongs to one model."""

    trial: Trial
    #: The keyword arguments for each data argument that is a function.
    arguments: Mapping[str, Mapping[str, Any]]


def apply_in_worker(request: InferenceRequest, task: InferenceTask) -> Any:
    with output_marks.diverting():  # To nowhere: this is the frameworks' start-up noise.
        import_keras()
    return apply(request, task)


def apply(request: InferenceRequest, task: InferenceTask) -> Any:
    import_keras()
    from manyfit.training.batches.from_data import batches_of
    from manyfit.training.batches.stream import StreamBatches
    from manyfit.training.compat.keras_api import plain

    batches = batches_of(_part_for(request, task), request.batch_size or 32, request.steps)
    predicts = request.method != "evaluate"
    # To predict, a loss or metric of the user's own need not be found.
    model = task.trial.load_model(**{"compile": False} if predicts else {}, **request.load_options)
    with batches.for_inference(model) as arguments, _compiling_once():
        if request.with_truth and isinstance(batches, StreamBatches):
            return _outputs_and_truth(with_masks(model), batches)
        if request.with_truth:
            outputs, masks = with_masks(model).predict(**arguments, steps=request.steps, verbose=0)
            return outputs, Truth(None, None, masks)
        if predicts:
            return model.predict(**arguments, steps=request.steps, verbose=0)
        return plain(model.evaluate(**arguments, steps=request.steps, verbose=0, return_dict=True))


def _outputs_and_truth(model: Any, stream: Any) -> Any:
    """Take both from one pass, since a data set may give other rows in the next."""
    pairs = []
    for batch in itertools.islice(stream.batches(), stream.steps):
        x, *targets = import_keras().utils.unpack_x_y_sample_weight(batch)
        outputs, masks = model.predict_on_batch(x)
        y, sample_weight = nest.map_leaves(as_array, targets)
        pairs.append((outputs, Truth(y, sample_weight, masks)))
    return _joined(pairs)


def _joined(pairs: Sequence[tuple[Any, Truth]]) -> Any:
    """Join batches. Where each was padded to its own length, more masked padding makes them one."""
    outputs, truths = zip(*pairs, strict=True)
    y, sample_weight, masks = zip(*truths, strict=True)

    def join(batches: Sequence[Any], padding: Literal["edge", "constant"]) -> Any:
        def concatenate(*parts: Any) -> Any:
            shape = np.max([part.shape for part in parts], axis=0)
            lacks = [[(0, 0), *((0, n) for n in (shape - p.shape)[1:])] for p in parts]
            if np.any(lacks) and not all(masks[0]):
                raise ValueError(
                    "The batches of `x` differ in length, and the model's outputs have no mask. "
                    "Pad all batches to one length."
                )
            return np.concatenate([*map(functools.partial(np.pad, mode=padding), parts, lacks)])

        return nest.with_leaves(batches[0], map(concatenate, *map(nest.leaves, batches)))

    # The last value is a valid one, where zeros could make the loss NaN.
    truth = Truth(join(y, "edge"), join(sample_weight, "edge"), join(masks, "constant"))
    return join(outputs, "edge"), truth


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
    wanted = task.trial._attachment("columns") or {}
    (x, y), _ = reordered((part.x, part.y), inputs.trained_on(columns), wanted)
    rows = _validation_rows(task.trial, part) if request.method == "out_of_fold" else part.rows
    return replace(part, x=x, y=y if request.method == "evaluate" else None, rows=rows)


def _validation_rows(trial: Trial, part: inputs.Part) -> Any:
    if part.rows is None or trial._details.rows_of_x not in (None, len(part.rows)):
        given = "is no arrays" if part.rows is None else f"has {len(part.rows)} rows"
        raise ValueError(
            f"`x` {given}, but the folds divide the {trial._details.rows_of_x} rows that `fit` "
            "got. Pass the same `x`. For other rows, use `predict`."
        )
    return np.unique(trial.validation_rows)
