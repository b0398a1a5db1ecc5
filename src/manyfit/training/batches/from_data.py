"""Divides a trial's data into its two parts, and chooses the `Batches` for each."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.batches.base import Batches
from manyfit.training.batches.dataset import DatasetBatches
from manyfit.training.batches.pipeline import DatasetClient, PassRequest
from manyfit.training.batches.stream import StreamBatches
from manyfit.training.compat.keras_api import BACKEND, keras
from manyfit.training.spec import inputs, nest
from manyfit.training.spec.folds import Folds
from manyfit.training.spec.inputs import Part
from manyfit.training.spec.kinds import Kind, kind_of
from manyfit.training.spec.trial import TrialSpec
from manyfit.training.spec.tuning import Tuning

_DEFAULT_BATCH_SIZE = 32


def batches_of(
    part: Part,
    batch_size: int | None,
    steps: int | None,
    *,
    shuffle: bool | str = False,
    seed: int = 0,
    first_epoch: int = 0,
    class_weight: Mapping[Any, float] | None = None,
    restarts: bool = False,
    drawn: int = 0,
    tuning: Tuning = Tuning(),  # noqa: B008  It is frozen.
) -> Batches:
    """Return the `Batches` that suit the kind of `part.x`. Validation data `restarts`."""
    size, shuffle_seed = batch_size or _DEFAULT_BATCH_SIZE, seed if shuffle else None
    if isinstance(part.x, DatasetClient):
        request = PassRequest(size, steps, shuffle_seed, pass_number=first_epoch)
        return StreamBatches(part.x, request, class_weight, restarts=restarts)
    if kind_of(part.x) in (Kind.TORCH_ROWS, Kind.TORCH_STREAM):
        part = replace(part, x=_torch_loader(part.x, size, shuffle_seed))
    order: dict[str, Any] = {"shuffle": shuffle, "first_epoch": first_epoch, "restarts": restarts}
    if part.rows is None:
        return DatasetBatches(
            part, batch_size, steps, class_weight=class_weight, drawn=drawn, **order
        )
    _check_text(part.x)
    if steps and not batch_size:  # As in Keras, so many steps then cover the data.
        size = math.ceil(len(part.rows) / steps)
    types = keras.backend.floatx(), tuple if BACKEND == "tensorflow" else list
    return ArrayBatches(
        part, size, *types, steps, seed=seed, class_weight=class_weight, tuning=tuning, **order
    )


def batches_of_trial(
    train: Part, validation: Part | None, spec: TrialSpec, tuning: Tuning, validation_drawn: int
) -> tuple[Batches, Batches | None]:
    """Return a trial's batches for training and for validation."""
    options = spec.options
    if options["epochs"] - options["initial_epoch"] > 1:
        _check_lasts("x", train, "steps_per_epoch", options)
        _check_lasts("validation_data", validation, "validation_steps", options)
    training = batches_of(
        train,
        options["batch_size"],
        options["steps_per_epoch"],
        shuffle=options["shuffle"],
        seed=spec.order_seed,
        first_epoch=options["initial_epoch"],
        class_weight=options["class_weight"],
        tuning=tuning,
    )
    if validation is None:
        return training, None
    size, steps = (
        options["validation_batch_size"] or options["batch_size"],
        options["validation_steps"],
    )
    return training, batches_of(
        validation, size, steps, restarts=True, drawn=validation_drawn, tuning=tuning
    )


def parts_of(
    data: Mapping[str, Any], spec: TrialSpec, folds: Folds | None
) -> tuple[Part, Part | None]:
    """Divide the data into the trial's training and validation parts."""
    parts = _split(data, spec, folds)
    is_news = spec.takes.keys() & {"y", "rows"}  # Else the caller has seen the labels, and warned.
    if is_news and (doubt := inputs.split_warning(data, [spec.options["validation_split"]])):
        warnings.warn(doubt, stacklevel=1)
    return parts


def foreseen_parts(
    known: Mapping[str, Any], spec: TrialSpec, folds: Folds | None
) -> tuple[Part | None, Part | None]:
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
        return _split({**dict.fromkeys(inputs.DATA_ARGUMENTS), **known, "x": x}, spec, folds)
    except ValueError:  # The error comes again, with the whole data.
        return None, None


def _split(
    data: Mapping[str, Any], spec: TrialSpec, folds: Folds | None
) -> tuple[Part, Part | None]:
    fold = None if folds is None or spec.fold is None else (folds, spec.fold)
    return inputs.split(data, {**spec.options, "seed": spec.order_seed}, fold)


def _torch_loader(dataset: Any, batch_size: int, seed: int | None) -> Any:
    """Wrap a torch `Dataset` of the trial's own, since Keras takes only a `DataLoader`."""
    torch = sys.modules["torch"]
    if seed is None or kind_of(dataset) is Kind.TORCH_STREAM:
        return torch.utils.data.DataLoader(dataset, batch_size)
    generator = torch.Generator().manual_seed(seed)
    return torch.utils.data.DataLoader(dataset, batch_size, shuffle=True, generator=generator)


def _check_text(x: Any) -> None:
    if BACKEND != "tensorflow" and any(leaf.dtype.kind in "OSU" for leaf in nest.leaves(x)):
        raise ValueError(
            f"`x` holds text, which a model takes only on TensorFlow, and this is {BACKEND}. "
            "Encode it first, for example by calling a `keras.layers.TextVectorization` on it."
        )


def _check_lasts(name: str, part: Part | None, steps: str, options: Mapping[str, Any]) -> None:
    """Refuse a generator that one epoch uses up. Keras would go on with no data, and no word."""
    if part is not None and kind_of(part.x) is Kind.GENERATOR and not options[steps]:
        raise ValueError(
            f"The function for `{name}` returned a generator, which the first epoch would use up. "
            f"Have it loop for ever and pass `{steps}`, or pass the generator itself, whose "
            "batches are then kept for every epoch."
        )
