"""Traces steps on JAX.

eager      checks a step that Keras would not compile
passes     what rewrites a traced step
threefry   has a worker lower the random generator to faster code
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from manyfit.training.batches.chunks import Form
from manyfit.training.compat.keras_api import build_like_fit, is_on_a_gpu, unbuilt_parts
from manyfit.training.engines.base import Circumstances, Logs, Trainable
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.jax import eager
from manyfit.training.engines.jax.passes.lifting import Lifted
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import (
    HOLDS_TEXT,
    LogLayout,
    Phase,
    TraceRequest,
    Unsupported,
    padded_to,
)
from manyfit.training.spec import nest
from manyfit.training.spec.tuning import Tuning

# XLA's older code generator for CPUs gives the same numbers, in half the time to compile and up to
# twice the time to run. That suits the last partial batch, which comes once in an epoch.
_QUICK_ON_CPU: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
# Unoptimized, it compiles six times as fast again, and runs several times as long. It also rounds
# differently, so the rule goes by the data alone.
_UNOPTIMIZED_ON_CPU = _QUICK_ON_CPU | {"xla_backend_optimization_level": 0}

_FORMS_TO_KEEP = 64
#: For the forms that were lowered last, the fingerprint and whether the program convolves.
_lowered: dict[Hashable, tuple[str, bool]] = {}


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
        groups = _variables_in_groups(model, phase)
        state = nest.map_leaves(lambda variable: variable.value, groups)
        logs, state = steps[phase][1](state, jax.device_put(batch))
        _assign(nest.leaves(groups), nest.leaves(state))
        return logs

    def upload(self, array: Any) -> Any:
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
        model, phase, batch = request.model, request.phase, request.batch
        if phase == "train" and "optimizer" in unbuilt_parts(model):
            raise Unsupported("a callback has compiled the model anew")
        if request.form.has_text:
            raise Unsupported(HOLDS_TEXT)
        groups = _variables_in_groups(model, phase)
        self._form, self._variables = request.form, nest.leaves(groups)
        self._trainable = [variable.trainable for variable in self._variables]
        self.log_values: Sequence[Any] = []
        self._options: dict[str, Any] = {}
        if request.is_last_batch and not is_on_a_gpu():
            is_hidden = request.epoch_length > request.tuning.steps_to_hide_unoptimized
            self._options = _UNOPTIMIZED_ON_CPU if is_hidden else _QUICK_ON_CPU

        def step(state: list[Any], leaves: list[Any]) -> list[Any]:
            # Keras passes the batch through JAX's trees, which sort the keys of a dict.
            data = jax.tree.map(lambda leaf: leaf, nest.with_leaves(batch, leaves))
            logs, after = getattr(model, f"{phase}_step")(nest.with_leaves(groups, state), data)
            self.log_layout = LogLayout(logs, request)
            return [*nest.leaves(after), *self.log_layout.values(logs)]

        self._python = None if model.jit_compile else eager.PythonState(model, self._variables)
        with self._python.left_alone() if self._python else contextlib.nullcontext():
            self._inputs = _shapes(self._values()), _shapes(nest.leaves(batch))
            with eager.with_traceable_crops():
                self._lift(jax.jit(step).trace(*self._inputs).jaxpr)
            if self._python and phase == "train" and request.is_usual:
                given = self._values(), jax.device_put(nest.leaves(batch))
                eager.check_agreement(
                    self.fingerprint,
                    lambda: step(*given),
                    lambda: jax.jit(self._step)(list(self._lifted.constants), *given),
                    given[0],
                )

    def accepts(self, form: Form) -> bool:
        return form == self._form

    def is_current(self) -> bool:
        # Keras's function takes the trainable variables apart, so freezing one has it traced anew.
        if self._trainable != [variable.trainable for variable in self._variables]:
            return False
        return self._python is None or self._python.is_unchanged()

    def compile(self, length: int, width: int = 1) -> Any:
        size, loss = len(self._variables), self.log_layout.loss if width == 1 else None
        logs = self._logs if width == 1 else []

        def steps(state: list[Any], constants: Any, chunk: list[Any], count: Any) -> Any:
            """Return the steps that were taken, and the state with the last step's logs."""
            scalars = list(constants.T)
            step = self._step if width == 1 else jax.vmap(self._step, (0, 0, None))

            def take_step(carried: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
                index, results = carried
                after = step(scalars, results[:size], [leaf[index] for leaf in chunk])
                return index + 1, after[: len(results)]

            def goes_on(carried: tuple[Any, list[Any]]) -> Any:
                index, results = carried
                is_finite = loss is None or jnp.isfinite(results[size + loss]).all()
                return (index < count) & is_finite

            start = 0, [*state, *(jnp.zeros(log.shape, log.dtype) for log in logs)]
            return (
                take_step(start) if length == 1 else jax.lax.while_loop(goes_on, take_step, start)
            )

        own = self._inputs[0], self._lifted.constants
        state, constants = own if width == 1 else _stacked_shapes(own, width)
        chunk = _stacked_shapes(self._inputs[1], length)
        lowered = jax.jit(steps, donate_argnums=0).lower(state, constants, chunk, np.int32(0))
        if self._options:
            try:
                return lowered.compile(self._options)
            except jax.errors.JaxRuntimeError:
                pass  # This version of XLA lacks the option.
        return lowered.compile()

    def run(self, program: Any, chunk: list[Any], count: int) -> int:
        taken, results = _call(program, self._values(), self._lifted.constants, chunk, count)
        _assign(self._variables, results[: len(self._variables)])
        self.log_values = results[len(self._variables) :]
        return count if self.log_layout.loss is None else int(taken)

    def wait(self) -> None:
        jax.block_until_ready(self._values())

    def stack(self, traces: Sequence[Any], width: int) -> _StackedState:
        variables = [trace._variables for trace in traces]
        return _StackedState(variables, [trace._lifted.constants for trace in traces], width)

    def _values(self) -> list[Any]:
        return [variable._value for variable in self._variables]

    def _lift(self, jaxpr: Any) -> None:
        outputs, size = _shapes(jaxpr.out_avals), len(self._variables)
        if outputs[:size] != self._inputs[0] or len(outputs) != size + self.log_layout.size:
            raise Unsupported("the step changes the type of a variable")
        self._logs, self._jaxpr, self._lifted = outputs[size:], jaxpr, Lifted(jaxpr)
        self.constants = self._lifted.constants.tobytes()
        if jaxpr.effects:
            raise self._calling_back()
        form = self._lifted.form
        digest, convolves = known = _lowered.pop(form, None) or self._lower()
        is_raw = self._options is _UNOPTIMIZED_ON_CPU
        self.fingerprint = f"{digest}-{self.log_layout.loss}" + "-raw" * is_raw
        if form is not None:
            _lowered[form] = known
            if len(_lowered) > _FORMS_TO_KEEP:
                del _lowered[next(iter(_lowered))]
        self.suits_a_loop = is_on_a_gpu() or not convolves

    def _calling_back(self) -> Unsupported:
        calls = (e for e in self._jaxpr.eqns if e.effects or "callback" in e.primitive.name)
        places = (source_info_util.summarize(call.source_info) for call in calls)
        lines = (f", in {os.path.basename(place)}" for place in places)
        return Unsupported(f"the model calls back into Python{next(lines, '')}")

    def _step(self, scalars: list[Any], state: list[Any], batch: list[Any]) -> Any:
        return self._lifted.function(*scalars, *state, *batch)

    def _lower(self) -> tuple[str, bool]:
        # With unused arguments dropped, equal texts could read different variables.
        step = jax.jit(self._step, keep_unused=True)
        text = step.lower(_shapes(self._lifted.constants), *self._inputs).as_text()
        if "callback" in text:
            raise self._calling_back()
        # JAX may pass large constants beside the text.
        fingerprint = hashlib.sha256(text.encode() + self._lifted.digest).hexdigest()
        return fingerprint, "stablehlo.convolution" in text


class _StackedState:
    """The state of several models along a new first axis."""

    def __init__(self, variables: list[list[Any]], constants: list[Any], width: int) -> None:
        self._variables = variables
        # By way of the host, since JAX would compile a concatenation for every shape.
        columns = zip(*padded_to(variables, width), strict=True)
        self._state = jax.device_put([np.stack([v.value for v in column]) for column in columns])
        self._constants = np.stack(padded_to(constants, width))

    def run(self, program: Any, chunk: list[Any], count: int) -> None:
        _, self._state = _call(program, self._state, self._constants, chunk, count)

    def wait(self) -> None:
        jax.block_until_ready(self._state)

    def sync(self) -> None:
        state = jax.device_get(self._state)
        for n, variables in enumerate(self._variables):
            _assign(variables, jax.device_put([np.array(values[n]) for values in state]))


def _call(program: Any, state: list[Any], constants: Any, chunk: list[Any], count: int) -> Any:
    # Calls return at once, so without this the whole epoch's batches could pile up.
    state[-1].block_until_ready()
    return program(state, constants, chunk, np.int32(count))


def _variables_in_groups(model: Any, phase: Phase) -> tuple[list[Any], ...]:
    """Return the variables in the order of the state that a step takes."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    groups += [model.optimizer.variables] if phase == "train" else []
    return tuple(list(group) for group in (*groups, model.metrics_variables))


def _assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable._direct_assign(value)  # The checks of `assign` take longer than a small step.


def _shapes(arrays: Any) -> list[Any]:
    canonical = jax.dtypes.canonicalize_dtype
    return [jax.ShapeDtypeStruct(array.shape, canonical(array.dtype)) for array in arrays]


def _stacked_shapes(arrays: Any, count: int) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((count, *a.shape), a.dtype), arrays)
