"""Exceptions on their way back from a worker."""

from __future__ import annotations

import builtins
import contextlib
import opcode
import sys
import traceback
from dataclasses import dataclass
from types import TracebackType

from manyfit.devices import cuda_errors
from manyfit.serialization.exceptions import message_of
from manyfit.serialization.pickler import Pickler, loads
from manyfit.serialization.reducing import Transfer
from manyfit.serialization.registered import explain_missing


@dataclass(frozen=True)
class Failure:
    """An exception in a form that always pickles."""

    #: The traceback as Python prints it, from the user's code on.
    text: str
    message: str
    module: str
    name: str
    #: The nearest built-in class among the exception's bases.
    builtin: str
    #: The exception itself, if it could be pickled.
    data: bytes | None
    #: True if the error has left CUDA unusable, so that its process has to be replaced.
    is_sticky: bool = False

    @classmethod
    def capture(cls, error: BaseException) -> Failure:
        """Return the failure for `error`. This never raises, whatever the error holds."""
        if "manyfit.data" in sys.modules:
            from manyfit.data import explain_read_only

            if explanation := explain_read_only(error):
                error.args = (f"{error}. {explanation}",)
        explain_missing(error)
        kind = type(error)
        try:
            text = "".join(traceback.format_exception(kind, error, _from_users_code(error)))
        except Exception:
            text = f"{kind.__qualname__}: {message_of(error)}\n"
        builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        return cls(
            text,
            message_of(error),
            kind.__module__,
            kind.__name__,
            builtin.__name__,
            _try_dumps(error),
            cuda_errors.is_sticky(error) or cuda_errors.cuda_is_broken(),
        )

    def exception(self) -> BaseException:
        """Return the error itself or, failing that, a stand-in with its name and message."""
        from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]

        error = None
        if self.data is not None:
            with contextlib.suppress(Exception):
                error = loads(self.data)
        if not isinstance(error, BaseException):
            error = self._stand_in()
        # Not by assignment, which a frozen dataclass forbids.
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"\n{self.text.rstrip()}"))
        return error

    def _stand_in(self) -> BaseException:
        base = getattr(builtins, self.builtin, Exception)
        members = {"__module__": self.module, "__str__": lambda error: error.args[0]}
        try:
            error: BaseException = type(self.name, (base,), members)(self.message)
        except TypeError:  # The built-in class wants more arguments.
            error = type(self.name, (Exception,), members)(self.message)
        return error


def _try_dumps(obj: object) -> bytes | None:
    pickler = Pickler(Transfer(outbound=False, carries_segments=False), is_lossy=True)
    try:
        return pickler.dumps(obj)
    except BaseException:
        return None


def _from_users_code(error: BaseException) -> TracebackType | None:
    """Return the traceback without manyfit's leading frames, unless there are no others."""
    entry = error.__traceback__
    while entry is not None and _package_at(entry) == "manyfit":
        entry = entry.tb_next
    return entry or error.__traceback__


def _package_at(entry: TracebackType) -> str:
    # Not by the code's file, since the `__init__` of a dataclass has none.
    return str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]


def without_our_frames(error: Exception) -> Exception:
    """Drop the traceback of an error that manyfit has raised on purpose.

    The message of such an error says all. A fault keeps its traceback.
    """
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        if _package_at(entry) not in ("manyfit", "contextlib"):
            return error
        entry = entry.tb_next
    if entry is None or _package_at(entry) != "manyfit":
        return error
    was_raised = entry.tb_frame.f_code.co_code[entry.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
    is_on_purpose = was_raised and not isinstance(error, AssertionError)
    return error.with_traceback(None) if is_on_purpose else error
