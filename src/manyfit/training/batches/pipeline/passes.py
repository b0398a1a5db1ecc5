"""Who reads which pass through a data set, and what is kept for whom.

A trial reads a pass from its first batch to its last, so however the data set shuffles, it gets
each row once. It joins any pass that it has not read and whose beginning is still kept; otherwise
a new one starts. Each pass is made by a thread, a little ahead of its fastest reader.

When memory is full, in this order:

1. What no training trial will read is dropped.
2. The rest goes to disk.
3. What is kept only in case that a trial joins is dropped.
4. A pass waits for its slowest reader, and gives up on one that has stopped reading.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from manyfit.training.batches.pipeline import encoding
from manyfit.training.batches.pipeline.messages import Hello, PassRequest
from manyfit.training.batches.pipeline.sources import Source
from manyfit.training.batches.pipeline.store import BatchStore, Kept, Limits

#: How many batches a pass is ahead of its fastest reader: more where they are small.
_LEAST_AHEAD, _MOST_AHEAD = 2, 16
#: Passes that nobody is reading. One that is unfinished holds a thread and the data set's buffers.
_MOST_IDLE, _MOST_IDLE_UNFINISHED = 256, 4
#: Workers that start together are ready this many seconds apart, at most.
_STARTING_TIME = 30.0


@dataclass(eq=False)
class _Trial:
    #: Counts, since a trial's new connection may be served before the end of its old one.
    is_training: int = 0
    is_reading: int = 0
    since: float = field(default_factory=time.monotonic)
    request: PassRequest | None = None


@dataclass(eq=False)
class _Pass:
    request: PassRequest
    #: Read so many steps at a time, with no end in sight.
    is_endless: bool
    kept: deque[Kept] = field(default_factory=deque)
    #: The batches that are no longer kept, and those that anyone has asked for.
    dropped: int = 0
    asked: int = 0
    ahead: int = _LEAST_AHEAD
    #: The message after the last batch.
    ending: bytes | None = None
    seats: list[Cursor] = field(default_factory=list)
    read_by: set[_Trial] = field(default_factory=set)

    @property
    def made(self) -> int:
        return self.dropped + len(self.kept)


@dataclass(eq=False)
class Cursor:
    """A trial's place in a pass."""

    at: _Pass
    position: int = 0
    moved: float = field(default_factory=time.monotonic)
    #: The message for a trial that can read no further.
    refusal: bytes | None = None


class Passes:
    def __init__(self, source: Source, limits: Limits, trials: int) -> None:
        self._source, self._limits, self._expected = source, limits, trials
        self.store = BatchStore(limits)
        self._changed = threading.Condition()
        self._trials: defaultdict[str, _Trial] = defaultdict(_Trial)
        self._passes: list[_Pass] = []
        #: In the order in which they began. A pass that was dropped stays until its thread ends.
        self._makers: dict[_Pass, threading.Thread] = {}
        self._is_used_up = self._is_closed = False

    @contextlib.contextmanager
    def training(self, reader: str) -> Iterator[None]:
        """For so long, passes that the trial will come to are kept for it."""
        with self._changed:
            self._trials[reader].is_training += 1
        try:
            yield
        finally:
            with self._changed:
                self._trials[reader].is_training -= 1
                self._drop_idle()

    @contextlib.contextmanager
    def reading(self, hello: Hello) -> Iterator[Cursor]:
        assert hello.request is not None
        with self._changed:
            trial = self._trials[hello.reader]
            trial.request = self._source.essence(hello.request)
            seat = self._join(trial, trial.request)
            if not hello.is_peek:
                seat.at.read_by.add(trial)
                trial.is_reading += 1
            self._drop_idle()
        try:
            yield seat
        finally:
            with self._changed:
                if seat in seat.at.seats:
                    seat.at.seats.remove(seat)
                trial.is_reading -= not hello.is_peek
                self._drop_idle()

    def take(self, seat: Cursor) -> bytes:
        """The next message for this seat, as soon as there is one."""
        at = seat.at
        with self._changed:
            at.asked = max(at.asked, seat.position + 1)
            self._changed.notify_all()
            self._changed.wait_for(lambda: seat.refusal or seat.position < at.made or at.ending)
            if seat.refusal or seat.position == at.made:
                return seat.refusal or at.ending or encoding.END_OF_PASS
            data = self.store.get(at.kept[seat.position - at.dropped])
            seat.position, seat.moved = seat.position + 1, time.monotonic()
            if at.dropped:
                self._trim(at)
            self._changed.notify_all()
            return data

    def close(self) -> list[threading.Thread]:
        """Drop everything. Returns the threads, each of which ends when the data set lets it."""
        with self._changed:
            self._is_closed = True
            for each in list(self._passes):
                self._drop(each)
            return list(self._makers.values())

    def _join(self, trial: _Trial, request: PassRequest) -> Cursor:
        replays = self._source.runs_once
        for each in self._passes:
            if each.request == request and not each.dropped:
                has_failed = each.ending not in (None, encoding.END_OF_PASS)
                if replays or not (has_failed or trial in each.read_by):
                    break
        else:
            each = _Pass(request, bool(request.steps) and self._source.length is None)
            if self._is_closed or self._is_used_up:
                return Cursor(each, refusal=_refusal(_ENDED if self._is_closed else _USED_UP))
            self._is_used_up = replays
            self._passes.append(each)
            self._makers[each] = maker = threading.Thread(
                target=self._make, args=(each,), name="manyfit-pipeline-pass", daemon=True
            )
            maker.start()
        each.seats.append(Cursor(each))
        return each.seats[-1]

    def _make(self, at: _Pass) -> None:
        ending = None
        try:
            with contextlib.closing(self._source.batches(at.request)) as made:
                while ending is None and self._wait_for_demand(at):
                    try:
                        self._add(at, encoding.encode(next(made)))
                    except StopIteration:
                        ending = encoding.END_OF_PASS
        except BaseException as error:  # Even `sys.exit()` must not leave the readers waiting.
            ending = encoding.encode_error(error)
        with self._changed:
            at.ending = ending
            del self._makers[at]
            self._changed.notify_all()

    def _add(self, at: _Pass, data: bytes) -> None:
        with self._changed:
            if at in self._passes:
                at.kept.append(self.store.put(data))
                # Slowly at first, since a peek needs no more.
                most = min(self._limits.memory // 4 // len(data), at.asked, _MOST_AHEAD)
                at.ahead = max(most, _LEAST_AHEAD)
                self._changed.notify_all()

    def _wait_for_demand(self, at: _Pass) -> bool:
        """False if the pass was dropped meanwhile."""
        with self._changed:
            while at in self._passes:
                line = self._line()
                # The next pass cannot start until this one is made, however slowly it is read.
                is_in_the_way = len(line) > 1 and line[0] is at
                if is_in_the_way and not at.seats:
                    self._drop(at)
                elif at in line[1:] or not (is_in_the_way or at.made < at.asked + at.ahead):
                    self._changed.wait()
                elif self._make_room():
                    return True
                elif at.seats:
                    slowest = min(at.seats, key=lambda seat: seat.position)
                    if at.made - slowest.position < _LEAST_AHEAD:
                        return True
                    self._wait_for(slowest, holds_up=is_in_the_way or at.asked > at.made)
            return False

    def _line(self) -> list[_Pass]:
        """The passes that are made one after the other. An endless one would never make way."""
        return [each for each in self._makers if self._source.is_serial and not each.is_endless]

    def _wait_for(self, slowest: Cursor, *, holds_up: bool) -> None:
        left = slowest.moved + self._limits.patience - time.monotonic()
        if left > 0 or not holds_up:
            self._changed.wait(left if holds_up else None)
        else:
            slowest.refusal = _refusal(_LEFT_BEHIND.format(self._limits.patience))
            slowest.at.seats.remove(slowest)

    def _make_room(self) -> bool:
        if not self.store.is_full:
            return True
        for each in [each for each in self._passes if not self._is_awaited(each)]:
            self._trim(each)
        self.store.spill()
        for each in self._passes[::-1]:
            if self.store.is_full:
                self._trim(each)
                self.store.spill()
        return not self.store.is_full

    def _is_awaited(self, at: _Pass) -> bool:
        """Whether a trial is likely to join."""
        return not at.dropped and (
            self._source.runs_once
            or self._more_are_starting()
            or any(
                trial.is_training
                and trial not in at.read_by
                and not (at.is_endless and trial.is_reading)
                and (trial.request is None or trial.request.may_lead_to(at.request))
                for trial in self._trials.values()
            )
        )

    def _more_are_starting(self) -> bool:
        first = next(iter(self._trials.values()))
        has_just_begun = time.monotonic() < first.since + _STARTING_TIME
        return has_just_begun and len(self._trials) < self._expected

    def _trim(self, at: _Pass) -> None:
        """Drop what all its readers have read, after which nobody can join."""
        if not at.seats:
            self._drop(at)
            return
        for _ in range(min(seat.position for seat in at.seats) - at.dropped):
            self.store.discard(at.kept.popleft())
            at.dropped += 1

    def _drop_idle(self) -> None:
        """A whole pass stays while there is room, for the trials that have yet to start."""
        idle = [each for each in self._passes if not each.seats]
        unfinished = [each for each in idle if each.ending is None]
        awaited = list(filter(self._is_awaited, unfinished))[:_MOST_IDLE_UNFINISHED]
        for number, each in enumerate(idle):
            if each.dropped or (number >= _MOST_IDLE if each.ending else each not in awaited):
                self._drop(each)
        self._changed.notify_all()

    def _drop(self, at: _Pass) -> None:
        self._passes.remove(at)
        for seat in at.seats:
            seat.refusal = _refusal(_ENDED)
        while at.kept:
            self.store.discard(at.kept.popleft())
        self._changed.notify_all()


def _refusal(text: str) -> bytes:
    return encoding.encode_error(RuntimeError(text))


_ENDED = "The data pipeline has ended, with the call of `fit` that it belonged to."
_USED_UP = (
    "A generator runs only once, and it has yielded more than can be kept for this trial to read "
    "from the start. Pass the function that makes it, as in `x=lambda: batches(...)`, or "
    "`tf.data.Dataset.from_generator(...)` or a `keras.utils.PyDataset`."
)
_LEFT_BEHIND = (
    "This trial read no batch for {:g} s while others waited for it, and there was no more room "
    "to keep its batches. Point TMPDIR at a disk with more room, or pass a function that returns "
    "the data set, so that each trial has its own."
)
