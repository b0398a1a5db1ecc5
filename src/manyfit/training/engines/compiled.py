"""The compiled engine: the epochs of `Model.fit`, with no Python between the steps.

Trials of one program go through an epoch as a group, which reads each batch once.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from manyfit.training.batches.base import Batches
from manyfit.training.compat.keras_api import BACKEND
from manyfit.training.compat.model_state import variables_of
from manyfit.training.engines import stock, support
from manyfit.training.engines.base import Circumstances, Control, Grouping, Logs, Trainable, is_due
from manyfit.training.engines.benchmark import StackingBenchmark
from manyfit.training.engines.compiled_trial import Check, CompiledTrial
from manyfit.training.engines.group_loop import GroupLoop, Runner, failing_together
from manyfit.training.engines.group_size import group_size_for
from manyfit.training.spec.tuning import Tuning


class CompiledEngine:
    """Trains trials whose steps can be traced.

    Args:
        fuses: Whether the user has asked for groups that are stacked into one program.
        check: Is given each newly traced training step, and may refuse it.
    """

    def __init__(self, tuning: Tuning, *, fuses: bool = False, check: Check | None = None) -> None:
        self._tuning, self._fuses, self._check = tuning, fuses, check
        self._benchmark = StackingBenchmark()
        self._trials: dict[Trainable, CompiledTrial] = {}
        self._refusals: dict[Trainable, str] = {}

    def admit(self, trial: Trainable, circumstances: Circumstances) -> Grouping:
        """Take a trial on.

        A pass over the whole model belongs here, before the step is traced. It has to leave a model
        that the stock engine can take over at any epoch, and that can be saved.
        """
        if refusal := circumstances.needs_stock_loop or support.obstacle(trial):
            self._refusals[trial] = refusal
            return Grouping()
        compiled = _backends_class()(trial, circumstances, self._tuning, self._check)
        self._trials[trial] = compiled
        trial.callbacks.on_train_begin()
        if trial.callbacks.runs_users_code("on_epoch_begin"):  # It may yet change the model.
            return Grouping()
        if (steps := compiled.steps("train")) is None:
            self._give_up(compiled)
            return Grouping()
        size = group_size_for(compiled, steps, is_asked_for=self._fuses)
        # With `processes=0`, the next builder may change the globals that a trace reads.
        if trial.validation is not None and not trial.callbacks.has_own_hooks:
            size = size if compiled.steps("test") or self._fuses else 1
        compiled.wants_a_group = size > 1 or self._fuses
        key = repr((steps.fingerprint, steps.source.key))
        return Grouping(hashlib.sha256(key.encode()).hexdigest(), size)

    def why_not(self, trial: Trainable) -> str | None:
        return self._refusals.get(trial)

    def train(self, trials: Sequence[Trainable], until: int, control: Control[Any]) -> None:
        for group in _independent_groups(trials):
            while due := [t for t in group if t in self._trials and is_due(t, until, control)]:
                ended = []
                for runners in _by_program(self._begin_epoch(due, control)):
                    ended += self._go_through_an_epoch(runners, control)
                control.after_epoch([trial for trial in ended if control.is_live(trial)])
                for trial in due:
                    if control.is_live(trial) and trial.is_over:
                        control.finish(trial)

    def evaluate(self, trial: Trainable, data: Batches) -> Logs:
        compiled = self._trials[trial]
        # A hook of the first validation may change the model, so Keras must not have traced it.
        may_trace = data is trial.validation and not trial.callbacks.runs_users_code(
            "on_test_begin"
        )
        if may_trace and (steps := compiled.steps("test")):
            return compiled.evaluate(steps)
        return stock.evaluate(trial.model, data)

    def describe(self, trial: Trainable) -> tuple[str, str]:
        return self._trials[trial].describe()

    def release(self, trial: Trainable) -> None:
        self._trials.pop(trial, None)
        self._refusals.pop(trial, None)

    def _give_up(self, compiled: CompiledTrial) -> None:
        self._refusals[compiled.trial] = compiled.refusals["train"]
        del self._trials[compiled.trial]

    def _begin_epoch(self, trials: Sequence[Trainable], control: Control[Any]) -> list[Runner]:
        runners = []
        for trial in trials:
            with control.scope(trial):
                compiled = self._trials[trial]
                if steps := compiled.begin_epoch():
                    runners.append(Runner(compiled, steps))
                else:
                    self._give_up(compiled)
        return runners

    def _go_through_an_epoch(self, runners: list[Runner], control: Control[Any]) -> list[Trainable]:
        def live(runners: Iterable[Runner]) -> Iterator[Runner]:
            return (runner for runner in runners if control.is_live(runner.trial))

        self._take_steps(runners, control)
        validating = []
        for compiled, steps in live(runners):
            with control.scope(compiled.trial):
                compiled.end_training(steps, len(runners))
                if test_steps := compiled.begin_validation():
                    validating.append(Runner(compiled, test_steps))
        for group in _by_program(validating):
            self._take_steps(group, control)
            for compiled, steps in live(group):
                with control.scope(compiled.trial):
                    compiled.end_validation(steps)
        for compiled, _ in live(runners):
            with control.scope(compiled.trial):
                compiled.end_epoch()
        return [runner.trial for runner in runners]

    def _take_steps(self, runners: list[Runner], control: Control[Any]) -> None:
        with failing_together(runners, control):
            can_stack = len(runners) > 1 and not any(r.steps.why_not_stacked for r in runners)
            stacks = can_stack and (self._fuses or self._benchmark.stacking_pays(runners))
            GroupLoop(runners, control).run(stacks=stacks)


def _backends_class() -> type[CompiledTrial]:
    """Import the one backend's tracer, and so no other framework."""
    if BACKEND == "jax":
        from manyfit.training.engines.jax import JaxTrial

        return JaxTrial
    if BACKEND == "torch":
        from manyfit.training.engines.torch import TorchTrial

        return TorchTrial
    from manyfit.training.engines.tensorflow import TensorFlowTrial

    return TensorFlowTrial


def _independent_groups(trials: Sequence[Trainable]) -> Iterator[Sequence[Trainable]]:
    """Part the trials that share a variable, such as a metric that their builders import."""
    while len(trials) > 1:
        taken: set[int] = set()
        independent: list[Trainable] = []
        others: list[Trainable] = []
        for trial in trials:
            own = set(map(id, [*variables_of(trial.model), *trial.model.metrics_variables]))
            (others if own & taken else independent).append(trial)
            taken |= own
        yield independent
        trials = others
    yield trials


def _by_program(runners: Iterable[Runner]) -> list[list[Runner]]:
    """Group them anew, since a callback may have changed some of the models."""
    groups: dict[object, list[Runner]] = {}
    for runner in runners:
        key = runner.steps.fingerprint, runner.trial.epoch, runner.steps.source.key
        groups.setdefault(key, []).append(runner)
    return list(groups.values())
