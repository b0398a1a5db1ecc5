"""The batches that a head reads: those of the trial, with features in place of the inputs."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from manyfit.training.batches.base import ChunkRequest, ChunkSource, Position
from manyfit.training.batches.chunks import Chunk, chunked
from manyfit.training.compat.keras_api import BACKEND, inputs_in
from manyfit.training.engines.frozen.part import FrozenPart
from manyfit.training.spec import nest

#: The most batches that are computed ahead of their steps, between which a `Stop` is heard.
BATCHES_AT_A_TIME = 4


class FeatureSource(ChunkSource, abc.ABC):
    """Leaves all but the inputs to the trial's own source."""

    def __init__(self, source: ChunkSource, part: FrozenPart) -> None:
        self.source, self.part = source, part
        self._samples = [
            with_features(sample, map(_made_up, part.blank_features(len(nest.leaves(sample)[0]))))
            for sample in source.samples()
        ]

    @property
    @abc.abstractmethod
    def keeps_all(self) -> bool:
        """False if each epoch computes features, which a group then does once."""

    @property
    @abc.abstractmethod
    def how(self) -> str:
        """How often the features are computed, in words for `engine_reason`."""

    @abc.abstractmethod
    def refresh(self) -> None:
        """Take note of the part's state and of the data, before each way through it."""

    @property
    def key(self) -> Hashable:
        return self.source.key, self.part.key, repr(self.part.seeds)

    @property
    def steps_per_epoch(self) -> int:
        return self.source.steps_per_epoch

    def samples(self) -> list[Any]:
        return self._samples

    def open(self, model: Any, position: Position) -> None:
        self.source.open(model, position)

    def starts_a_loader(self, epoch: int) -> bool:
        return self.source.starts_a_loader(epoch)

    def ends_a_pass(self, epoch: int) -> bool:
        return self.source.ends_a_pass(epoch)

    def follow(self, leader: ChunkSource, epoch: int) -> None:
        assert isinstance(leader, FeatureSource)
        self.source.follow(leader.source, epoch)

    def pause(self) -> None:
        self.source.pause()

    def close(self) -> None:
        self.source.close()


class BatchFeatures(FeatureSource):
    """Computes each batch's features as it comes, once for a group.

    Args:
        check: Raises the model's own error for inputs that it would refuse.
    """

    keeps_all = False

    def __init__(self, source: ChunkSource, part: FrozenPart, check: Callable[[Any], Any]) -> None:
        super().__init__(source, part)
        self._check, self._checked = check, {_row_form(inputs_in(source.samples()[0]))}
        self._followers: set[FrozenPart] = set()
        self._first_seeds = part.seeds
        self._largest_group = 1

    @property
    def how(self) -> str:
        return "once for each batch" + " of the group" * (self._largest_group > 1)

    def refresh(self) -> None:
        self._followers, self._first_seeds = set(), self.part.seeds

    def follow(self, leader: ChunkSource, epoch: int) -> None:
        assert isinstance(leader, BatchFeatures)
        super().follow(leader, epoch)
        leader._followers.add(self.part)
        self._largest_group = leader._largest_group = 1 + len(leader._followers)

    def chunks(self, request: ChunkRequest) -> Iterator[Chunk]:
        self.part.seeds = self._first_seeds  # A group may have to read an epoch again.
        for chunk in self._chunks(request):
            seeds = self.part.seeds
            for follower in self._followers:
                follower.seeds = seeds
            yield chunk

    def _chunks(self, request: ChunkRequest) -> Iterator[Chunk]:
        on_the_host = replace(request, upload=lambda array: array, may_stay_on_gpu=False)
        for chunk in self.source.chunks(on_the_host):
            yield from chunked(map(self._batch_for_the_head, chunk.batches()), BATCHES_AT_A_TIME)

    def _batch_for_the_head(self, batch: Any) -> Any:
        x = inputs_in(batch)
        # On JAX, Keras's steps do not hold a batch to the model's input shapes.
        if BACKEND != "jax" and (form := _row_form(x)) not in self._checked:
            self._check(x)
            self._checked.add(form)
        return with_features(batch, self.part.compute(x))


def with_features(batch: Any, features: Iterable[Any]) -> tuple[Any, ...]:
    others = batch[1:] if isinstance(batch, tuple | list) else ()
    return tuple(features), *others


def _made_up(blank: Any) -> Any:
    """Return features to try steps out on. On zeros, any two ways of taking a step would agree."""
    return np.random.RandomState(0).random_sample(blank.shape).astype(blank.dtype)


def _row_form(x: Any) -> str:
    return repr(nest.map_leaves(lambda leaf: (leaf.shape[1:], leaf.dtype), x))
