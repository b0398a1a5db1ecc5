"""What a trial and a pipeline say to each other.

    trial                               pipeline
    Hello             -------------->
                      <--------------   an empty message, once the trial is registered
    NEXT              -------------->
                      <--------------   a chunk's `Place`, None after the last, or a `Failure`
    BYTES             -------------->   (only from a trial that cannot map that place)
                      <--------------   that chunk

The last four repeat. The pipeline keeps a place open until the following `NEXT`.
A trial leaves by closing its connection, so one that is killed leaves too.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from manyfit.data import Locator

NEXT, BYTES = b"n", b"b"

#: The calls of a data set's `on_epoch_begin` and `on_epoch_end`, as letters of `PassRequest.hooks`.
EPOCH_BEGIN, EPOCH_END = "b", "e"


@dataclass(frozen=True)
class PassRequest:
    """The pass that a trial needs. One pass can serve equal requests."""

    #: The rows in a batch, for a data set of single rows.
    batch_size: int | None = None
    #: The batches in an epoch, where that is not all of them.
    steps: int | None = None
    #: The seed and `pass_number` decide the order. None does not shuffle.
    seed: int | None = None
    #: Trials that ask for one number get the same batches, if there is room to keep them.
    pass_number: int = 0
    #: The hooks that Keras would have called by now, had the trial a data set of its own.
    hooks: str = ""

    def may_lead_to(self, other: PassRequest) -> bool:
        """Return whether a trial that asks for this pass may ask for `other` later."""
        return (
            (self.batch_size, self.steps, self.seed) == (other.batch_size, other.steps, other.seed)
            and self.pass_number <= other.pass_number
            and other.hooks.startswith(self.hooks)
        )


@dataclass(frozen=True)
class Hello:
    """The first message of a connection, which says what the connection is for."""

    reader: str
    #: None for the connection that stays open, and silent, for as long as the trial trains.
    request: PassRequest | None = None
    #: True for a look at the first batches, after which the trial may still train on that pass.
    is_peek: bool = False
    #: So many trials that the pipeline expects will never connect.
    absent: int = 0


class Place(NamedTuple):
    """Where a chunk lies in the pipeline's memory or files."""

    locator: Locator
    offset: int
