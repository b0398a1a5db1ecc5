"""What the scheduler has to share out."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Device:
    """A GPU, the GPUs that serve one trial together, or the CPU."""

    #: The slots of its workers.
    slots: tuple[int, ...]
    #: What its workers may hold together: bytes or, where those are not known, any unit.
    memory: int
    #: What each worker gets of it. None packs trials by what they are measured to need.
    share: int | None
