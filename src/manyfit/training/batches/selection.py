"""From the data arguments of a trial to what its engine reads."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from manyfit.training.batches.arrays import ArrayBatches, batch_size_for
from manyfit.training.batches.pipeline import DatasetClient, PassRequest
from manyfit.training.batches.stream import Stream
from manyfit.training.compat.keras_api import BACKEND, IS_KERAS_2, keras
from manyfit.training.spec import inputs, nest
from manyfit.training.spec.folds import Folds
from manyfit.training.spec.kinds import Kind, kind_of
from manyfit.training.spec.trial import TrialSpec

#: In a `Part`, `x` is a `Stream` or whatever Keras itself makes batches of.
Source = ArrayBatches | inputs.Part


def parts_of(
    data: Mapping[str, Any], spec: TrialSpec, folds: Folds | None
) -> tuple[inputs.Part, inputs.Part | None]:
    """Divide the data into the trial's training and validation parts."""
    fold = None if folds is None or spec.fold is None else (folds, spec.fold)
    return inputs.split(data, {**spec.options, "seed": spec.order_seed}, fold)


def foreseen_parts(
    known: Mapping[str, Any], spec: TrialSpec, folds: Folds | None
) -> tuple[inputs.Part | None, inputs.Part | None]:
    """Return parts with the rows that the trial will have, as far as the `known` data tells.

    The trial's functions have yet to bring the rest, and may ask for the rows to do so.
    """
    x = known.get("x", known.get("y"))
    if x is None and folds and folds.splits:
        x = np.empty((1 + max(side.max() for split in folds.splits for side in split), 0))
    needs = {"rows", *["x"] * bool(folds and folds.reads_x), *["y"] * bool(folds and folds.reads_y)}
    if spec.options["validation_split"]:
        needs.add("validation_data")
    if x is None or not known.keys() >= needs:
        return None, None
    try:
        return parts_of({**dict.fromkeys(inputs.DATA_ARGUMENTS), **known, "x": x}, spec, folds)
    except ValueError:  # It comes again, with the whole data.
        return None, None


def feeds_of(
    data: Mapping[str, Any], train: inputs.Part, validation: inputs.Part | None, spec: TrialSpec
) -> tuple[Source, Source | None]:
    """Return what the engines read for the training and the validation part of the data."""
    options = spec.options
    is_news = spec.takes.keys() & {"y", "rows"}  # Else the caller has seen it all.
    if is_news and (doubt := inputs.doubt_about_split(data, [options["validation_split"]])):
        warnings.warn(doubt, stacklevel=1)
    if options["epochs"] - options["initial_epoch"] > 1:
        _check_lasts("x", train, "steps_per_epoch", options)
        _check_lasts("validation_data", validation, "validation_steps", options)
    training = source_of(
        train,
        options["batch_size"],
        options["steps_per_epoch"],
        shuffle=options["shuffle"],
        seed=spec.order_seed,
        first_epoch=options["initial_epoch"],
        class_weight=options["class_weight"],
    )
    size = options["validation_batch_size"] or options["batch_size"]
    return training, validation and source_of(validation, size, options["validation_steps"])


def in_whole_executions(data: Source, model: Any) -> Source:
    """Keras 3 rounds `steps_per_epoch` up to a multiple of `steps_per_execution`."""
    if IS_KERAS_2 or not (isinstance(data, ArrayBatches) and data.steps):
        return data
    return replace(data, steps=data.steps + -data.steps % model.steps_per_execution)


def batches_in(data: Source) -> int | None:
    if isinstance(data, ArrayBatches):
        return data.batches_in_a_lap
    if isinstance(data.x, Stream):
        return data.x.length
    try:
        return len(data.x) if data.y is None else None
    except (TypeError, NotImplementedError):
        return None


def source_of(part: inputs.Part, size: int | None, steps: int | None, **order: Any) -> Source:
    seed = order["seed"] if order.get("shuffle") else None
    if isinstance(part.x, DatasetClient):
        request = PassRequest(size or 32, steps, seed, lap=order.get("first_epoch", 0))
        return replace(part, x=Stream(part.x, request, order.get("class_weight")))
    if kind_of(part.x) in (Kind.TORCH_ROWS, Kind.TORCH_STREAM):
        return replace(part, x=_loader(part.x, size or 32, seed))
    if kind_of(part.x) is Kind.GENERATOR:  # Keras takes no other kind of iterator.
        return replace(part, x=(batch for batch in part.x))
    if part.rows is None:
        return part
    if BACKEND != "tensorflow" and any(leaf.dtype.kind in "OSU" for leaf in nest.leaves(part.x)):
        raise ValueError(
            f"`x` holds text, which a model takes only on TensorFlow, and this is {BACKEND}. "
            "Encode it first, for example by calling a `keras.layers.TextVectorization` on it."
        )
    lists_as = tuple if BACKEND == "tensorflow" else list
    size = batch_size_for(part, size, steps)
    return ArrayBatches(part, size, steps, keras.backend.floatx(), lists_as, **order)


def _loader(dataset: Any, size: int, seed: int | None) -> Any:
    """For a torch `Dataset` that is the trial's own: Keras takes only a `DataLoader`."""
    torch = sys.modules["torch"]
    if seed is None or kind_of(dataset) is Kind.TORCH_STREAM:
        return torch.utils.data.DataLoader(dataset, size)
    generator = torch.Generator().manual_seed(seed)
    return torch.utils.data.DataLoader(dataset, size, shuffle=True, generator=generator)


def _check_lasts(
    name: str, part: inputs.Part | None, steps: str, options: Mapping[str, Any]
) -> None:
    """Keras would go through the later epochs on next to nothing, without a word."""
    if part is not None and kind_of(part.x) is Kind.GENERATOR and not options[steps]:
        raise ValueError(
            f"The function for `{name}` returned a generator, which the first epoch would use up. "
            f"Have it loop for ever and pass `{steps}`, or pass the generator itself, whose "
            "batches are then kept for every epoch."
        )
