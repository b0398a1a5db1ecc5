"""Makes the passes through a data set as they are read, and makes room for them.

A trial reads a pass from its first batch to its last, so however the data set shuffles, it gets
each row once. Each pass is made by a thread, a little ahead of its fastest reader.

When memory is full, in this order:

1. What no trial will read is dropped.
2. New chunks go to disk.
3. What is kept only in case a trial joins is dropped, the latest pass first.
4. A pass waits for its slowest reader, and gives up on one that has stopped reading.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from manyfit.serialization import Failure
from manyfit.training.batches.pipeline.claims import Claims, Cursor, Pass, Reader
from manyfit.training.batches.pipeline.encoding import CHUNK_BATCHES, Batch, OpenChunk
from manyfit.training.batches.pipeline.messages import Hello
from manyfit.training.batches.pipeline.sources import Source
from manyfit.training.batches.pipeline.store import SEGMENTS, ChunkStore, Limits, StoredChunk

#: A pass is a chunk ahead of its fastest reader, or up to so many batches where chunks are short.
_BATCHES_AHEAD = 16
#: However full the store is, a pass may be so many chunks ahead of its slowest reader.
_MIN_LEAD = 2
#: How many passes are kept without a reader. An unfinished one holds a thread and buffers.
_MAX_IDLE, _MAX_IDLE_UNFINISHED = 1024, 4


class Passes:
    def __init__(self, source: Source, limits: Limits, trials: int) -> None:
        self._source, self._limits = source, limits
        self.store = ChunkStore(limits)
        self._claims = Claims(trials, replays=source.runs_once)
        self._changed = threading.Condition()
        #: The oldest first.
        self._passes: dict[Pass, None] = {}
        #: The thread of each pass, the oldest first. A dropped pass stays until its thread ends.
        self._producers: dict[Pass, threading.Thread] = {}
        self._is_used_up = self._is_closed = False

    @contextlib.contextmanager
    def training(self, hello: Hello) -> Iterator[None]:
        """Keep, for the length of the block, the passes that this trial will come to."""
        with self._changed:
            self._claims.expected -= hello.absent
            reader = Reader() if hello.absent else self._claims.readers[hello.reader]
            reader.is_training += 1
        try:
            yield
        finally:
            with self._changed:
                reader.is_training -= 1
                self._drop_idle()

    @contextlib.contextmanager
    def reading(self, hello: Hello) -> Iterator[Cursor]:
        """Yield a cursor at the start of a pass that suits the request."""
        assert hello.request is not None
        with self._changed:
            reader = self._claims.readers[hello.reader]
            reader.request = self._source.cache_key(hello.request)
            reader.number = hello.request.pass_number
            cursor = self._join(reader, hello.request.steps, hello.is_peek)
            if not hello.is_peek:
                cursor.pass_.read_by.add(reader)
                reader.is_reading += 1
            self._drop_idle()
        try:
            yield cursor
        finally:
            with self._changed:
                if cursor in cursor.pass_.cursors:
                    cursor.pass_.cursors.remove(cursor)
                reader.is_reading -= not hello.is_peek
                self._drop_idle()

    def take(self, cursor: Cursor) -> StoredChunk | Failure | None:
        """Return the cursor's next chunk as soon as there is one, or None after the last."""
        pass_ = cursor.pass_
        with self._changed:
            if cursor.is_peek:
                pass_.peeked = max(pass_.peeked, cursor.position + 1)
            else:
                pass_.asked = max(pass_.asked, cursor.position + 1)
            self._changed.notify_all()
            while not self._changed.wait_for(
                lambda: cursor.failure or cursor.position < pass_.made or pass_.has_ended,
                self._limits.patience,
            ):
                self._seal(pass_)
            if cursor.failure or cursor.position == pass_.made:
                return cursor.failure or pass_.failure
            chunk = pass_.chunks[cursor.position - pass_.dropped]
            cursor.position, cursor.last_read = cursor.position + 1, time.monotonic()
            if pass_.dropped:
                self._trim(pass_)
            self._changed.notify_all()
            return chunk

    def close(self) -> list[threading.Thread]:
        """Drop all passes, and return their threads, which end when the data set lets them."""
        with self._changed:
            self._is_closed = True
            for each in list(self._passes):
                self._drop(each)
            return list(self._producers.values())

    def _join(self, reader: Reader, steps: int | None, is_peek: bool) -> Cursor:
        assert reader.request is not None
        if (pass_ := self._claims.pass_for(reader, self._passes)) is None:
            is_endless = bool(reader.request.steps) and self._source.length is None
            # A validation may want no more than its `steps` of the pass.
            open_chunk = OpenChunk(steps or CHUNK_BATCHES, self._limits.memory // SEGMENTS)
            pass_ = Pass(reader.request, reader.number, is_endless, open_chunk)
            if self._is_closed or self._is_used_up:
                failure = _failure(_ENDED if self._is_closed else _USED_UP)
                return Cursor(pass_, is_peek, failure=failure)
            self._is_used_up = self._source.runs_once
            self._passes[pass_] = None
            self._producers[pass_] = producer = threading.Thread(
                target=self._produce, args=(pass_,), name="manyfit-pipeline-pass", daemon=True
            )
            producer.start()
        pass_.cursors.append(Cursor(pass_, is_peek))
        return pass_.cursors[-1]

    def _produce(self, pass_: Pass) -> None:
        failure = None
        try:
            with contextlib.closing(self._source.batches(pass_.request)) as batches:
                while self._wait_for_demand(pass_) and self._fill_a_chunk(pass_, batches):
                    pass
        except BaseException as raised:  # Even `sys.exit()` must not leave the readers waiting.
            failure = Failure.capture(raised)
        with self._changed:
            try:
                self._seal(pass_)
            except (OSError, MemoryError) as raised:
                failure = failure or Failure.capture(raised)
            pass_.open_chunk, pass_.failure = None, failure
            del self._producers[pass_]
            self._changed.notify_all()

    def _fill_a_chunk(self, pass_: Pass, batches: Iterator[Any]) -> bool:
        """Add batches until a chunk is done or nobody reads. Return False at the pass's end."""
        chunk, made = pass_.open_chunk, pass_.made
        assert chunk is not None
        for batch in map(Batch, batches):
            with self._changed:
                if pass_ not in self._passes:
                    return False
                if not chunk.suits(batch):
                    self._seal(pass_)
                chunk.add(batch)
                if chunk.is_full or (not pass_.asked and pass_.made < pass_.peeked):
                    self._seal(pass_)
                if pass_.made > made or not pass_.cursors:
                    return True
        return False

    def _seal(self, pass_: Pass) -> None:
        """Make a chunk of the batches that have come since the last, however few."""
        if (chunk := pass_.open_chunk) is None or not chunk.count or pass_ not in self._passes:
            return
        pass_.chunks.append(stored := self.store.put(chunk.pieces()))
        # Work ahead slowly at first, since a reader may want no more.
        most = self._limits.memory // 4 // stored.size, pass_.asked, _BATCHES_AHEAD // chunk.count
        pass_.ahead = max(min(most), 1)
        chunk.clear()
        self._free_memory()
        self._changed.notify_all()

    def _wait_for_demand(self, pass_: Pass) -> bool:
        """Wait until the pass needs another chunk. Return False if it was dropped meanwhile."""
        with self._changed:
            while pass_ in self._passes:
                queue = self._serial_queue()
                # The next pass cannot start until this one is made, however slowly it is read.
                blocks_next = len(queue) > 1 and queue[0] is pass_
                if blocks_next and not (pass_.cursors or pass_.is_in_demand):
                    self._drop(pass_)
                elif pass_ in queue[1:] or not (blocks_next or pass_.is_in_demand):
                    self._changed.wait()
                elif self._make_room():
                    return pass_ in self._passes
                elif pass_.cursors:
                    slowest = min(pass_.cursors, key=lambda cursor: cursor.position)
                    if pass_.made - slowest.position < _MIN_LEAD:
                        return True
                    is_asked = max(pass_.asked, pass_.peeked) > pass_.made
                    self._wait_for(slowest, holds_up=blocks_next or is_asked)
            return False

    def _serial_queue(self) -> list[Pass]:
        """Return the passes that are made one after another. An endless one would block them."""
        return [each for each in self._producers if self._source.is_serial and not each.is_endless]

    def _wait_for(self, slowest: Cursor, *, holds_up: bool) -> None:
        left = slowest.last_read + self._limits.stall_timeout - time.monotonic()
        if left > 0 or not holds_up:
            self._changed.wait(left if holds_up else None)
        else:
            slowest.failure = _failure(_LEFT_BEHIND.format(self._limits.stall_timeout))
            slowest.pass_.cursors.remove(slowest)

    def _free_memory(self) -> None:
        if self.store.is_memory_full:
            for each in [each for each in self._passes if not self._claims.is_awaited(each)]:
                self._trim(each)

    def _make_room(self) -> bool:
        self._free_memory()
        if self.store.is_full:
            for each in self._claims.least_needed_first(self._passes):
                if self.store.is_full:
                    self._trim(each)
        return not self.store.is_full

    def _trim(self, pass_: Pass) -> None:
        """Drop the chunks that all readers of the pass have read. Nobody can join it then."""
        if not pass_.cursors:
            self._drop(pass_)
            return
        for _ in range(min(cursor.position for cursor in pass_.cursors) - pass_.dropped):
            self._claims.note_loss(pass_)
            self.store.discard(pass_.chunks.popleft())
            pass_.dropped += 1

    def _drop_idle(self) -> None:
        """Drop passes that nobody reads, except the earliest of those that somebody may."""
        idle = [each for each in self._passes if not each.cursors]
        unfinished = [each for each in idle if not each.has_ended]
        whole = [each for each in idle if each.has_ended and not each.dropped]
        if len(whole) > _MAX_IDLE:
            whole.sort(key=self._claims.is_awaited, reverse=True)
        kept = set(whole[:_MAX_IDLE])
        for is_wanted in self._claims.is_for_latecomers, self._claims.is_for_laggards:
            kept.update(list(filter(is_wanted, unfinished))[:_MAX_IDLE_UNFINISHED])
        for each in idle:
            if each not in kept:
                self._drop(each)
        self._changed.notify_all()

    def _drop(self, pass_: Pass) -> None:
        self._claims.note_loss(pass_)
        del self._passes[pass_]
        for cursor in pass_.cursors:
            cursor.failure = _failure(_ENDED)
        while pass_.chunks:
            self.store.discard(pass_.chunks.popleft())
        self._changed.notify_all()


def _failure(text: str) -> Failure:
    return Failure.capture(RuntimeError(text))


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
