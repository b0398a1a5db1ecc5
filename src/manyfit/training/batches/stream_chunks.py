"""The chunks of a pipeline, which a group of trials reads once."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Protocol

from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from manyfit.training.batches.base import ChunkRequest, ChunkSource, Position
from manyfit.training.batches.chunks import Chunk, batches_to_a_chunk
from manyfit.training.batches.epochs import ASSUMED_STEPS, chunks_of_an_epoch
from manyfit.training.batches.fast_forward import skip_an_epoch
from manyfit.training.batches.pipeline import BatchReader, PassRequest
from manyfit.training.batches.pipeline.messages import EPOCH_BEGIN, EPOCH_END
from manyfit.training.compat.keras_api import BACKEND, unbuilt_parts


class Stream(Protocol):
    """What the chunks need of their `StreamBatches`."""

    request: PassRequest
    #: True for validation data, whose every epoch begins a pass.
    restarts: bool

    @property
    def key(self) -> str: ...

    @property
    def count(self) -> int | None: ...

    def note(self, hook: str) -> None: ...

    def peek(self) -> list[Any]: ...

    def prepared_chunk(self, chunk: Chunk) -> Chunk: ...

    def give_up_reader(self) -> BatchReader: ...

    def disconnect(self) -> None: ...


class StreamChunks(ChunkSource):
    """One trial's place in a pipeline. The trials of a group have one `_Reading` between them."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._reading: _Reading | None = None
        self._is_held = False

    @property
    def key(self) -> str:
        return self._stream.key

    @property
    def steps_per_epoch(self) -> int:
        known = [each for each in (self._stream.request.steps, self._stream.count) if each]
        return min(known, default=ASSUMED_STEPS)

    def samples(self) -> list[Any]:
        return [self._sample]

    def open(self, model: Any, position: Position) -> None:
        self._is_held = position.is_held
        looks_at_a_batch = BACKEND == "torch" and unbuilt_parts(model) - {"optimizer"}
        if looks_at_a_batch and not self._stream.restarts:
            self._stream.note(EPOCH_BEGIN + EPOCH_END)

    def chunks(self, request: ChunkRequest) -> Iterator[Chunk]:
        reading = self._reading_at(request.epoch)
        reading.epoch += 1
        join = functools.partial(_joined, longest=request.longest)
        request = dataclasses.replace(request, may_read_ahead=True)  # No hook can steer a pipeline.
        try:
            yield from chunks_of_an_epoch(reading.iterator, request, join)
        finally:
            reading.end_epoch()

    def starts_a_loader(self, epoch: int) -> bool:
        return self._reading_at(epoch).starts_a_pass

    def ends_a_pass(self, epoch: int) -> bool:
        return self._reading is not None and self._reading.has_ended_a_pass

    def follow(self, leader: ChunkSource, epoch: int) -> None:
        assert isinstance(leader, StreamChunks)
        self._join(leader._reading_at(epoch))
        self._stream.disconnect()

    def pause(self) -> None:
        if self._reading is not None:
            self._reading.disconnect()

    def close(self) -> None:
        self._join(None)

    @functools.cached_property
    def _sample(self) -> Any:
        return self._stream.peek()[0]

    def _reading_at(self, epoch: int) -> _Reading:
        """Return the reading whose next epoch is this one. A trial that lags begins another."""
        if (reading := self._reading) is None or reading.epoch != epoch:
            self._join(reading := _Reading(self._stream))
            while reading.epoch < epoch:
                reading.skip_an_epoch(exactly=not self._is_held)
        return reading

    def _join(self, reading: _Reading | None) -> None:
        if reading is not None:
            reading.trials += 1
        left, self._reading = self._reading, reading
        if left is not None:
            left.trials -= 1
            if not left.trials:
                left.disconnect()


class _Reading(DataAdapter):
    """Gives Keras's iterator each batch as a chunk and an index, and notes the hooks' calls."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._reader = stream, stream.give_up_reader()
        self._request = stream.request
        self.epoch, self.trials, self.has_ended_a_pass = stream.request.pass_number, 0, False
        self.iterator = EpochIterator(self, steps_per_epoch=stream.request.steps)
        if not self._request.hooks:
            self.iterator.reset()

    @property
    def starts_a_pass(self) -> bool:
        return not self._request.steps or self.iterator._current_iterator is None

    def end_epoch(self) -> None:
        # At the end of a pass of known length, Keras begins the next one at once.
        self.has_ended_a_pass = self.iterator._steps_seen == 0
        if self._stream.restarts:
            self.iterator.reset()

    def skip_an_epoch(self, *, exactly: bool) -> None:
        if exactly and self._request.steps and not self._stream.restarts:
            skip_an_epoch(self.iterator, reads_every_batch=True)
        else:
            self.on_epoch_begin()
            self._take_request()
            self.on_epoch_end()
        self.end_epoch()
        self.epoch += 1

    def disconnect(self) -> None:
        """Leave the pass, so that no other trial waits for this one. The next epoch begins one."""
        self.iterator._current_iterator = None
        self._reader.disconnect()

    # As Keras's `DataAdapter`:

    @property
    def num_batches(self) -> int | None:
        return self._stream.count

    def get_numpy_iterator(self) -> Iterator[tuple[Chunk, int]]:
        with contextlib.closing(self._reader.chunks(self._take_request())) as chunks:
            for chunk in map(self._stream.prepared_chunk, chunks):
                yield from ((chunk, index) for index in range(chunk.count))

    def on_epoch_begin(self) -> None:
        self._note(EPOCH_BEGIN)

    def on_epoch_end(self) -> None:
        self._note(EPOCH_END)

    def _note(self, hook: str) -> None:
        self._request = dataclasses.replace(self._request, hooks=self._request.hooks + hook)

    def _take_request(self) -> PassRequest:
        request = self._request
        self._request = dataclasses.replace(request, pass_number=request.pass_number + 1)
        return request


def _joined(items: Iterator[tuple[Chunk, int]], longest: int) -> Iterator[Chunk]:
    """Yield the parts of the chunks that the items lie in, without waiting for a further chunk."""
    start = stop = None
    for chunk, index in items:
        if start is None:
            most = 1 if chunk.form is None else batches_to_a_chunk(chunk.batch(0), longest)
            start, stop = index, min(index + most, chunk.count)
        if index + 1 == stop:
            yield chunk.part(start, start + most)
            start = None
    if start is not None:
        yield chunk.part(start, index + 1)
