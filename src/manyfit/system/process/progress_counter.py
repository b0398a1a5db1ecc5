"""The progress counter: a number that a child sets, and that its caller can read after its death.

It is the position in a file that both have open through one description. So setting it is one
cheap system call that wakes nobody, and there is nothing to create or to clean up.
"""

from __future__ import annotations

import os

_own: int | None = None
_number = 0


def create() -> int:
    """In the caller, return the descriptor to pass on. Any file will do, since nobody reads it."""
    return os.open(__file__, os.O_RDONLY)


def collect(descriptor: int) -> int:
    """In the caller, return the last number of a child that has ended, and close the descriptor."""
    try:
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)


def adopt(descriptor: int | None) -> None:
    """In the child, use the descriptor that the caller passed, or with None use none."""
    global _own
    _own = descriptor


def set_to(number: int) -> int:
    """Set the number, and return the previous one."""
    global _number
    previous, _number = _number, number
    if _own is not None:
        os.lseek(_own, number, os.SEEK_SET)
    return previous
