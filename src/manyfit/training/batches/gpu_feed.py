"""Gets batches to a GPU.

Data that fits is sent once and gathered there. Other data is sent by a thread, one chunk ahead.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from manyfit.devices import limits
from manyfit.devices.gpus import visible_gpus
from manyfit.system.counts import counts
from manyfit.system.stopwatch import spending
from manyfit.training.batches.chunks import Chunk
from manyfit.training.compat.keras_api import is_on_a_gpu, keras

#: The share of the worker's GPU memory for all copies. A copy takes twice its size as it is joined.
_SHARE_OF_THE_GPU = 1 / 4
#: A chunk that is gathered on a GPU has no cache to stay in.
CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class GpuCopy:
    #: Keeps the arrays alive, so that no others get the addresses by which the copy is known.
    owner: object
    size: int
    #: None if the arrays did not fit.
    leaves: list[Any] | None


#: The copies on this process's GPU, by key. The one that was used last comes last.
copies: dict[str, GpuCopy] = {}


def copy_of(key: str, owner: object, size: int, pieces: Iterable[list[Any]]) -> list[Any] | None:
    """Return the GPU's copy of some arrays, joined from `pieces`, or None if it cannot fit."""
    if key not in copies:
        for older in list(copies)[:-1]:  # The last may be this trial's other data.
            del copies[older]
        room = _room() - sum(copy.size for copy in copies.values())
        with spending("input"):
            leaves = _joined(pieces) if size <= room else None
        counts["copies of the data"] += bool(leaves)
        copies[key] = GpuCopy(owner, size if leaves else 0, leaves)
    copies[key] = copies.pop(key)
    return copies[key].leaves


def forget() -> None:
    """Free the GPU's copies. The caller may write to its arrays before they are needed again."""
    copies.clear()


@functools.cache
def room_for_steps() -> int:
    """Return the bytes of a GPU that a step may take, as first seen. On a CPU that is 0."""
    return _room() if is_on_a_gpu() else 0


def take(leaves: Iterable[Any], rows: Any) -> list[Any]:
    return [keras.ops.take(leaf, rows, axis=0) for leaf in leaves]


def prefetched(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    with ThreadPoolExecutor(1, "manyfit-prefetch") as thread:
        coming = thread.submit(next, chunks, None)
        while (chunk := coming.result()) is not None:
            coming = thread.submit(next, chunks, None)
            yield chunk


def _joined(pieces: Iterable[list[Any]]) -> list[Any] | None:
    try:
        return [keras.ops.concatenate(list(column)) for column in zip(*pieces, strict=True)]
    except Exception:  # A neighbour has taken the room. Any other error will come again.
        return None


def _room() -> int:
    free = min((gpu.free or 0 for gpu in visible_gpus()), default=0)
    return int(_SHARE_OF_THE_GPU * min(limits.limit_in(os.environ) or free, free))
