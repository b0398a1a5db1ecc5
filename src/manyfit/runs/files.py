"""Writes files that are whole or absent, with errors that say what is wrong with the disk."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from manyfit.runs.encoding import decode_object, encode
from manyfit.runs.spool import Spool

_IF_FULL = "Free some space and call again: what has been saved is kept. `keep_best` saves room."
_IF_READ_ONLY = "Pass a `directory` that can be written to. `manyfit.open_run` reads this one."
_REMEDIES = {
    errno.ENOSPC: f"the disk is full. {_IF_FULL}",
    errno.EDQUOT: f"your quota on the disk is used up. {_IF_FULL}",
    errno.EROFS: f"the folder is read-only. {_IF_READ_ONLY}",
    errno.EACCES: f"permission is denied, so the folder is read-only to you. {_IF_READ_ONLY}",
}
#: Five seconds in all outlast a reader that has the file open, such as `manyfit show`.
_PAUSES = [0.01 * 2**n for n in range(9)] if sys.platform == "win32" else []
_DECODER = json.JSONDecoder(object_hook=decode_object)


class Damaged(ValueError):
    def __init__(self, path: str | Path, reason: object) -> None:
        super().__init__(f"{path} is damaged, or was cut short: {reason}.")


def to_json(value: Any) -> bytes:
    return json.dumps(encode(value), indent=1, allow_nan=False).encode() + b"\n"


def from_json(content: bytes, path: str | Path) -> dict[str, Any]:
    try:
        found = _DECODER.decode(content.decode())
    except (ValueError, TypeError) as error:
        raise Damaged(path, error) from None
    if not isinstance(found, dict):
        raise Damaged(path, "it holds no JSON object")
    return found


def read_json(path: str | Path) -> dict[str, Any]:
    with open(path, "rb", buffering=0) as file:
        return from_json(file.read(), path)


def write(*files: tuple[Path, bytes | Spool], pauses: Sequence[float] = _PAUSES) -> None:
    """Write files as a set. The last one is absent while the others are being replaced."""
    with contextlib.ExitStack() as drafts:
        for path, content in reversed(files):
            file = drafts.enter_context(writing(path, pauses))
            file.writelines([content] if isinstance(content, bytes) else content)
            _sync_and_close(file)  # A full disk then shows before anything is replaced.
        if len(files) > 1:
            remove(files[-1][0])


def remove(path: Path) -> None:
    with explaining(path):
        _retrying(lambda: path.unlink(missing_ok=True), _PAUSES)


@contextlib.contextmanager
def writing(path: Path, pauses: Sequence[float] = _PAUSES) -> Iterator[BinaryIO]:
    """Yield a draft, which takes the file's place at the end of the block."""
    draft = path.with_name(f".{path.name}.partial")
    with explaining(path):
        try:
            with draft.open("wb") as file:
                yield file
                if not file.closed:
                    _sync_and_close(file)
            _retrying(lambda: draft.replace(path), pauses)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise


@contextlib.contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Add the cause and the remedy to an error of a full or read-only disk."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REMEDIES or str(error.strerror).startswith("Cannot write"):
            raise
        text = f"Cannot write {path}, since {_REMEDIES[error.errno]} ({error.strerror})"
        raise OSError(error.errno, text) from None


def _retrying(change: Callable[[], object], pauses: Sequence[float]) -> None:
    """Retry a change after each pause. Windows refuses to replace or remove an open file."""
    for pause in pauses:
        try:
            change()
            return
        except PermissionError:
            time.sleep(pause)
    change()


def _sync_and_close(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
    file.close()
