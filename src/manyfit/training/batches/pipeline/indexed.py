"""Data sets whose batches or rows are asked for by number, so that manyfit decides their order."""

from __future__ import annotations

import contextlib
import itertools
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyfit.training.batches.pipeline.dataset_copies import DatasetTemplate
from manyfit.training.batches.pipeline.encoding import copy_of
from manyfit.training.batches.pipeline.messages import EPOCH_BEGIN, EPOCH_END, PassRequest
from manyfit.training.batches.pipeline.sources import BatchIterator, Source
from manyfit.training.inspection.state_finder import GENERATORS, StateFinder

_HOOKS = {EPOCH_BEGIN: "on_epoch_begin", EPOCH_END: "on_epoch_end"}
#: The copies of a `PyDataset` that are kept for their next epoch, unless more were in use at once.
_MAX_IDLE_COPIES = 4


class TorchRows(Source):
    """A map-style `Dataset`, which is batched and shuffled as arrays are."""

    has_single_rows = is_torch = True
    is_serial = False

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        if not hasattr(dataset, "__len__"):
            raise TypeError(
                f"The torch Dataset {type(dataset).__name__} has no `__len__`. Add one, or pass a "
                "`DataLoader` with a sampler."
            )
        self.length = len(dataset)

    def cache_key(self, request: PassRequest) -> PassRequest:
        number = 0 if request.seed is None else request.pass_number
        return PassRequest(request.batch_size, seed=request.seed, pass_number=number)

    def batches(self, request: PassRequest) -> BatchIterator:
        assert self.length is not None
        assert request.batch_size is not None
        collate = sys.modules["torch"].utils.data.default_collate
        order, many = _order(self.length, request), getattr(self.dataset, "__getitems__", None)
        for start in range(0, self.length, request.batch_size):
            rows = order[start : start + request.batch_size]
            with self.fetch_lock:
                batch = collate(many(rows) if many else [self.dataset[row] for row in rows])
            yield batch


@dataclass(eq=False)
class _DatasetCopy:
    dataset: Any
    #: The hooks that have been called on this copy.
    hooks: str = ""


class KerasDataset(Source):
    """A `PyDataset`, or Keras 2's `Sequence`.

    One with hooks changes from epoch to epoch. So a pass is made by a copy that has been through
    the very calls that Keras has made for the trial, however far other trials have come.
    A copy goes on from one epoch to the next, since a new one would repeat its random numbers.
    """

    is_serial = False

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.length = _length(dataset)
        self.is_infinite = self.length is None
        self._workers = max(getattr(dataset, "workers", 1), 1)
        self.has_processes = bool(getattr(dataset, "use_multiprocessing", False))
        self._has_hooks = any(_overrides(dataset, hook) for hook in _HOOKS.values())
        self._template: DatasetTemplate | None = None
        self._copies = 0
        #: The globals and the closure variables that making a batch reads. All copies share them.
        self._shared = StateFinder().find("", type(dataset).__getitem__) if self._has_hooks else {}
        self._changed_by_hooks: set[Any] = set()
        self._idle: list[_DatasetCopy] = []
        self._in_use, self._max_idle = 0, _MAX_IDLE_COPIES

    def cache_key(self, request: PassRequest) -> PassRequest:
        shuffles = request.seed is not None and not self.is_infinite
        return PassRequest(
            steps=request.steps if self._has_hooks or self.is_infinite else None,
            seed=request.seed if shuffles else None,
            pass_number=request.pass_number if shuffles else 0,
            hooks=request.hooks if self._has_hooks else "",
        )

    def batches(self, request: PassRequest) -> BatchIterator:
        if not self._has_hooks:
            yield from self._fetch(self.dataset, _indices(self.dataset, request))
            return
        # The last batch is held back until the copy is free for whoever then wants the next pass.
        held_back = []
        with (
            self._copy_after(request.hooks) as copy,
            contextlib.closing(self._epochs(copy, request)) as made,
        ):
            length = _length(copy.dataset)
            for count, batch in enumerate(made, 1):
                if count == length:
                    held_back.append(copy_of(batch))  # The hook may shuffle what it views.
                else:
                    yield batch
        yield from held_back

    def _epochs(self, copy: _DatasetCopy, request: PassRequest) -> BatchIterator:
        """Yield the batches of one pass, which with `steps` may span several epochs."""
        indices = _indices(copy.dataset, request)
        for epoch, first in enumerate(indices):
            with self.fetch_lock:
                self._call_hooks(copy, EPOCH_END + EPOCH_BEGIN if epoch else "")
            rest = itertools.islice(indices, request.steps - 1 if request.steps else None)
            yield from self._fetch(copy.dataset, itertools.chain([first], rest))
        with self.fetch_lock:
            self._call_hooks(copy, EPOCH_END)

    @contextlib.contextmanager
    def _copy_after(self, hooks: str) -> Iterator[_DatasetCopy]:
        """Reserve a copy of the data set on which exactly these hooks have been called."""
        with self.fetch_lock:
            if fitting := [copy for copy in self._idle if hooks.startswith(copy.hooks)]:
                copy = max(fitting, key=lambda copy: len(copy.hooks))
                self._idle.remove(copy)
            else:
                self._template = self._template or DatasetTemplate(self.dataset)
                copy = _DatasetCopy(self._template.copy())
                self._copies += 1
            self._call_hooks(copy, hooks[len(copy.hooks) :])
            self._in_use += 1
            self._max_idle = max(self._max_idle, self._in_use)
        try:
            with contextlib.suppress(GeneratorExit):  # A pass that is left half-way spoils nothing.
                yield copy
        finally:
            with self.fetch_lock:
                self._in_use -= 1
        with self.fetch_lock:
            self._idle = [*self._idle, copy][-self._max_idle :]

    def _call_hooks(self, copy: _DatasetCopy, hooks: str) -> None:
        places = [p for p in self._shared.values() if hooks and not isinstance(p.owner, GENERATORS)]
        before = [place.read() for place in places]
        for hook in hooks:
            getattr(copy.dataset, _HOOKS[hook], lambda: None)()
            copy.hooks += hook
        for place, values in zip(places, before, strict=True):
            self._changed_by_hooks.update(place.differences(values, place.read()))
        if self._changed_by_hooks and self._copies > 1:
            raise ValueError(
                f"A hook of {type(self.dataset).__name__} changes a global or a closure's variable "
                "that its `__getitem__` reads, so trials in different epochs would get each "
                "other's batches. Keep that value in an attribute, or pass a function that "
                "returns the data set."
            )

    def _fetch(self, dataset: Any, indices: Iterable[int]) -> BatchIterator:
        """Yield these batches as Keras packs those of a `PyDataset`: as a tuple or a dict."""
        with contextlib.closing(self._items(dataset, indices)) as items:
            for item in items:
                packed = (item,) if isinstance(item, np.ndarray) else item
                yield tuple(packed) if isinstance(packed, list) else packed

    def _items(self, dataset: Any, indices: Iterable[int]) -> BatchIterator:
        if self._workers == 1 and not self.has_processes:
            for index in indices:
                with self.fetch_lock:
                    batch = dataset[index]
                yield batch
            return
        executor: Executor
        if self.has_processes:
            executor, get = (
                ProcessPoolExecutor(self._workers, None, _init_process, (dataset,)),
                _get_batch,
            )
        else:
            executor = ThreadPoolExecutor(self._workers, "manyfit-pipeline-batch")
            get = dataset.__getitem__
        pending: deque[Future[Any]] = deque()
        try:
            for index in indices:
                pending.append(executor.submit(get, index))
                if len(pending) > max(getattr(dataset, "max_queue_size", 0), self._workers):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)


def _length(dataset: Any) -> int | None:
    length = dataset.num_batches if hasattr(type(dataset), "num_batches") else len(dataset)
    return None if length is None else int(length)


def _overrides(dataset: Any, hook: str) -> bool:
    if (method := getattr(dataset, hook, None)) is None:
        return False
    is_of_keras = str(getattr(method, "__module__", "")).startswith(("keras.", "tf_keras."))
    owner = getattr(method, "__qualname__", "").partition(".")[0]
    return not (is_of_keras and owner in ("PyDataset", "Sequence"))


def _indices(dataset: Any, request: PassRequest) -> Iterator[int]:
    length = _length(dataset)
    return itertools.count() if length is None else iter(_order(length, request))


def _order(length: int, request: PassRequest) -> list[int]:
    """Return the order of a pass, which is computed as for arrays."""
    if request.seed is None:
        return list(range(length))
    return list(
        np.random.RandomState([request.seed, request.pass_number]).permutation(length).tolist()
    )


#: The data set, in a process that was started for its `use_multiprocessing`.
_process_dataset: Any = None


def _init_process(dataset: Any) -> None:
    global _process_dataset
    _process_dataset = dataset
    # Forked processes would all augment alike, and the same in every epoch.
    random.seed()
    np.random.seed()


def _get_batch(index: int) -> Any:
    return _process_dataset[index]
