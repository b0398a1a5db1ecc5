"""Calls the callbacks' hooks between batches, and tells how many steps may pass without them.

A hook is loud if it may look at anything in any step, as the user's may. Keras's own are quiet:
they count steps and act at a known one, so the steps up to that one are taken in a single call.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from manyfit.training.compat.keras_api import KERAS_VERSION, is_keras_own, keras, pythonified
from manyfit.training.engines.base import Logs
from manyfit.training.engines.tracing import Phase

_NEVER = sys.maxsize


class BatchHooks:
    """The hooks of one phase. Keras calls them around each execution of `execution` steps."""

    def __init__(self, callbacks: Sequence[Any], phase: Phase, execution: int) -> None:
        hooks = (_hook_of(callback, phase) for callback in callbacks)
        self._hooks, self._execution = [hook for hook in hooks if hook], execution
        self.are_loud = any(type(hook) is _Hook for hook in self._hooks)
        #: Whether a program has to stop at a loss that is not finite, for a hook to see it.
        self.halt = not self.are_loud and any(isinstance(h, _NanGuard) for h in self._hooks)
        #: Whether a hook keeps state in the process, where another trial's would replace it.
        self.need_the_process = any(isinstance(hook, _Board) for hook in self._hooks)
        self.rewind()

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def rewind(self) -> None:
        """Go to the start of an epoch."""
        self._step, self._has_begun = 0, False

    @property
    def are_between_executions(self) -> bool:
        return self._step % self._execution == 0

    def steps_allowed(self, *, is_stopped: bool = False) -> int:
        """Return how many steps may be taken at once. Told to stop, Keras ends one execution."""
        executions = 1
        if not (is_stopped or self.are_loud):
            due = (hook.executions_until_due(self._execution) for hook in self._hooks)
            executions = max(1, min(due, default=_NEVER))
        return executions * self._execution - self._step % self._execution

    def announce(self, step: int) -> None:
        """Hear that Keras would be about to read the batch for this step, which may never come."""
        if step == self._step:
            self._begin()

    def before(self) -> None:
        if self.are_loud:
            self._begin()

    def after(self, count: int, logs: Callable[[], Logs]) -> None:
        """Hear that so many steps were taken. Only the last can be one at which a hook acts."""
        last, length = self._step + count, self._execution
        is_due = self._hooks and (self.halt or count == self.steps_allowed())
        first = self._step - self._step % length
        for begin in range(first, last - length + 1, length) if self._hooks else ():
            self._step = begin
            if begin + length == last or self._has_begun:
                self._end(logs() if is_due and begin + length == last else {})
            else:
                for hook in self._hooks:
                    hook.skip(begin + length - 1)
        self._step = last

    def finish(self, logs: Callable[[], Logs]) -> None:
        """End an execution that the epoch has cut short."""
        if self._hooks and not self.are_between_executions:
            self._step -= self._step % self._execution
            self._end(logs())

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun, logs = True, Logs()
            for hook in self._hooks:
                hook.begin(self._step - self._step % self._execution, logs=logs)

    def _end(self, logs: Logs) -> None:
        self._begin()
        self._has_begun, logs = False, pythonified(logs)
        for hook in self._hooks:
            hook.end(self._step + self._execution - 1, logs=logs)


class _Hook:
    """One callback's pair of hooks. The subclasses are the quiet ones."""

    def __init__(self, callback: Any, phase: Phase) -> None:
        self.callback, self.phase = callback, phase
        self._names = f"on_{phase}_batch_begin", f"on_{phase}_batch_end"

    def begin(self, step: int, logs: Logs) -> None:
        getattr(self.callback, self._names[0])(step, logs=logs)

    def end(self, step: int, logs: Logs) -> None:
        getattr(self.callback, self._names[1])(step, logs=logs)

    def executions_until_due(self, length: int) -> int:
        """Return the executions up to and with the one after which the callback acts."""
        return _NEVER

    def skip(self, step: int) -> None:
        """Have the callback count an execution that has ended with this step."""


class _NanGuard(_Hook):
    """`TerminateOnNaN`, which is due whenever a program has halted."""


class _Saver(_Hook):
    """`ModelCheckpoint` and its kin, with a number of steps as `save_freq`."""

    def executions_until_due(self, length: int) -> int:
        left: int = self.callback.save_freq - self.callback._batches_seen_since_last_saving
        return math.ceil(left / length)

    def skip(self, step: int) -> None:
        self.end(step, {})


class _Board(_Hook):
    """`TensorBoard`, with a number of steps as `update_freq`."""

    def executions_until_due(self, length: int) -> int:
        every: int = self.callback.update_freq
        return every - self._count % every if self.phase == "train" else _NEVER

    def skip(self, step: int) -> None:
        setattr(self.callback, f"_global_{self.phase}_batch", self._count + 1)

    @property
    def _count(self) -> int:
        return int(getattr(self.callback, f"_global_{self.phase}_batch"))


def _hook_of(callback: Any, phase: Phase) -> _Hook | None:
    """Return None for a callback that does nothing between the batches of this phase."""
    prefixes = ("on_train_batch", "on_batch") if phase == "train" else ("on_test_batch",)
    methods = [getattr(callback, f"{p}_{edge}") for p in prefixes for edge in ("begin", "end")]
    methods = [method for method in methods if not getattr(method, "_is_default", False)]
    if not methods:
        return None
    if not all(map(is_keras_own, methods)):
        return _Hook(callback, phase)
    if isinstance(callback, keras.callbacks.TerminateOnNaN):
        return _NanGuard(callback, phase)
    if is_keras_own(getattr(callback, "_should_save_on_batch", None)):
        return None if callback.save_freq == "epoch" else _Saver(callback, phase)
    if isinstance(callback, keras.callbacks.TensorBoard) and not callback._should_trace:
        if callback.update_freq == "epoch":
            return None
        # That would time each step, and before 3.16 Keras may write at any.
        if not callback.write_steps_per_second and KERAS_VERSION >= (3, 16):
            return _Board(callback, phase)
    return _Hook(callback, phase)
