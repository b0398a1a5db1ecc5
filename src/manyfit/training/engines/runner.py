"""One trial's way through the batches of an epoch or of a validation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

from manyfit.training.batches.chunks import Chunk
from manyfit.training.engines.base import Circumstances, Logs, Trainable
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import StackShape
from manyfit.training.spec.tuning import Tuning


class Owner(Protocol):
    """What a runner needs of its `CompiledTrial`."""

    trial: Trainable
    circumstances: Circumstances
    tuning: Tuning
    #: The most trials with which this one has been stacked.
    largest_stack: int
    #: The width of the stack in which it has trained in this epoch, if it has.
    stack_width: int | None
    #: Whether Keras reads batches through loaders, each of which draws a global random number.
    has_loaders: bool

    def start_a_loader(self) -> None: ...

    def logs_without_steps(self, steps: Steps) -> Logs: ...


class Runner:
    """Takes steps and calls the hooks between them, as the inner loop of `Model.fit` does.

    Args:
        epoch: For a validation, the number of those before it.
    """

    def __init__(self, owner: Owner, steps: Steps, epoch: int) -> None:
        self.owner, self.trial, self.steps, self.epoch = owner, owner.trial, steps, epoch
        self.is_training = steps.phase == "train"
        #: Whether the trial has heeded a stop, and takes no more steps.
        self.has_ended = False
        self._steps_before = steps.taken.total()
        steps.hooks.rewind()

    @property
    def is_stopped(self) -> bool:
        model = self.trial.model
        return bool(model.stop_training if self.is_training else model.stop_evaluating)

    def may_run_python(self, chunk: Chunk | None) -> bool:
        """Tell whether work on this chunk, or on none, may need the trial's own global state."""
        is_traced = chunk is None or self.steps.has_traced(chunk)
        return self.owner.has_loaders or bool(self.steps.hooks) or not is_traced

    def chunks(self, announce: Callable[[int], None]) -> Iterator[Chunk]:
        return self.steps.chunks(self.epoch, announce, self.owner.circumstances)

    def begin(self) -> None:
        if self.owner.has_loaders and self.steps.source.starts_a_loader(self.epoch):
            self.owner.start_a_loader()

    def announce(self, step: int) -> None:
        if not self.owner.has_loaders:  # From a loader, Keras reads a batch before any hook.
            self.steps.hooks.announce(step)

    def take(self, chunk: Chunk, between_steps: Callable[[Trainable], None]) -> None:
        steps, hooks, start = self.steps, self.steps.hooks, 0
        while start < chunk.count and not self.has_ended:
            if self.is_training:
                between_steps(self.trial)
            hooks.before()
            most = min(chunk.count - start, hooks.steps_allowed(is_stopped=self.is_stopped))
            count = steps.take(chunk, start, most)
            hooks.after(count, steps.logs)
            start += count
            self.has_ended = hooks.are_between_executions and self.is_stopped

    def on_stacked(self, count: int, size: int, shape: StackShape) -> None:
        self.steps.on_stacked(count)
        if self.is_training and count:
            self.owner.largest_stack = max(self.owner.largest_stack, size)
            self.owner.stack_width = shape.width

    def end(self) -> Logs:
        """Return the logs of all these steps."""
        self.steps.hooks.finish(self.steps.logs)
        may_go_on = self.owner.has_loaders and not self.is_stopped
        if may_go_on and self.steps.source.ends_a_pass(self.epoch):
            self.owner.start_a_loader()
        if self.steps.taken.total() == self._steps_before:
            return self.owner.logs_without_steps(self.steps)
        return self.steps.epoch_logs()
