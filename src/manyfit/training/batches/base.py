"""What an engine needs of a trial's data, whatever kind of data that is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from manyfit.training.batches.chunks import CHUNK_BYTES, Chunk

#: Keyword arguments for one of Keras's loops. They are valid inside the block.
KerasArguments = AbstractContextManager[dict[str, Any]]
#: Turns an array into a tensor on the device.
Upload = Callable[[Any], Any]


@dataclass(frozen=True)
class ChunkRequest:
    """Asks a `ChunkSource` for the batches of one epoch."""

    #: For validation data, the validations that came before.
    epoch: int
    #: The most batches in a chunk.
    longest: int
    upload: Upload
    may_stay_on_gpu: bool = True
    #: False if the user's code runs between the steps, and may steer the data set.
    may_read_ahead: bool = True
    #: Hears of a step whose batch Keras would now read, where that makes a difference.
    announce: Callable[[int], None] = lambda step: None


class ChunkSource(Protocol):
    """Batches in the form that the compiled engine reads: many at a time."""

    @property
    def key(self) -> Hashable:
        """A value that two live sources share only if they give the same batches."""

    @property
    def key_without_rows(self) -> Hashable:
        """The same, but also shared by sources with other rows of the same data, as folds have."""
        return self.key

    @property
    def chunk_bytes(self) -> int:
        """The most bytes of a chunk of several batches."""
        return CHUNK_BYTES

    @property
    def steps_per_epoch(self) -> int:
        """The most batches that an epoch has, or is reckoned to have."""

    def samples(self) -> Sequence[Any]:
        """Return a batch of each form that is known without moving the data, the usual first."""

    def chunks(self, request: ChunkRequest) -> Iterator[Chunk]:
        """Yield an epoch's batches."""

    def open(self, model: Any, position: Position) -> None:
        """Do to the data what `fit` or `evaluate` does before its first callback."""
        return

    def starts_a_loader(self, epoch: int) -> bool:
        """Tell whether PyTorch's `fit` would start a `DataLoader` here, where this starts none."""
        return False

    def ends_a_pass(self, epoch: int) -> bool:
        """Tell the same of the end of the epoch that has just been read."""
        return False

    def follow(self, leader: ChunkSource, epoch: int) -> None:
        """Move along as a source with the same key reads this epoch for both."""
        return

    def pause(self) -> None:
        """Let go of what others may wait for, since the next epoch is some time away."""
        return

    def close(self) -> None:
        return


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
