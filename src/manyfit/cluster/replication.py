"""Shared memory on other hosts: each has one copy, of the blocks that its workers were given.

Nothing tells us that the caller has written to a shared array. So whenever one is packed again,
its blocks are hashed, and those that differ from the host's are sent again.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from manyfit.cluster.host_channel import PACKET, HostChannel
from manyfit.cluster.messages import Block, Drop
from manyfit.data import Segment
from manyfit.data.allocation import replicate
from manyfit.data.segments import BLOCK

#: For each block, its stamp and its hash at that time. One look serves all hosts.
_hashes: weakref.WeakKeyDictionary[Segment, dict[int, tuple[int, bytes]]]
_hashes = weakref.WeakKeyDictionary()
_hashing = threading.Lock()


class _Copy:
    """What a host has of a segment."""

    def __init__(self, segment: Segment, line: HostChannel) -> None:
        self.stamps = np.zeros_like(segment.stamps)
        self.hashes: dict[int, bytes] = {}
        self.drop = weakref.finalize(segment, line.post, Drop(segment.id))
        self.drop.atexit = False


class Replicator:
    """The caller's side, for one host."""

    def __init__(self, line: HostChannel) -> None:
        self._line = line
        self._copies: weakref.WeakKeyDictionary[Segment, _Copy] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def ship(self, segments: Iterable[Segment], is_wanted: Callable[[], bool]) -> None:
        """Bring the host up to date, ahead of whatever is posted next."""
        for segment in segments:
            with self._lock:
                if segment not in self._copies:
                    self._copies[segment] = _Copy(segment, self._line)
                self._update(self._copies[segment], segment, is_wanted)

    def start_over(self) -> None:
        """The host could not keep something. Let it free all, and get anew what is needed next."""
        with self._lock:
            while self._copies:
                self._copies.popitem()[1].drop()

    def close(self) -> None:
        for copy in list(self._copies.values()):
            copy.drop.detach()

    def _update(self, copy: _Copy, segment: Segment, is_wanted: Callable[[], bool]) -> None:
        stamps = segment.stamps.copy()
        due = np.flatnonzero(stamps != copy.stamps if segment.may_change else copy.stamps == 0)
        if not len(due):
            return
        view, needed = segment.peek(), min(len(due) * BLOCK, segment.size)
        for count, block in enumerate(due.tolist(), 1):
            if not is_wanted():
                return
            stamp, there = int(stamps[block]) or -1, copy.hashes.get(block)
            content = view[block * BLOCK : (block + 1) * BLOCK]
            if there is None or there != _current_hash(segment, block, stamp, content):
                data = content.tobytes()
                if segment.may_change:  # Of what is sent, whatever the caller writes meanwhile.
                    copy.hashes[block] = _hash(data)
                self._line.post(Block(segment.id, segment.size, needed, block * BLOCK, data))
                if count % (PACKET // BLOCK) == 0:
                    self._line.catch_up()
            copy.stamps[block] = stamp


def _current_hash(segment: Segment, block: int, stamp: int, content: Any) -> bytes:
    with _hashing:
        known = _hashes.setdefault(segment, {})
        if block not in known or known[block][0] != stamp:
            known[block] = stamp, _hash(content)
        return known[block][1]


def _hash(data: Any) -> bytes:
    return hashlib.sha1(data, usedforsecurity=False).digest()


class ReplicaStore:
    """The host's side."""

    def __init__(self) -> None:
        #: A segment, or why there is no room for it.
        self._segments: dict[str, Segment | str] = {}

    def write(self, block: Block) -> None:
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
