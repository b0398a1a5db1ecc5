"""Exceptions on their way back from a worker."""

from __future__ import annotations

import builtins
import contextlib
import opcode
import os
import sys
import traceback
from dataclasses import dataclass
from types import TracebackType
from typing import Any, TypeVar

from manyfit.devices import cuda_errors
from manyfit.serialization.pickler import Pickler, Trip, loads
from manyfit.serialization.registered import explain_missing

Error = TypeVar("Error", bound=BaseException)

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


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
    #: The exception itself, if it could be packed.
    data: bytes | None
    #: Whether it has left CUDA unusable in its process, which therefore has to be replaced.
    is_sticky: bool = False

    @classmethod
    def capture(cls, error: BaseException) -> Failure:
        """Never raises, whatever `error` holds."""
        if "manyfit.data" in sys.modules:
            from manyfit.data import explain_read_only

            if explanation := explain_read_only(error):
                error.args = (f"{error}. {explanation}",)
        explain_missing(error)
        kind = type(error)
        try:
            text = "".join(traceback.format_exception(kind, error, _from_users_code(error)))
        except Exception:
            text = f"{kind.__qualname__}: {_message(error)}\n"
        builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        return cls(
            text,
            _message(error),
            kind.__module__,
            kind.__name__,
            builtin.__name__,
            _try_dumps(error),
            cuda_errors.is_sticky(error) or cuda_errors.cuda_is_broken(),
        )

    def exception(self) -> BaseException:
        """The error as itself or, failing that, a stand-in with its name and message."""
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


def reduce_exception(pickler: Pickler, error: BaseException) -> Any:
    """Pickle calls an exception's class with its `args`, which few constructors expect.

    So the constructor is bypassed, unless the class says how to pickle it.
    """
    kind = type(error)
    definer = next(base for base in kind.__mro__ if "__reduce__" in vars(base))
    if definer.__module__ != "builtins" and _try_reduce(error):
        return NotImplemented
    base, arguments, state = _parts_of(error)
    if pickler.forgiving:
        arguments = tuple(_or_description(pickler, value) for value in arguments)
        state = {name: _or_description(pickler, value) for name, value in state.items()}
    return _make_exception, (kind, base, arguments), state, None, None, _fill_exception


def _parts_of(error: BaseException) -> tuple[type, tuple[Any, ...], dict[str, Any]]:
    """An error's nearest built-in class, the arguments for that class, and its attributes."""
    classes = type(error).__mro__
    base = next(base for base in classes if base.__module__ == "builtins")
    arguments: Any = base.__reduce__(error)[1]  # type: ignore[call-arg]
    state = dict(vars(error))
    slots = [name for cls in classes for name in vars(cls).get("__slots__", ())]
    for name in (*slots, *(("name", "path") if isinstance(error, ImportError) else ())):
        if not name.startswith("__") and hasattr(error, name):
            state[name] = getattr(error, name)
    return base, arguments, state


def _try_reduce(error: BaseException) -> bool:
    """Whether the class's own recipe gives back the same error."""
    try:
        recipe: Any = error.__reduce__()
        return type(recipe[0](*recipe[1])) is type(error) and _try_dumps(recipe[1:]) is not None
    except Exception:
        return False


def _make_exception(kind: Any, base: Any, arguments: tuple[Any, ...]) -> Any:
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def copy_as(kind: type[Error], error: BaseException) -> Error:
    """Copy an error's arguments and attributes into an instance of a subclass of its class."""
    base, arguments, state = _parts_of(error)
    copy: Error = _make_exception(kind, base, arguments)
    _fill_exception(copy, state)
    return copy


def _fill_exception(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        BaseException.__setattr__(error, name, value)


def _or_description(pickler: Pickler, value: object) -> object:
    """Losing the lock that an error holds is better than losing the error."""
    if isinstance(value, BaseException):
        return value
    try:
        Pickler(pickler.trip).dumps(value)
    except Exception:
        return _Description(
            object.__repr__(value) if _message(value) == _UNPRINTABLE else repr(value)
        )
    return value


class _Description(str):
    def __repr__(self) -> str:
        return str(self)


def _try_dumps(obj: object) -> bytes | None:
    pickler = Pickler(Trip(outbound=False, carries_segments=False))
    pickler.forgiving = True
    try:
        return pickler.dumps(obj)
    except BaseException:
        return None


_UNPRINTABLE = "<unprintable>"


def _message(error: object) -> str:
    try:
        return str(error)
    except Exception:
        return _UNPRINTABLE


def _from_users_code(error: BaseException) -> TracebackType | None:
    """Skip manyfit's own frames, unless there are no others."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        entry = entry.tb_next
    return entry or error.__traceback__


def without_our_frames(error: Exception) -> Exception:
    """Where manyfit has raised it on purpose, its message says all. A fault keeps its traceback."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        if not entry.tb_frame.f_code.co_filename.startswith((_PACKAGE, contextlib.__file__)):
            return error
        entry = entry.tb_next
    if entry is None or not (code := entry.tb_frame.f_code).co_filename.startswith(_PACKAGE):
        return error
    was_raised = code.co_code[entry.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
    is_on_purpose = was_raised and not isinstance(error, AssertionError)
    return error.with_traceback(None) if is_on_purpose else error
