"""Makes one pass over each kind of data set. The user has imported its framework already."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
from collections.abc import Generator
from typing import Any

import cloudpickle

from manyfit.training.batches.pipeline.messages import EPOCH_END, PassRequest
from manyfit.training.spec import nest

BatchIterator = Generator[Any, None, None]


class Source:
    """A data set as the pipeline sees it. This base class serves any iterable of batches."""

    #: The batches in a pass or, with `has_single_rows`, the rows. None if that is not known.
    length: int | None = None
    has_single_rows = False
    #: True if a `DataLoader` makes the batches, whose tensors Keras passes on as they are.
    is_torch = False
    is_infinite = False
    #: True if the data set can be read only once, so that every reader gets that one pass.
    runs_once = False
    #: True if two passes at a time might disturb each other, as through a list that both shuffle.
    is_serial = True
    #: True if the data set starts processes of its own.
    has_processes = False
    #: The pickled `element_spec`, which only a worker that runs TensorFlow anyway unpickles.
    signature: bytes | None = None

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        #: Serializes fetches by number, since the user's code may not be safe for threads.
        self.fetch_lock = threading.Lock()

    def cache_key(self, request: PassRequest) -> PassRequest:
        """Return the request without all that makes no difference to this data set's batches."""
        return PassRequest(steps=request.steps if self.length is None else None)

    def batches(self, request: PassRequest) -> BatchIterator:
        # Not `yield from`, which would close a generator that is the user's.
        for batch in self.dataset:  # noqa: UP028
            yield batch


class OneShot(Source):
    """A generator, or any other iterator."""

    runs_once = True

    def cache_key(self, request: PassRequest) -> PassRequest:
        return PassRequest()


class TensorFlowDataset(Source):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        size = int(dataset.cardinality())
        self.length = size if size >= 0 else None
        self.is_infinite = size == sys.modules["tensorflow"].data.INFINITE_CARDINALITY
        self.signature = cloudpickle.dumps(dataset.element_spec)

    def batches(self, request: PassRequest) -> BatchIterator:
        """Call the iterator's operation itself, since `next` takes three times as long."""
        tf, iterator = sys.modules["tensorflow"], iter(self.dataset)
        specs = nest.leaves(spec := self.dataset.element_spec)
        is_dense = all(type(each) is tf.TensorSpec for each in specs)
        if not (is_dense and hasattr(iterator, "_iterator_resource")):
            yield from iterator
            return
        specs = tf.nest.flatten(spec)
        numbers = tf.nest.pack_sequence_as(spec, list(range(len(specs))))
        arguments = {
            "iterator": iterator._iterator_resource,
            "output_types": [each.dtype for each in specs],
            "output_shapes": [each.shape for each in specs],
        }
        while True:
            try:
                tensors = tf.raw_ops.IteratorGetNext(**arguments)
            except tf.errors.OutOfRangeError:
                return
            yield nest.map_leaves(tensors.__getitem__, numbers)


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

    def cache_key(self, request: PassRequest) -> PassRequest:
        steps = super().cache_key(request).steps
        return PassRequest(steps=steps, hooks=request.hooks if self._counts_epochs else "")

    def batches(self, request: PassRequest) -> BatchIterator:
        loader = self.dataset
        if self._counts_epochs:
            loader.sampler.set_epoch(request.hooks.count(EPOCH_END))
        if request.steps:  # Such passes overlap, and persistent workers serve only one.
            loader = copy.copy(loader)
            loader._iterator = None
        if loader.generator is None:
            # Else the loader draws from the generator that, with `processes=0`, is the trial's.
            loader.generator = sys.modules["torch"].Generator()
            loader.generator.seed()
        # A stream is read without the lock, since it may wait for its next row for ever.
        is_by_number = self.length is not None and not self.has_processes
        batches, end = iter(loader), object()
        while True:
            with self.fetch_lock if is_by_number else contextlib.nullcontext():
                batch = next(batches, end)
            if batch is end:
                return
            yield batch


class TorchStream(Source):
    """An `IterableDataset`."""

    has_single_rows = is_torch = True

    def cache_key(self, request: PassRequest) -> PassRequest:
        return PassRequest(request.batch_size, request.steps)

    def batches(self, request: PassRequest) -> BatchIterator:
        torch = sys.modules["torch"]
        yield from torch.utils.data.DataLoader(
            self.dataset, request.batch_size, generator=torch.Generator()
        )
