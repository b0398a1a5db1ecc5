"""Ctrl-C and SIGTERM end a run by an exception, so that it can save what it has on its way out."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_DEFAULTS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class TerminationRequested(SystemExit):
    """What SIGTERM raises. It exits with the status that a shell gives for that signal."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class Interrupts:
    """Within its block, turns the signals that the program leaves alone into exceptions."""

    def __init__(self) -> None:
        self._taken: list[signal.Signals] = []
        self._is_busy = False
        self._pending: list[int] = []

    def __enter__(self) -> Interrupts:
        if _is_main_thread():
            self._taken = [n for n, default in _DEFAULTS.items() if signal.getsignal(n) == default]
        for number in self._taken:
            signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number in self._taken if _is_main_thread() else ():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, _DEFAULTS[number])

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Put signals off until the end of the block, but for a second Ctrl-C."""
        self._is_busy = _is_main_thread()
        try:
            yield
        finally:
            self._is_busy = False
            pending, self._pending = self._pending, []
        if pending:
            self._handle(pending[0])

    def _handle(self, number: int, *_: object) -> None:
        insists = number == signal.SIGINT and number in self._pending
        if self._is_busy and not insists:
            self._pending.append(number)
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else TerminationRequested


@contextlib.contextmanager
def saying_how_to_resume(directory: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, TerminationRequested) as error:
        verb = "stopped by SIGTERM" if isinstance(error, TerminationRequested) else "interrupted"
        with contextlib.suppress(OSError):  # The same Ctrl-C may have ended `| tee`.
            print(
                f"manyfit was {verb}. The finished trials and the others' last checkpoints are "
                f"saved. To resume, run it again with `directory` set to {directory}",
                file=sys.stderr,
                flush=True,
            )
        raise


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
