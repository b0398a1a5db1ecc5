"""Traces steps on JAX.

readings       a model's step as a formula; `passes` has what rewrites it
loops          the programs that take many steps; `gpu_loop` has those for a GPU
compiling      compiles those, on a GPU in threads and with a cache
state          the variables as those take them
eager          checks a step that Keras would not compile
initializers   spares building a model its compilations
threefry       has a worker lower the random generator to faster code
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from manyfit.system.counts import counts
from manyfit.training.batches.chunks import Form
from manyfit.training.compat.keras_api import build_like_fit, is_on_a_gpu, unbuilt_parts
from manyfit.training.engines.base import Circumstances, Logs, Trainable
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.jax import compiling, eager
from manyfit.training.engines.jax.loops import compile_steps, in_bulk, options_for, specs
from manyfit.training.engines.jax.readings import models_step, read
from manyfit.training.engines.jax.state import (
    StackedState,
    assign,
    assign_padded,
    moves_for,
    padded,
    variables_in_groups,
    with_shapes,
)
from manyfit.training.engines.listings.draws import DrawsAhead
from manyfit.training.engines.recall import recall
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import (
    HOLDS_TEXT,
    Phase,
    StackShape,
    TraceRequest,
    Unsupported,
)
from manyfit.training.spec import nest
from manyfit.training.spec.tuning import Tuning


class JaxTrial(CompiledTrial):
    def __init__(self, trial: Trainable, circumstances: Circumstances, tuning: Tuning) -> None:
        super().__init__(trial, circumstances, tuning)
        #: For each phase, Keras's function and the step that stands for it.
        self._keras_steps: dict[Phase, tuple[Any, Any]] = {}

    @property
    def keras_runs_python(self) -> bool:
        return not self.trial.model.jit_compile

    def trace(self, request: TraceRequest) -> JaxTrace:
        return JaxTrace(request)

    def keras_step(self, phase: Phase, batch: Any) -> Any:
        # Keras's own function would want a whole execution's batches, in a form that varies.
        model, steps = self.trial.model, self._keras_steps
        function = getattr(model, f"{phase}_function")
        if phase not in steps or steps[phase][0] is not function:
            step = getattr(model, f"{phase}_step")
            steps[phase] = function, jax.jit(step, donate_argnums=0) if model.jit_compile else step
        groups = variables_in_groups(model, phase)
        state = nest.map_leaves(lambda variable: variable.value, groups)
        logs, state = steps[phase][1](state, jax.device_put(batch))
        assign(nest.leaves(groups), nest.leaves(state))
        return logs

    def upload(self, array: Any) -> Any:
        counts["uploads"] += isinstance(array, np.ndarray)
        return jax.device_put(array)

    def logs_without_steps(self, steps: Steps) -> Logs:
        return dict(steps.last_epoch_logs)

    def build(self, batch: Any) -> None:
        build_like_fit(self.trial.model, batch)


class JaxTrace:
    """A step as a pure function of the variables, so that its program holds no model."""

    retains = 0
    suits_stacking = is_self_contained = True

    def __init__(self, request: TraceRequest) -> None:
        model, phase = request.model, request.phase
        if phase == "train" and "optimizer" in unbuilt_parts(model):
            raise Unsupported("a callback has compiled the model anew")
        if request.form.has_text:
            raise Unsupported(HOLDS_TEXT)
        self._form, self._variables = request.form, nest.leaves(variables_in_groups(model, phase))
        self._trainable = [variable.trainable for variable in self._variables]
        self.log_values: Sequence[Any] = []
        self._python = None if model.jit_compile else eager.PythonState(model, self._variables)
        with self._python.left_alone() if self._python else contextlib.nullcontext():
            reading = read(request) if self._python else recall(request, read)
        self._step, self.log_layout, self._logs, digest, convolves = reading
        self._options = options_for(request, self._step)
        self.fingerprint = f"{digest}-{self.log_layout.loss}-{self._options}"
        self.constants, self.pads_widths = self._step.constants.tobytes(), self._step.pads_widths
        self.suits_a_loop = is_on_a_gpu() or not convolves
        if self._python and phase == "train" and request.is_usual:
            with self._python.left_alone():
                self._check_against_eager(request)

    @property
    def step_bytes(self) -> int:
        return self._step.formula.bytes

    def accepts(self, form: Form) -> bool:
        return form == self._form

    def is_current(self) -> bool:
        # Keras's function takes the trainable variables apart, so freezing one has it traced anew.
        if self._trainable != [variable.trainable for variable in self._variables]:
            return False
        return self._python is None or self._python.is_unchanged()

    def compile(self, length: int) -> tuple[Any, DrawsAhead]:
        formula, leaves = self._step.formula, len(self._step.formula.batch)
        draws = DrawsAhead(formula, length, in_bulk)

        def step(constants: Any, state: list[Any], batch: list[Any]) -> list[Any]:
            return formula(constants, state, batch[:leaves], draws.by_line(batch[leaves:]))

        chunk = specs([*formula.batch, *draws.inputs], length)
        inputs = specs(formula.state), self._step.constants, chunk
        return compile_steps(step, inputs, self._options, self._logs, self.log_layout.loss), draws

    def compile_stack(self, shape: StackShape) -> Any:
        (length, width, has_own_batches), formula = shape, self._step.formula
        moves_for(formula.state, width)  # So that they are compiled meanwhile.
        step = jax.vmap(formula, (0, 0, 0 if has_own_batches else None))
        chunk = specs(formula.batch, length, *[width] * has_own_batches)
        constants = np.stack([self._step.constants] * width)
        return compile_steps(step, (specs(formula.state, width), constants, chunk), self._options)

    def run(self, program: tuple[Any, DrawsAhead], chunk: list[Any], count: int) -> int:
        (function, draws), state = program, padded(self._variables, self._step)
        chunk = self._step.formula.fitted(chunk, count) + draws.for_steps(state.__getitem__, count)
        taken, results = function(state, self._step.constants, chunk, count)
        assign_padded(self._variables, self._step, results[: len(state)])
        self.log_values = results[len(state) :]
        return count if self.log_layout.loss is None else int(taken)

    def wait(self) -> None:
        compiling.wait()
        jax.block_until_ready([variable._value for variable in self._variables])

    def stack(self, traces: Sequence[Any], shape: StackShape) -> StackedState:
        members = [(trace._variables, trace._step) for trace in traces]
        return StackedState(members, shape.width)

    def _check_against_eager(self, request: TraceRequest) -> None:
        values = [variable._value for variable in self._variables]
        batch, formula = jax.device_put(nest.leaves(request.batch)), self._step.formula

        def compiled() -> list[Any]:
            state = padded(self._variables, self._step)
            after = jax.jit(lambda *given: formula(*given))(self._step.constants, state, batch)
            return with_shapes(after[: len(values)], [value.shape for value in values])

        key = self.fingerprint, self.constants
        eager.check_agreement(key, lambda: models_step(request, values, batch)[0], compiled, values)
