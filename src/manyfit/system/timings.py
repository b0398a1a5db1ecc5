"""Measurements that this machine remembers. Each is a file, so that many writers need no lock."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import platform
import tempfile
import time
from pathlib import Path

from manyfit.system import disk

#: The age after which a measurement is made anew, since a machine changes, and may have been busy.
_SECONDS_TO_KEEP = 30 * 24 * 3600


def recall(key: object) -> list[float] | None:
    """Return the numbers that are stored under a key, which counts by its `repr`."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if not _is_old(file := _file(key)):
            return [float(number) for number in json.loads(file.read_bytes())]
    return None


def remember(key: object, numbers: list[float]) -> None:
    """Store numbers under a key. If the folder cannot be written to, they are measured again."""
    with contextlib.suppress(OSError):
        file = _file(key)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as partial:
            json.dump(numbers, partial)
        os.replace(partial.name, file)
        disk.remove_old_files(file.parent, _SECONDS_TO_KEEP)


def _file(key: object) -> Path:
    name = hashlib.sha256(repr((_processor(), key)).encode()).hexdigest()[:32]
    return disk.cache_folder("timings") / f"{name}.json"


def _is_old(file: Path) -> bool:
    return time.time() - file.stat().st_mtime > _SECONDS_TO_KEEP


@functools.cache
def _processor() -> tuple[object, ...]:
    """Describe this processor, since the hosts of a cluster may share a home folder."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        described = [line for line in first if line.startswith(("model", "flags", "CPU part"))]
    except OSError:
        described = [platform.processor()]
    return platform.machine(), os.cpu_count(), *described
