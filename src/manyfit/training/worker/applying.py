"""Evaluating or predicting with one saved model. Keras is imported only when that is done."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from manyfit.runs import Trial
from manyfit.runs.framework import import_keras
from manyfit.training.inputs import Part
from manyfit.training.worker.feed import Feed
from manyfit.workers import marks


@dataclass(frozen=True)
class Request:
    method: Literal["evaluate", "predict"]
    part: Part
    batch_size: int | None
    steps: int | None
    load_options: Mapping[str, Any]


def apply_in_worker(request: Request, item: tuple[Trial, bytes | None]) -> Any:
    """A host that may not see the run's directory gets the model file's content."""
    trial, content = item
    with marks.diverting():  # To nowhere: this is the frameworks' start-up noise.
        import_keras()
    if content is None or trial.model_path is None:
        return apply(request, trial)
    with tempfile.TemporaryDirectory(prefix="manyfit-") as folder:
        path = Path(folder, trial.model_path.name)
        path.write_bytes(content)
        return apply(request, replace(trial, model_path=path))


def apply(request: Request, trial: Trial) -> Any:
    import_keras()
    from manyfit.training.worker.compat import plain

    if request.method == "predict":
        # Then a loss or metric of the user's own need not be found.
        model = _load(trial, compile=False, **request.load_options)
        return model.predict(**_arguments(model, request), steps=request.steps, verbose=0)
    model = _load(trial, **request.load_options)
    logs = model.evaluate(
        **_arguments(model, request), steps=request.steps, verbose=0, return_dict=True
    )
    return plain(logs)


def _load(trial: Trial, **options: Any) -> Any:
    """On other backends too Keras imports TensorFlow to load a model, though few layers need it."""
    from manyfit.training.worker.compat import without_tensorflow

    if "tensorflow" not in sys.modules:
        with contextlib.suppress(Exception), without_tensorflow():
            return trial.load_model(**options)
    return trial.load_model(**options)


def _arguments(model: Any, request: Request) -> dict[str, Any]:
    """Arrays go in batch by batch, since Keras would copy them whole."""
    from manyfit.training.engines.batches import batches_for
    from manyfit.training.worker.compat import BACKEND, keras

    part = request.part
    if part.rows is None:
        given = {"y": part.y, "sample_weight": part.sample_weight, "batch_size": request.batch_size}
        return {"x": part.x, **{name: value for name, value in given.items() if value is not None}}
    lists_as = tuple if BACKEND == "tensorflow" else list
    feed = Feed(part, request.batch_size or 32, None, keras.backend.floatx(), lists_as)
    return {"x": batches_for(model, feed)}
