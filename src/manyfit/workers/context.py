"""What running code can learn about its place: `manyfit.current()`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathlib import Path


@dataclass(frozen=True)
class Context:
    devices: tuple[str, ...]
    """("cpu",), or this process's GPUs as the caller counts them, such as ("gpu:1",)."""
    params: Mapping[str, Any] | None = None
    name: str | None = None
    directory: Path | None = None
    fold: int | None = None
    rows: Any = field(default=None, compare=False)
    """The positions in `x` that the trial trains on. None for a data set."""
    validation_rows: Any = field(default=None, compare=False)
    """The positions in `x` that it validates on. None with `validation_data`."""


# Not per thread: a data loader's threads belong to the same trial.
_current: Context | None = None
#: How often `current` has been called. Code that calls it may act otherwise in each trial.
times_asked = 0


def current() -> Context:
    """Return the devices of the running code and, in a trial, which trial it is and its rows."""
    global times_asked
    times_asked += 1
    if _current is not None:
        return _current
    from manyfit.devices.gpus import visible_gpus

    return Context(tuple(f"gpu:{index}" for index in range(len(visible_gpus()))) or ("cpu",))


@contextmanager
def using(context: Context) -> Iterator[None]:
    """Make `context` what `current` returns, for the length of a block."""
    global _current
    previous, _current = _current, context
    try:
        yield
    finally:
        _current = previous
