"""Names the processes that hold a GPU's memory, for messages."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from manyfit.system.memory import format_bytes

_MOST_NAMED = 4


class Holder(NamedTuple):
    """A process that holds some of a GPU's memory."""

    pid: int
    """The id is only for people to read: in a container it may be the host's number."""
    memory: int | None
    """The bytes that the process holds, which Windows never tells."""


def name_holders(holders: Iterable[Holder]) -> str:
    """List the largest holders first, each as "process 812 (python, of ada) with 9.0 GiB"."""
    ranked = sorted(holders, key=lambda holder: -(holder.memory or 0))
    names = [
        _name(pid) + (f" with {format_bytes(memory)}" if memory else "")
        for pid, memory in ranked[:_MOST_NAMED]
    ]
    if len(ranked) > _MOST_NAMED:
        names.append(f"{len(ranked) - _MOST_NAMED} more")
    return ", ".join(names) or "processes that the driver does not name"


def _name(pid: int) -> str:
    import psutil

    if pid == os.getpid():
        return f"this process ({pid})"
    try:
        process = psutil.Process(pid)
        return f"process {pid} ({process.name()}, of {process.username()})"
    except (psutil.Error, OSError, OverflowError):
        return f"process {pid}"
