"""Hides a framework's start-up logs when a user's file imports the framework."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator

from manyfit.workers.screen import BANNER

#: Information in either format of the C++ log, and the rest of the banner.
_STARTUP_LOG = re.compile(rb"I\d{4} [\d:.]+ |[\d-]{10} [\d:.]+: I |" + BANNER.pattern.encode())


@contextlib.contextmanager
def filtered() -> Iterator[None]:
    """Hold back standard error during the block, and then print all but the start-up logs.

    No setting silences TensorFlow's first lines, which its C++ writes to the descriptor.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # There is no standard error, or no room for a file.
            held = stack.enter_context(tempfile.TemporaryFile())
            screen = stack.enter_context(open(os.dup(2), "wb"))

            @stack.callback
            def restore() -> None:
                sys.stderr.flush()
                os.dup2(screen.fileno(), 2)
                held.seek(0)
                screen.writelines(line for line in held if not _STARTUP_LOG.match(line))

            os.dup2(held.fileno(), 2)
        yield
