"""Stops a step on PyTorch before it runs Python that a tape of its operations would leave out.

Keras runs a model's Python in every step there. Code of the user's may count its calls, read a
global or draw from NumPy, and no recording would show it. So only known libraries may run.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.torch.reads import Reads
from manyfit.training.engines.torch.tape import READS_VALUES, Tape

_LIBRARIES = {"keras", "torch", "numpy", "optree", "ml_dtypes", "manyfit", "typing_extensions"}
_KNOWN = (_LIBRARIES | sys.stdlib_module_names) - {"random", "secrets"}
_MAKES_A_VARIABLE = next(k for k in keras.Variable.__mro__ if "__init__" in vars(k)).__init__


class _Halt(BaseException):
    """Ends a step in a way that Keras neither catches nor rewords."""


@contextlib.contextmanager
def only_repeatable_code(tape: Tape, reads: Reads) -> Iterator[None]:
    """End the block before the first line of unknown code has run, and set `tape.refusal`."""

    def watch(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            if frame.f_code is makes_a_variable:
                halt("the step makes a variable")
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _KNOWN and not _is_incidental(frame, package):
                name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
                name = name.rpartition("<locals>.")[2]
                halt(f"`{name}` is not Keras's own code, and on PyTorch it runs in every step")
        elif event == "c_call" and _gives_values_away(argument):
            halt(READS_VALUES)

    def halt(reason: str) -> None:
        tape.refusal = tape.refusal or reason
        raise _Halt

    if sys.getprofile() is not None:
        tape.refuse("a profiler is running")
    makes_a_variable = _MAKES_A_VARIABLE.__code__
    collects = gc.isenabled()
    gc.disable()  # A finalizer would pass for a part of the step.
    try:
        sys.setprofile(watch)
        yield
    except _Halt:
        pass
    finally:
        sys.setprofile(None)
        if collects:
            gc.enable()


def _gives_values_away(method: Any) -> bool:
    """Tell whether a method reads a tensor without an operation."""
    is_suspect = getattr(method, "__name__", "") in ("numpy", "tolist")
    return is_suspect and isinstance(getattr(method, "__self__", None), torch.Tensor)


def _is_incidental(frame: FrameType | None, package: str) -> bool:
    """Tell whether this is a named tuple's constructor, or a library's lazy import."""
    if package.startswith("namedtuple_"):
        return True
    while frame and frame.f_globals.get("__name__") != __package__:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
