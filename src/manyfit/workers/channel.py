"""Messages over a link.

On the wire: an envelope with its length, which holds the message's header and small frames and
describes the rest; the descriptors of shared memory; and the large frames, straight from their
buffers.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from manyfit.serialization import Payload
from manyfit.workers.messages import Message, Undelivered

if TYPE_CHECKING:
    from manyfit.data import Segment
    from manyfit.system.process.link import Link

_LENGTH_BYTES = 8
# An envelope is padded to this size, so that one read takes most messages whole and none too much.
_BLOCK = 1024
# Copying a frame of up to this size into the envelope costs less than another write.
_SMALL_FRAME = 1 << 16


class Channel:
    """One end of the connection between a caller and a worker."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._sent_by_name: dict[str, Segment] = {}

    def send(self, message: Message) -> None:
        segments: dict[str, Segment] = {}
        large: list[memoryview] = []
        layout = []
        for payload in message.payloads:
            names = []
            for segment in payload.segments:
                segments[segment.id] = segment
                names.append(segment.id)
            layout.append(([_inline_or_size(frame, large) for frame in payload.frames], names))
        memory, descriptors = [], []
        for segment in segments.values():
            memory.append((segment.id, segment.size, segment.descriptor is not None))
            if segment.descriptor is None:
                self._sent_by_name[segment.id] = segment
            else:
                descriptors.append(segment.descriptor)

        envelope = pickle.dumps((message.header(), layout, memory), 5)
        envelope = len(envelope).to_bytes(_LENGTH_BYTES, "little") + envelope
        try:
            self._write(memoryview(envelope.ljust(_BLOCK)))
            if descriptors:
                self._link.write_descriptors(descriptors)
            for frame in large:
                self._write(frame)
        except OSError as error:
            raise Undelivered from error

    def receive(self) -> Message:
        block = self._read(_BLOCK)
        beyond = _LENGTH_BYTES + int.from_bytes(block[:_LENGTH_BYTES], "little") - _BLOCK
        envelope = block[_LENGTH_BYTES:] + (self._read(beyond) if beyond > 0 else b"")
        header, layout, memory = pickle.loads(envelope)
        segments = self._adopt(memory) if memory else {}
        payloads = []
        for frames, names in layout:
            for index, frame in enumerate(frames):
                if type(frame) is int:
                    frames[index] = self._read(frame)
            payloads.append(Payload(frames, map(segments.__getitem__, names)))
        return Message.from_header(header, payloads)

    def readable(self, within: float = 0) -> bool:
        return self._link.readable(within)

    def release_segments(self) -> None:
        """Let go of the segments sent by name. Call it when the other end has read everything.

        A descriptor keeps its memory alive on the way. A name does not, so the sender has to.
        """
        self._sent_by_name.clear()

    def _adopt(self, memory: Sequence[tuple[str, int, bool]]) -> dict[str, Segment]:
        from manyfit.data import Segment  # Not at the top, since it imports numpy.

        count = sum(has_descriptor for _, _, has_descriptor in memory)
        try:
            descriptors = self._link.read_descriptors(count)[::-1] if count else []
        except OSError as error:
            raise EOFError from error
        try:
            return {
                name: Segment.adopt(name, size, descriptors.pop() if has_descriptor else None)
                for name, size, has_descriptor in memory
            }
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _write(self, data: memoryview) -> None:
        while data:
            data = data[self._link.write(data) :]

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        missing = memoryview(data)
        try:
            while missing and (count := self._link.read_into(missing)):
                missing = missing[count:]
        except ConnectionResetError as error:  # How Linux tells of a close with data unread.
            raise Undelivered from error
        except OSError as error:
            raise EOFError from error
        if missing:
            raise EOFError
        return data


def _inline_or_size(frame: Any, large: list[memoryview]) -> bytes | int:
    if isinstance(frame, bytes) and len(frame) <= _SMALL_FRAME:
        return frame
    view = pickle.PickleBuffer(frame).raw()
    large.append(view)
    return view.nbytes
