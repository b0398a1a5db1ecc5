"""Decides which pass through a data set a trial reads, and which passes are worth keeping.

Passes are numbered, so that all trials get the same one in the same epoch. That takes keeping
each for the trials that lag, and for those that have yet to start. Once a pass could not be kept,
neither it nor any later one is kept for the latter. From that number on, a trial makes do with any
pass that it has not read, so that trials in different epochs still share the work.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from manyfit.serialization import Failure
from manyfit.training.batches.pipeline.encoding import OpenChunk
from manyfit.training.batches.pipeline.messages import PassRequest
from manyfit.training.batches.pipeline.store import StoredChunk


@dataclass(eq=False)
class Reader:
    #: These are counts, since a trial's new connection may be served before the end of its old one.
    is_training: int = 0
    is_reading: int = 0
    #: The source's key for its latest request, and the number that it asked for.
    request: PassRequest | None = None
    number: int = 0


@dataclass(eq=False)
class Pass:
    request: PassRequest
    number: int
    #: True if the pass has no known end, and is read so many steps at a time.
    is_endless: bool
    #: The batches after the last chunk. None once the pass has ended.
    open_chunk: OpenChunk | None
    chunks: deque[StoredChunk] = field(default_factory=deque)
    #: How many chunks are no longer kept, and how many the fastest reader and peek have asked for.
    dropped: int = 0
    asked: int = 0
    peeked: int = 0
    #: How many chunks it makes beyond those asked for.
    ahead: int = 1
    failure: Failure | None = None
    cursors: list[Cursor] = field(default_factory=list)
    read_by: set[Reader] = field(default_factory=set)

    @property
    def made(self) -> int:
        return self.dropped + len(self.chunks)

    @property
    def has_ended(self) -> bool:
        return self.open_chunk is None

    @property
    def has_loose_batches(self) -> bool:
        return self.open_chunk is not None and self.open_chunk.count > 0

    @property
    def is_in_demand(self) -> bool:
        if not self.asked:
            return self.made < self.peeked
        # Without a reader it goes just far enough to find out whether that was its end.
        is_wanted = bool(self.cursors) or not self.has_loose_batches
        return is_wanted and self.made < max(self.asked + self.ahead, self.peeked)


@dataclass(eq=False)
class Cursor:
    """A trial's place in a pass."""

    pass_: Pass
    is_peek: bool
    position: int = 0
    last_read: float = field(default_factory=time.monotonic)
    #: Why the trial can read no further.
    failure: Failure | None = None


class Claims:
    """Knows the trials. With `replays` there is only one pass, which all read again and again."""

    def __init__(self, expected: int, *, replays: bool) -> None:
        self.expected, self._replays = expected, replays
        self.readers: defaultdict[str, Reader] = defaultdict(Reader)
        self._first_lost: float = math.inf

    def pass_for(self, reader: Reader, passes: Iterable[Pass]) -> Pass | None:
        """Return the pass that suits the reader's request, or None if one has to be made."""
        whole = [each for each in passes if each.request == reader.request and not each.dropped]
        if self._replays:
            return next(iter(whole), None)
        sound = [each for each in whole if each.failure is None]
        if reader.number < self._first_lost:
            return next((each for each in sound if each.number == reader.number), None)
        spare = [p for p in sound if p.number >= self._first_lost and reader not in p.read_by]
        return min(spare, key=lambda each: each.number != reader.number, default=None)

    def least_needed_first(self, passes: Iterable[Pass]) -> list[Pass]:
        """Return the latest first, but last of all one that saves a trial from making its own."""
        past_kept = [
            reader
            for reader in self.readers.values()
            if reader.is_training and reader.request and reader.number + 1 >= self._first_lost
        ]
        ordered = sorted(passes, key=lambda each: each.number)
        for each in ordered:
            is_spare = each.number >= self._first_lost and not each.dropped
            if is_spare and any(self._may_come_to(reader, each) for reader in past_kept):
                ordered.remove(each)
                return [*ordered[::-1], each]
        return ordered[::-1]

    def note_loss(self, pass_: Pass) -> None:
        """Call this before the beginning of a pass is dropped."""
        if pass_.read_by and self.is_awaited(pass_):
            self._first_lost = min(self._first_lost, pass_.number)

    def is_awaited(self, pass_: Pass) -> bool:
        """Return whether a trial is likely to join the pass."""
        return self.is_for_latecomers(pass_) or self.is_for_laggards(pass_)

    def is_for_latecomers(self, pass_: Pass) -> bool:
        are_coming = len(self.readers) < self.expected and pass_.number < self._first_lost
        return not pass_.dropped and (self._replays or are_coming)

    def is_for_laggards(self, pass_: Pass) -> bool:
        return not pass_.dropped and any(
            reader.is_training and self._may_come_to(reader, pass_)
            for reader in self.readers.values()
        )

    def _may_come_to(self, reader: Reader, pass_: Pass) -> bool:
        if reader.request is None:
            return True
        if reader in pass_.read_by or not reader.request.may_lead_to(pass_.request):
            return False
        if pass_.is_endless and reader.is_reading and pass_.number <= reader.number:
            return False
        return pass_.number >= min(reader.number, self._first_lost)
