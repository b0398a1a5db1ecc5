"""What an engine needs of a trial's data, whatever kind of data that is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

#: Keyword arguments for one of Keras's loops. They are valid inside the block.
KerasArguments = AbstractContextManager[dict[str, Any]]
#: Turns an array into a tensor on the device.
Upload = Callable[[Any], Any]


@dataclass(frozen=True)
class Chunk:
    """Consecutive batches of one size, along a new first axis. Those after `count` are padding."""

    batch_size: int
    count: int
    leaves: list[Any]


class ChunkSource(Protocol):
    """Batches in the form that the compiled engine reads: many at a time, and of known shapes."""

    @property
    def key(self) -> Hashable:
        """A value that two live sources share only if they give the same batches."""

    @property
    def batch_size(self) -> int:
        """The rows of a whole batch."""

    @property
    def steps_per_epoch(self) -> int:
        """The most batches that an epoch has."""

    def samples(self) -> Mapping[int, Any]:
        """Return one batch of each size that occurs, by size, the largest first."""

    def head(self, count: int) -> Batches:
        """Return the first few batches, in no special order, as data of their own."""

    def ends_a_pass(self, epoch: int) -> bool:
        """Tell whether an epoch reaches the end of the data. A validation is epoch 0."""

    def chunks(
        self, epoch: int, lengths: Mapping[int, int], upload: Upload, *, may_stay_on_gpu: bool
    ) -> Iterator[Chunk]:
        """Yield an epoch's batches. `lengths` has the batches of a chunk, by their size."""


class Position(Protocol):
    """A trial's position in its training, which its data reads as `Model.fit` goes on."""

    @property
    def epoch(self) -> int:
        """The epochs that are done."""

    @property
    def running_epoch(self) -> int:
        """The epoch that has begun last."""

    @property
    def is_held(self) -> bool:
        """True for a member of a population, whose data need not go on exactly."""


class Batches(Protocol):
    """One trial's training data or validation data."""

    @property
    def count(self) -> int | None:
        """The batches in one pass through the data, if that is known."""

    @property
    def steps(self) -> int | None:
        """The user's `steps_per_epoch` or `validation_steps`."""

    @property
    def chunk_source(self) -> ChunkSource | None:
        """The batches for the compiled engine. None where only Keras can read them."""
        return None

    @property
    def is_stateless(self) -> bool:
        """True if an epoch's batches follow from the seed and the epoch alone."""
        return False

    @property
    def has_position(self) -> bool:
        """True if an epoch's batches may depend on how many the earlier epochs have read."""
        return not self.is_stateless and (bool(self.steps) or self.count is None)

    @property
    def drawn(self) -> int:
        """The batches that all validations have drawn from a generator. A snapshot keeps this."""
        return 0

    def sample(self, rows: int | None = None) -> Any:
        """Return the first batch, or so many rows. Return None if reading would move the data."""
        return None

    def prepare(self, model: Any, *, for_snapshot: bool) -> Batches:
        """Return the batches as this model will read them, and build it if only they can."""
        return self

    def end_of_fit(self, epoch: int, wanted: int) -> int:
        """Return the epoch up to which one call of `Model.fit` can go from `epoch`."""
        return wanted

    def for_training(self, model: Any, position: Position) -> KerasArguments:
        """Yield the arguments that give `Model.fit` this training data."""

    def for_validation(self, model: Any) -> KerasArguments:
        """Yield the arguments that give `Model.fit` this validation data."""

    def for_inference(self, model: Any) -> KerasArguments:
        """Yield the arguments that give `Model.evaluate` or `Model.predict` this data."""
