"""Decides which arguments of `fit` get a pipeline, and in which process each one runs."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from manyfit.pool import Pool
from manyfit.training.batches.pipeline import indexed, sources
from manyfit.training.batches.pipeline.client import DatasetClient
from manyfit.training.batches.pipeline.server import Pipeline
from manyfit.training.spec import kinds
from manyfit.training.spec.kinds import Kind

_SOURCES: dict[Kind | None, Callable[[Any], sources.Source]] = {
    Kind.PY_DATASET: indexed.KerasDataset,
    Kind.TF_DATASET: sources.TensorFlowDataset,
    Kind.TORCH_LOADER: sources.TorchLoader,
    Kind.TORCH_STREAM: sources.TorchStream,
    Kind.TORCH_ROWS: indexed.TorchRows,
    Kind.GENERATOR: sources.OneShot,
}
_STEPS = {"x": "steps_per_epoch", "validation_data": "validation_steps"}


@contextlib.contextmanager
def pipelines_for(
    arguments: Mapping[str, Any],
    callbacks: Any,
    options: Sequence[Mapping[str, Any]],
    trials: int,
    steps: Mapping[str, str] = _STEPS,
) -> Iterator[dict[str, Any]]:
    """Yield the data arguments, with a `DatasetClient` in place of each data set.

    `options` holds the options of each point. `steps` names, for each data argument, the option
    that ends an endless data set.
    """
    clients = {}
    # Training and validation data share a lock, since they may read one data set or open file.
    fetch_lock = threading.Lock()
    with contextlib.ExitStack() as stack:
        for name in steps:
            dataset = arguments.get(name)
            kind = kinds.kind_of(dataset)
            # A callback that steers the data set has to have the one that its trial reads.
            if kind not in _SOURCES or _reaches(callbacks, dataset):
                continue
            source = _SOURCES[kind](dataset)
            source.fetch_lock = fetch_lock
            _check(name, source, options, steps[name])
            # Forks of the caller would hold the workers' channels open; other children would run
            # its script again.
            if source.has_processes:
                helper = Pool(1, devices="cpu")
                stack.callback(helper.terminate)
                method = multiprocessing.get_start_method(allow_none=True)
                clients[name] = helper.submit(_run_here, dataset, trials, method).result()
            else:
                pipeline = Pipeline(source, trials=trials)
                stack.callback(pipeline.close)
                clients[name] = pipeline.client
        yield {**arguments, **clients}


def _check(
    name: str, source: sources.Source, options: Sequence[Mapping[str, Any]], steps: str
) -> None:
    if source.length == 0:
        raise ValueError(f"`{name}` is an empty data set. Is its batch larger than its data?")
    if source.is_infinite and not all(each[steps] for each in options):
        raise ValueError(f"`{name}` never ends, so neither would the first pass. Pass `{steps}`.")


def _run_here(dataset: Any, trials: int, start_method: str | None) -> DatasetClient:
    """Start a pipeline in a helper process, where it runs until that process ends."""
    multiprocessing.set_start_method(start_method, force=True)
    return Pipeline(_SOURCES[kinds.kind_of(dataset)](dataset), trials=trials).client


def _reaches(root: object, target: object) -> bool:
    """Return whether a copy of `root` for a worker would have a copy of `target` inside."""
    search = _ObjectSearch(target)
    if root is not None:
        with contextlib.suppress(Exception):  # What cannot travel is refused later, by name.
            search.dump(root)
    return search.has_found


class _ObjectSearch(cloudpickle.Pickler):
    def __init__(self, target: object) -> None:
        super().__init__(io.BytesIO())
        self._target, self.has_found = id(target), False

    def persistent_id(self, obj: object) -> int | None:
        self.has_found |= id(obj) == self._target
        is_dead_end = isinstance(obj, np.ndarray) or kinds.is_a(obj, "keras", "Layer")
        return 0 if self.has_found or is_dead_end else None
