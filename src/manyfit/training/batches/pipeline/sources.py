"""One pass over each kind of data set. Whoever has one has imported its framework."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
from collections.abc import Generator
from typing import Any

import cloudpickle

from manyfit.training.batches.pipeline.messages import END, PassRequest

Batches = Generator[Any, None, None]


class Source:
    #: The batches in a pass or, with `has_single_rows`, the rows. None if that is not known.
    length: int | None = None
    has_single_rows = False
    #: Whether a `DataLoader` makes the batches, whose tensors Keras passes on as they are.
    is_torch = False
    is_infinite = False
    #: Whether it can be read only once, so that every reader gets that one pass.
    runs_once = False
    #: Whether two passes at a time might disturb each other, as through a list that each shuffles.
    is_serial = True
    #: Whether it starts processes of its own.
    has_processes = False
    #: Its `element_spec`, pickled: only a worker that runs TensorFlow anyway opens it.
    signature: bytes | None = None

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        #: Held to fetch by number, so that code that did not ask for threads runs on one at a time.
        self.alone = threading.Lock()

    def essence(self, request: PassRequest) -> PassRequest:
        """The request without all that makes no difference to this data set's batches."""
        return PassRequest(steps=request.steps if self.length is None else None)

    def batches(self, request: PassRequest) -> Batches:
        # Not `yield from`, which would close a generator that is the user's.
        for batch in self.dataset:  # noqa: UP028
            yield batch


class OneShot(Source):
    """A generator, or any other iterator."""

    runs_once = True

    def essence(self, request: PassRequest) -> PassRequest:
        return PassRequest()


class TensorFlowDataset(Source):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        size = int(dataset.cardinality())
        self.length = size if size >= 0 else None
        self.is_infinite = size == sys.modules["tensorflow"].data.INFINITE_CARDINALITY
        self.signature = cloudpickle.dumps(dataset.element_spec)


class TorchLoader(Source):
    is_torch = True

    def __init__(self, dataset: Any) -> None:
        # A copy, since its persistent workers are to end with the pipeline.
        loader = copy.copy(dataset)
        loader._iterator = None
        super().__init__(loader)
        self.length = len(loader) if hasattr(loader.dataset, "__len__") else None
        self.has_processes = loader.num_workers > 0
        self._counts_epochs = hasattr(loader.sampler, "set_epoch")

    def essence(self, request: PassRequest) -> PassRequest:
        steps = super().essence(request).steps
        return PassRequest(steps=steps, hooks=request.hooks if self._counts_epochs else "")

    def batches(self, request: PassRequest) -> Batches:
        loader = self.dataset
        if self._counts_epochs:
            loader.sampler.set_epoch(request.hooks.count(END))
        if request.steps:  # Such passes overlap, and persistent workers serve only one.
            loader = copy.copy(loader)
            loader._iterator = None
        if loader.generator is None:
            # Else it draws from the generator that, with `processes=0`, is the trial's.
            loader.generator = sys.modules["torch"].Generator()
            loader.generator.seed()
        # Not for a stream, which may wait for its next row for ever.
        is_by_number = self.length is not None and not self.has_processes
        batches, end = iter(loader), object()
        while True:
            with self.alone if is_by_number else contextlib.nullcontext():
                batch = next(batches, end)
            if batch is end:
                return
            yield batch


class TorchStream(Source):
    """An `IterableDataset`."""

    has_single_rows = is_torch = True

    def essence(self, request: PassRequest) -> PassRequest:
        return PassRequest(request.batch_size, request.steps)

    def batches(self, request: PassRequest) -> Batches:
        torch = sys.modules["torch"]
        yield from torch.utils.data.DataLoader(
            self.dataset, request.batch_size, generator=torch.Generator()
        )
