"""The compiled engine: the epochs of `Model.fit`, with no Python between the steps.

Trials of one program go through an epoch as a group, which reads each batch once.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from manyfit.training.batches.base import Batches
from manyfit.training.compat.keras_api import BACKEND
from manyfit.training.compat.model_state import step_variables_of
from manyfit.training.engines import stock, support
from manyfit.training.engines.base import Circumstances, Control, Grouping, Logs, Trainable, is_due
from manyfit.training.engines.benchmark import StackingBenchmark
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.frozen.cut import Cutter
from manyfit.training.engines.frozen.tables import FeatureTables
from manyfit.training.engines.group_loop import GroupLoop, failing_together
from manyfit.training.engines.group_size import group_size_for
from manyfit.training.engines.runner import Runner
from manyfit.training.engines.stacked_steps import shape_of
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import StackShape
from manyfit.training.spec.tuning import Tuning

#: Returns why a trial must not take these training steps, if it must not.
Check = Callable[[Trainable, Steps], str | None]


class CompiledEngine:
    """Trains trials whose steps can be traced.

    A step that turns out not to be traceable goes to the stock engine with its trial. Where the
    data could not go along, Keras's own step is taken in this engine's loop.

    Args:
        fuses: Whether the user has asked for groups that are stacked into one program.
    """

    def __init__(self, tuning: Tuning, *, fuses: bool = False, check: Check | None = None) -> None:
        self._tuning, self._fuses, self._check = tuning, fuses, check
        self._benchmark = StackingBenchmark()
        self._tables = FeatureTables(tuning)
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
        compiled = _backends_class()(trial, circumstances, self._tuning)
        compiled.cutter = Cutter(trial, circumstances, self._tuning, self._tables)
        steps, validation = compiled.training, compiled.validation
        # Reading such data changes it, so the check cannot wait for a trace.
        is_known_ahead = steps.source.samples() and not steps.hooks.are_loud
        if not is_known_ahead and self._check and (refusal := self._check(trial, steps)):
            self._refusals[trial] = refusal
            return Grouping()
        self._trials[trial] = compiled
        compiled.begin_training()
        if trial.callbacks.runs_users_code("on_epoch_begin"):  # It may yet change the model.
            return Grouping()
        steps = compiled.prepare(steps)
        if self._gives_up(compiled) or (key := steps.program_key) is None:
            return Grouping()
        # With `processes=0`, the next builder may change the globals that a trace reads.
        if validation and not trial.callbacks.has_own_hooks:
            compiled.prepare(validation)
        size = group_size_for(compiled, None if self._fuses else self._benchmark)
        compiled.wants_a_group = size > 1 or self._fuses
        return Grouping(hashlib.sha256(repr(key).encode()).hexdigest(), size)

    def why_not(self, trial: Trainable) -> str | None:
        return self._refusals.get(trial)

    def train(self, trials: Sequence[Trainable], until: int, control: Control[Any]) -> None:
        for group in _independent_groups(trials):
            self._train_together(group, until, control)

    def evaluate(self, trial: Trainable, data: Batches) -> Logs:
        compiled = self._trials[trial]
        steps = compiled.validation if data is trial.validation else None
        # A hook of the first validation may change the model, so Keras must not have traced it.
        is_watched = trial.callbacks.runs_users_code("on_test_begin")
        if steps and steps.source.samples() and not (steps.hooks or is_watched):
            return compiled.evaluate(steps)
        return stock.evaluate(trial.model, data)

    def computation(self, trial: Trainable) -> str | None:
        return self._trials[trial].computation()

    def describe(self, trial: Trainable) -> tuple[str, str]:
        return self._trials[trial].describe()

    def release(self, trial: Trainable) -> None:
        self._refusals.pop(trial, None)
        if compiled := self._trials.pop(trial, None):
            compiled.close()

    def _gives_up(self, compiled: CompiledTrial) -> bool:
        """Leave a trial to the stock engine, if it should go there and can."""
        trial, steps = compiled.trial, compiled.training
        only_traced_steps = steps.taken.keys() <= {None}
        if steps.taken and not (trial.train.is_stateless and only_traced_steps):
            return False
        refusal = steps.refusal
        if self._check and not (refusal or steps.hooks.are_loud):
            refusal = self._check(trial, steps)
            compiled.set_mode("train")  # The check may have validated.
        if refusal:
            self.release(trial)
            self._refusals[trial] = refusal
        return bool(refusal)

    def _train_together(
        self, trials: Sequence[Trainable], until: int, control: Control[Any]
    ) -> None:
        while due := [t for t in trials if t in self._trials and is_due(t, until, control)]:
            groups = _by_program(self._begin_epoch(due, control))
            if len(groups) > 1 and any(trial.train.has_position for trial in due):
                # A pipeline would keep one of them waiting for the other, which is in this thread.
                for runners in groups:
                    self._train_together([runner.trial for runner in runners], until, control)
                return
            for runners in groups:
                self._go_through_an_epoch(runners, control)
            control.after_epoch([r.trial for runners in groups for r in _live(runners, control)])
            for trial in due:
                if control.is_live(trial) and trial.is_over:
                    control.finish(trial)
        for compiled in filter(None, map(self._trials.get, trials)):
            compiled.pause()

    def _begin_epoch(self, trials: Sequence[Trainable], control: Control[Any]) -> list[Runner]:
        runners = []
        for trial in trials:
            with control.scope(trial):
                runner = self._trials[trial].begin_epoch()
                if not self._gives_up(self._trials[trial]):
                    runners.append(runner)
        return runners

    def _go_through_an_epoch(self, runners: list[Runner], control: Control[Any]) -> None:
        self._take_steps(runners, control)
        validating = []
        for runner in _live(runners, control):
            with control.scope(runner.trial):
                self._trials[runner.trial].end_steps(runner, len(runners))
                if validator := self._trials[runner.trial].begin_validation():
                    validating.append(validator)
        for group in _by_program(validating):
            self._take_steps(group, control)
            for runner in _live(group, control):
                with control.scope(runner.trial):
                    self._trials[runner.trial].end_validation(runner)
        for runner in _live(runners, control):
            with control.scope(runner.trial):
                self._trials[runner.trial].end_epoch()

    def _take_steps(self, runners: list[Runner], control: Control[Any]) -> None:
        with failing_together(runners, control):
            GroupLoop(runners, control).run(self._stack_for(runners))

    def _stack_for(self, runners: list[Runner]) -> StackShape | None:
        all_steps = [runner.steps for runner in runners]
        if len(runners) == 1 or any(steps.why_not_stacked for steps in all_steps):
            return None
        return shape_of(all_steps) if self._fuses else self._benchmark.stack_for(runners)


def _live(runners: Iterable[Runner], control: Control[Any]) -> Iterator[Runner]:
    return (runner for runner in runners if control.is_live(runner.trial))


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
            own = set(map(id, step_variables_of(trial.model)))
            (others if own & taken else independent).append(trial)
            taken |= own
        yield independent
        trials = others
    yield trials


def _by_program(runners: Iterable[Runner]) -> list[list[Runner]]:
    """Group them anew, since a callback may have changed some of the models."""
    groups: dict[object, list[Runner]] = {}
    for runner in runners:
        key = runner.steps.program_key or id(runner), runner.epoch
        groups.setdefault(key, []).append(runner)
    return list(groups.values())
