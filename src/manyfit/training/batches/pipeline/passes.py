"""Decides who reads which pass through a data set, and what is kept for whom.

A trial reads a pass from its first batch to its last, so however the data set shuffles, it gets
each row once. It joins any pass that it has not read and whose beginning is still kept; otherwise
a new one starts. Each pass is made by a thread, a little ahead of its fastest reader.

When memory is full, in this order:

1. What no training trial will read is dropped.
2. The rest goes to disk.
3. What is kept only in case a trial joins is dropped.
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
from manyfit.training.batches.pipeline.store import BatchStore, Limits, StoredBatch

#: How many batches a pass is ahead of its fastest reader: more where they are small.
_MIN_AHEAD, _MAX_AHEAD = 2, 16
#: How many passes are kept without a reader. An unfinished one holds a thread and buffers.
_MAX_IDLE, _MAX_IDLE_UNFINISHED = 256, 4
#: Workers that start together are ready this many seconds apart, at most.
_STARTUP_SECONDS = 30.0


@dataclass(eq=False)
class _ReaderState:
    #: These are counts, since a trial's new connection may be served before the end of its old one.
    is_training: int = 0
    is_reading: int = 0
    joined_at: float = field(default_factory=time.monotonic)
    request: PassRequest | None = None


@dataclass(eq=False)
class _Pass:
    request: PassRequest
    #: True if the pass has no known end, and is read so many steps at a time.
    is_endless: bool
    batches: deque[StoredBatch] = field(default_factory=deque)
    #: How many batches are no longer kept, and how many the fastest reader has asked for.
    dropped: int = 0
    asked: int = 0
    ahead: int = _MIN_AHEAD
    #: The message after the last batch.
    last_message: bytes | None = None
    cursors: list[Cursor] = field(default_factory=list)
    read_by: set[_ReaderState] = field(default_factory=set)

    @property
    def made(self) -> int:
        return self.dropped + len(self.batches)


@dataclass(eq=False)
class Cursor:
    """A trial's place in a pass."""

    pass_: _Pass
    position: int = 0
    last_read: float = field(default_factory=time.monotonic)
    #: The message for a trial that can read no further.
    error: bytes | None = None


class Passes:
    def __init__(self, source: Source, limits: Limits, trials: int) -> None:
        self._source, self._limits, self._expected = source, limits, trials
        self.store = BatchStore(limits)
        self._changed = threading.Condition()
        self._trials: defaultdict[str, _ReaderState] = defaultdict(_ReaderState)
        self._passes: list[_Pass] = []
        #: The thread of each pass, the oldest first. A dropped pass stays until its thread ends.
        self._producers: dict[_Pass, threading.Thread] = {}
        self._is_used_up = self._is_closed = False

    @contextlib.contextmanager
    def training(self, reader: str) -> Iterator[None]:
        """Keep, for the length of the block, the passes that this trial will come to."""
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
        """Yield a cursor at the start of a pass that suits the request."""
        assert hello.request is not None
        with self._changed:
            trial = self._trials[hello.reader]
            trial.request = self._source.cache_key(hello.request)
            cursor = self._join(trial, trial.request)
            if not hello.is_peek:
                cursor.pass_.read_by.add(trial)
                trial.is_reading += 1
            self._drop_idle()
        try:
            yield cursor
        finally:
            with self._changed:
                if cursor in cursor.pass_.cursors:
                    cursor.pass_.cursors.remove(cursor)
                trial.is_reading -= not hello.is_peek
                self._drop_idle()

    def take(self, cursor: Cursor) -> bytes:
        """Return the next message for this cursor, as soon as there is one."""
        pass_ = cursor.pass_
        with self._changed:
            pass_.asked = max(pass_.asked, cursor.position + 1)
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: cursor.error or cursor.position < pass_.made or pass_.last_message
            )
            if cursor.error or cursor.position == pass_.made:
                return cursor.error or pass_.last_message or encoding.END_OF_PASS
            data = self.store.get(pass_.batches[cursor.position - pass_.dropped])
            cursor.position, cursor.last_read = cursor.position + 1, time.monotonic()
            if pass_.dropped:
                self._trim(pass_)
            self._changed.notify_all()
            return data

    def close(self) -> list[threading.Thread]:
        """Drop all passes, and return their threads, which end when the data set lets them."""
        with self._changed:
            self._is_closed = True
            for each in list(self._passes):
                self._drop(each)
            return list(self._producers.values())

    def _join(self, trial: _ReaderState, request: PassRequest) -> Cursor:
        replays = self._source.runs_once
        for each in self._passes:
            if each.request == request and not each.dropped:
                has_failed = each.last_message not in (None, encoding.END_OF_PASS)
                if replays or not (has_failed or trial in each.read_by):
                    break
        else:
            each = _Pass(request, bool(request.steps) and self._source.length is None)
            if self._is_closed or self._is_used_up:
                return Cursor(each, error=_error_message(_ENDED if self._is_closed else _USED_UP))
            self._is_used_up = replays
            self._passes.append(each)
            self._producers[each] = producer = threading.Thread(
                target=self._produce, args=(each,), name="manyfit-pipeline-pass", daemon=True
            )
            producer.start()
        each.cursors.append(Cursor(each))
        return each.cursors[-1]

    def _produce(self, pass_: _Pass) -> None:
        last_message = None
        try:
            with contextlib.closing(self._source.batches(pass_.request)) as made:
                while last_message is None and self._wait_for_demand(pass_):
                    try:
                        self._add(pass_, encoding.encode(next(made)))
                    except StopIteration:
                        last_message = encoding.END_OF_PASS
        except BaseException as raised:  # Even `sys.exit()` must not leave the readers waiting.
            last_message = encoding.encode_error(raised)
        with self._changed:
            pass_.last_message = last_message
            del self._producers[pass_]
            self._changed.notify_all()

    def _add(self, pass_: _Pass, data: bytes) -> None:
        with self._changed:
            if pass_ in self._passes:
                pass_.batches.append(self.store.put(data))
                # Work ahead slowly at first, since a peek needs no more.
                most = min(self._limits.memory // 4 // len(data), pass_.asked, _MAX_AHEAD)
                pass_.ahead = max(most, _MIN_AHEAD)
                self._changed.notify_all()

    def _wait_for_demand(self, pass_: _Pass) -> bool:
        """Wait until the pass needs another batch. Return False if it was dropped meanwhile."""
        with self._changed:
            while pass_ in self._passes:
                queue = self._serial_queue()
                # The next pass cannot start until this one is made, however slowly it is read.
                blocks_next = len(queue) > 1 and queue[0] is pass_
                if blocks_next and not pass_.cursors:
                    self._drop(pass_)
                elif pass_ in queue[1:] or not (
                    blocks_next or pass_.made < pass_.asked + pass_.ahead
                ):
                    self._changed.wait()
                elif self._make_room():
                    return True
                elif pass_.cursors:
                    slowest = min(pass_.cursors, key=lambda cursor: cursor.position)
                    if pass_.made - slowest.position < _MIN_AHEAD:
                        return True
                    self._wait_for(slowest, holds_up=blocks_next or pass_.asked > pass_.made)
            return False

    def _serial_queue(self) -> list[_Pass]:
        """Return the passes that are made one after another. An endless one would block them."""
        return [each for each in self._producers if self._source.is_serial and not each.is_endless]

    def _wait_for(self, slowest: Cursor, *, holds_up: bool) -> None:
        left = slowest.last_read + self._limits.stall_timeout - time.monotonic()
        if left > 0 or not holds_up:
            self._changed.wait(left if holds_up else None)
        else:
            slowest.error = _error_message(_LEFT_BEHIND.format(self._limits.stall_timeout))
            slowest.pass_.cursors.remove(slowest)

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

    def _is_awaited(self, pass_: _Pass) -> bool:
        """Return whether a trial is likely to join the pass."""
        return not pass_.dropped and (
            self._source.runs_once
            or self._more_are_starting()
            or any(
                trial.is_training
                and trial not in pass_.read_by
                and not (pass_.is_endless and trial.is_reading)
                and (trial.request is None or trial.request.may_lead_to(pass_.request))
                for trial in self._trials.values()
            )
        )

    def _more_are_starting(self) -> bool:
        first = next(iter(self._trials.values()))
        has_just_begun = time.monotonic() < first.joined_at + _STARTUP_SECONDS
        return has_just_begun and len(self._trials) < self._expected

    def _trim(self, pass_: _Pass) -> None:
        """Drop the batches that all readers of the pass have read. Nobody can join it then."""
        if not pass_.cursors:
            self._drop(pass_)
            return
        for _ in range(min(cursor.position for cursor in pass_.cursors) - pass_.dropped):
            self.store.discard(pass_.batches.popleft())
            pass_.dropped += 1

    def _drop_idle(self) -> None:
        """Drop passes that nobody reads, except a few for the trials that have yet to start."""
        idle = [each for each in self._passes if not each.cursors]
        unfinished = [each for each in idle if each.last_message is None]
        awaited = list(filter(self._is_awaited, unfinished))[:_MAX_IDLE_UNFINISHED]
        for number, each in enumerate(idle):
            if each.dropped or (number >= _MAX_IDLE if each.last_message else each not in awaited):
                self._drop(each)
        self._changed.notify_all()

    def _drop(self, pass_: _Pass) -> None:
        self._passes.remove(pass_)
        for cursor in pass_.cursors:
            cursor.error = _error_message(_ENDED)
        while pass_.batches:
            self.store.discard(pass_.batches.popleft())
        self._changed.notify_all()


def _error_message(text: str) -> bytes:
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
