"""Replicates shared memory: each host has one copy of the blocks that its workers were given.

Nothing reports that the caller has written to a shared array. So whenever one is serialized again,
its blocks are hashed, and those that differ from the host's are sent again.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from manyfit.cluster.host_channel import PACKET_BYTES, HostChannel
from manyfit.cluster.messages import DropSegment, WriteBlock
from manyfit.data import Segment
from manyfit.data.allocation import replicate
from manyfit.data.segments import BLOCK

#: For each block, its stamp and its hash at that time. All hosts share these hashes.
_hashes: weakref.WeakKeyDictionary[Segment, dict[int, tuple[int, bytes]]]
_hashes = weakref.WeakKeyDictionary()
_hashing = threading.Lock()


class _Replica:
    """The caller's record of what a host has of one segment."""

    def __init__(self, segment: Segment, channel: HostChannel) -> None:
        self.stamps = np.zeros_like(segment.stamps)
        self.hashes: dict[int, bytes] = {}
        self.drop = weakref.finalize(segment, channel.post, DropSegment(segment.id))
        self.drop.atexit = False


class Replicator:
    """Sends segments from the caller to one host."""

    def __init__(self, channel: HostChannel) -> None:
        self._channel = channel
        self._replicas: weakref.WeakKeyDictionary[Segment, _Replica] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def send(self, segments: Iterable[Segment], is_wanted: Callable[[], bool]) -> None:
        """Bring the host up to date, ahead of whatever is posted next."""
        for segment in segments:
            with self._lock:
                if segment not in self._replicas:
                    self._replicas[segment] = _Replica(segment, self._channel)
                self._update(self._replicas[segment], segment, is_wanted)

    def reset(self) -> None:
        """Have a host that ran out of room free all segments. They are sent again when needed."""
        with self._lock:
            while self._replicas:
                self._replicas.popitem()[1].drop()

    def close(self) -> None:
        for replica in list(self._replicas.values()):
            replica.drop.detach()

    def _update(self, replica: _Replica, segment: Segment, is_wanted: Callable[[], bool]) -> None:
        stamps = segment.stamps.copy()
        due = np.flatnonzero(
            stamps != replica.stamps if segment.may_change else replica.stamps == 0
        )
        if not len(due):
            return
        view, needed = segment.peek(), min(len(due) * BLOCK, segment.size)
        for count, block in enumerate(due.tolist(), 1):
            if not is_wanted():
                return
            stamp, remote_hash = int(stamps[block]) or -1, replica.hashes.get(block)
            content = view[block * BLOCK : (block + 1) * BLOCK]
            if remote_hash is None or remote_hash != _current_hash(segment, block, stamp, content):
                data = content.tobytes()
                if segment.may_change:  # Hash the copy, since the caller may write meanwhile.
                    replica.hashes[block] = _hash(data)
                self._channel.post(
                    WriteBlock(segment.id, segment.size, needed, block * BLOCK, data)
                )
                if count % (PACKET_BYTES // BLOCK) == 0:
                    self._channel.wait_until_sent()
            replica.stamps[block] = stamp


def _current_hash(segment: Segment, block: int, stamp: int, content: Any) -> bytes:
    with _hashing:
        known = _hashes.setdefault(segment, {})
        if block not in known or known[block][0] != stamp:
            known[block] = stamp, _hash(content)
        return known[block][1]


def _hash(data: Any) -> bytes:
    return hashlib.sha1(data, usedforsecurity=False).digest()


class ReplicaStore:
    """Keeps the segments that a host has been sent."""

    def __init__(self) -> None:
        #: A segment, or why there is no room for it.
        self._segments: dict[str, Segment | str] = {}

    def write(self, block: WriteBlock) -> None:
        try:
            if block.segment not in self._segments:
                self._segments[block.segment] = replicate(block.segment, block.size, block.needed)
            if isinstance(segment := self._segments[block.segment], Segment):
                segment.write(block.offset, memoryview(block.data))
        except (MemoryError, OSError) as error:
            self._segments[block.segment] = str(error)

    def named(self, id: str) -> Segment:
        segment = self._segments.get(id, "It has run out of room for another array.")
        if isinstance(segment, str):
            raise MemoryError(segment)
        return segment

    def drop(self, id: str) -> None:
        self._segments.pop(id, None)
