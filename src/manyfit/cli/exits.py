"""The command's exit codes, and the functions with which it prints and fails."""

from __future__ import annotations

import enum
import sys
from typing import NoReturn, TextIO

import typer

from manyfit.runs.text import printable


class ExitCode(enum.IntEnum):
    SOME_FAILED = 1
    BAD_USAGE = 2
    #: The machine is the cause: a full disk, a directory in use, no GPU with room, no Keras.
    CANNOT_RUN = 3
    INTERRUPTED = 130


def fail(code: ExitCode, message: str) -> NoReturn:
    print_escaped(f"Error: {message}", sys.stderr)
    raise typer.Exit(int(code))


def print_escaped(text: str, stream: TextIO | None = None) -> None:
    """Print text, escaping control characters and characters that the encoding lacks."""
    stream = stream or sys.stdout
    text, encoding = "\n".join(map(printable, text.split("\n"))), stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
