"""Names the line of the user's code that is at fault."""

from __future__ import annotations

import os
from collections.abc import Iterable
from types import CodeType, FrameType

from manyfit.serialization.module_origin import ModuleOrigin, origin_of


def line_of(code: CodeType, line: int) -> str:
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return f"`{name}` ({os.path.basename(code.co_filename)}, line {line})"


def innermost_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return ", in" and the user's last line in a traceback, or nothing if it has none."""
    lines = [
        line_of(frame.f_code, line)
        for frame, line in frames
        if origin_of(frame.f_globals.get("__name__")) is not ModuleOrigin.LIBRARY
    ]
    return f", in {lines[-1]}" if lines else ""
