"""Watches the Python of a step on PyTorch for all that a tape of its operations would leave out.

Keras runs a model's Python in every step there. Code of the user's may count its calls, print or
draw from NumPy, and no recording would show it. What could not be undone is halted beforehand.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from types import FrameType
from typing import Any, NoReturn

import torch
from keras.src.backend.common import global_state

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.torch.gradients import without_carried_gradients
from manyfit.training.engines.torch.reads import Reads
from manyfit.training.engines.torch.tape import READS_VALUES, Tape
from manyfit.training.engines.torch.tensor_values import HiddenReads, exports_values
from manyfit.training.engines.torch.users_code import (
    FRAMEWORKS,
    OBSERVERS,
    OTHER_BACKENDS,
    culprit,
    is_an_effect,
    is_users,
    mentions_in,
    package_in,
    package_of,
    step_frames,
    users_frame,
)
from manyfit.training.inspection.users_lines import line_of

#: The modules that only compute. The user's code may call no other of the standard library's.
_PURE = FRAMEWORKS | {
    *("builtins", "abc", "bisect", "cmath", "collections", "collections_abc", "contextlib", "copy"),
    *("dataclasses", "enum", "fractions", "functools", "heapq", "inspect", "itertools", "json"),
    *("math", "numbers", "operator", "re", "sre", "statistics", "string", "struct", "types"),
    *("typing", "warnings", "weakref", "argparse", "copyreg"),
}
_DRAWS = "the step draws a random number in Python"
#: How a refusal begins that may not recur once Keras has taken a step.
MAKES_A_VARIABLE = "the step makes a variable"
_VARIABLE = next(kind for kind in keras.Variable.__mro__ if "__init__" in vars(kind))
_MAKERS = _VARIABLE.__init__.__code__, keras.random.SeedGenerator.__init__.__code__
#: Where Keras asks the other backends whether they are tracing.
_QUESTIONS = "in_tf_graph", "is_in_jax_tracing_scope"


class _Halt(BaseException):
    """Ends a step in a way that Keras neither catches nor rewords."""


def only_repeatable_code(tape: Tape, reads: Reads) -> contextlib.AbstractContextManager[None]:
    """Undo what the block does to Python's objects. Set `tape.refusal` if no replay can do it."""
    return _Watcher(tape, reads)


class _Watcher:
    def __init__(self, tape: Tape, reads: Reads) -> None:
        self._tape, self._reads, self._reach = tape, reads, reads.begin()
        #: The frame that is running, if what it calls is no part of the step.
        self._aside: FrameType | None = None

    def __enter__(self) -> None:
        if sys.getprofile() is not None:
            self._tape.refuse("a profiler is running")
        with contextlib.ExitStack() as stack:
            stack.callback(self._end)
            if gc.isenabled():
                stack.callback(gc.enable)
                gc.disable()  # A finalizer would pass for a part of the step.
            # On a GPU, the backward pass would have a thread of its own, which is not watched.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(without_carried_gradients(self._tape))
            stack.enter_context(HiddenReads(self._tape))
            self._stack = stack.pop_all()
        sys.setprofile(self._watch)

    def __exit__(self, kind: object, *details: object) -> bool:
        sys.setprofile(None)
        self._stack.close()
        return kind is _Halt

    def _watch(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._aside:
            if frame is self._aside and event == "return":
                self._aside = None
                if frame.f_code.co_name == "_find_and_load":
                    self._reach.follow_imports()
        elif event == "call":
            self._on_call(frame)
        elif event == "c_call":
            self._on_c_call(frame, argument)
        elif event == "return" and frame.f_code in self._reach.code:
            self._check_generators(frame)

    def _end(self) -> None:
        global_state.set_global_attribute("current_call_ctx", None)  # A halt may have left one.
        for name in self._reads.end(self._reach):
            line = self._reach.line_with(name) or self._reach.line_with(name.lstrip("_"))
            reason = f"the step changes `{name}`{f', in {line}' if line else ''}"
            self._tape.refusal = self._tape.refusal or reason

    def _on_call(self, frame: FrameType) -> None:
        code, package, caller = frame.f_code, package_in(frame), frame.f_back
        if code in _MAKERS:
            self._halt(MAKES_A_VARIABLE, frame)
        if package in ("random", "secrets"):
            self._halt(_DRAWS, frame)
        if _is_aside(frame):
            self._aside = frame
            return
        if frame.f_globals.get("__name__") in OBSERVERS:
            return
        if package in OTHER_BACKENDS:
            self._halt(f"the step calls `{package}`", frame)
        if is_users(package):
            self._check_generators(caller)
        elif not _only_computes(frame) and _is_for_the_user(caller):
            self._halt(f"the step calls `{code.co_name}` of `{package}`", frame)
        if not self._reach.enter(frame, is_users=is_users(package)):
            self._halt("the step runs code that is no part of the model", frame)
        if self._reach.opaque and self._reach.code:
            name = self._reach.opaque[0]
            reason = f"the step uses `{name}`, whose changes cannot be watched"
            line = self._reach.line_with(name)
            self._halt(reason + (f", in {line}" if line else ""), None)
        if code.co_name == "__setattr__" and code.co_argcount > 1 and _is_for_the_user(caller):
            self._reads.note_assignment(*(frame.f_locals[name] for name in code.co_varnames[:2]))

    def _on_c_call(self, frame: FrameType, function: Any) -> None:
        if exports_values(function, self._tape):
            self._halt(READS_VALUES, frame)
        if self._reach.code:
            package = package_of(function)
            if package == "random":
                self._halt(_DRAWS, frame)
            is_unknown = package not in _PURE and frame.f_code in self._reach.code
            if is_unknown or (is_an_effect(function) and users_frame(frame)):
                self._halt(f"the step calls `{function.__name__}`", frame)

    def _check_generators(self, frame: FrameType | None) -> None:
        """Look for draws in compiled code, as the user's functions begin and end."""
        for generator in self._reach.generators:
            if generator.changes():
                own = users_frame(frame)
                line = own and mentions_in(own.f_code).lines.get(generator.name)
                if own and line:
                    self._halt(f"{_DRAWS}, in {line_of(own.f_code, line)}", None)
                self._halt(_DRAWS, frame)

    def _halt(self, reason: str, frame: FrameType | None) -> NoReturn:
        self._tape.refusal = self._tape.refusal or reason + culprit(frame)
        raise _Halt


def _only_computes(frame: FrameType) -> bool:
    package = package_in(frame)
    is_a_lock = frame.f_code.co_name == "RLock"  # Each of NumPy's generators makes one.
    return package.lstrip("_") in _PURE or package.startswith("namedtuple_") or is_a_lock


def _is_for_the_user(caller: FrameType | None) -> bool:
    """Tell whether the caller is the user's code, or the standard library on its behalf."""
    packages = (package_in(frame) for frame in step_frames(caller))
    return is_users(next((p for p in packages if p not in sys.stdlib_module_names), "manyfit"))


def _is_aside(frame: FrameType) -> bool:
    """Tell whether this is the tape's own work, or what happens once: an import or a warning."""
    code, package = frame.f_code, package_in(frame)
    if frame.f_globals.get("__name__") in OBSERVERS:
        return code.co_name != "__torch_function__"
    if package in OTHER_BACKENDS:
        return any(each.f_code.co_name in _QUESTIONS for each in step_frames(frame))
    is_warning = package in ("warnings", "_py_warnings") and code.co_name != "wrapper"
    return is_warning or code.co_filename.startswith("<frozen importlib")
