"""Traces steps on JAX.

eager          checks a step that Keras would not compile
initializers   spares building a model its compilations
passes         what rewrites a traced step
threefry       has a worker lower the random generator to faster code
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from manyfit.training.batches.chunks import Form
from manyfit.training.compat.keras_api import build_like_fit, is_on_a_gpu, unbuilt_parts
from manyfit.training.engines.base import Circumstances, Logs, Trainable
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.jax import eager
from manyfit.training.engines.jax.passes.reading import digest_of, listing_of
from manyfit.training.engines.listings.draws import DrawsAhead
from manyfit.training.engines.listings.formula import Formula, Step, resized
from manyfit.training.engines.recall import recall
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import (
    HOLDS_TEXT,
    LogLayout,
    Phase,
    StackShape,
    TraceRequest,
    Unsupported,
    padded_to,
)
from manyfit.training.spec import nest
from manyfit.training.spec.tuning import Tuning

# XLA's older code generator for CPUs gives the same numbers, in half the time to compile and up to
# twice the time to run. That suits the last partial batch, which comes once in an epoch.
_QUICK_ON_CPU: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
#: It also suits a small network whose epoch has no more steps than this.
_STEPS_TO_COMPILE_QUICKLY = 64
# Unoptimized, it compiles six times as fast again, and runs several times as long. It also rounds
# differently, so the rule goes by the data alone.
_UNOPTIMIZED_ON_CPU = _QUICK_ON_CPU | {"xla_backend_optimization_level": 0}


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


class _Reading(NamedTuple):
    """All that tracing finds. It holds no model."""

    step: Step
    log_layout: LogLayout
    logs: list[Any]
    digest: str
    convolves: bool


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
        self._form, self._variables = request.form, nest.leaves(_variables_in_groups(model, phase))
        self._trainable = [variable.trainable for variable in self._variables]
        self.log_values: Sequence[Any] = []
        self._python = None if model.jit_compile else eager.PythonState(model, self._variables)
        with self._python.left_alone() if self._python else contextlib.nullcontext():
            reading = _read(request) if self._python else recall(request, _read)
            self._step, self.log_layout, self._logs, digest, convolves = reading
            self.constants, self.pads_widths = (
                self._step.constants.tobytes(),
                self._step.pads_widths,
            )
            self._options = _options_for(request, self._step)
            self.fingerprint = f"{digest}-{self.log_layout.loss}-{self._options}"
            if self._python and phase == "train" and request.is_usual:
                self._check_against_eager(request)
        self.suits_a_loop = is_on_a_gpu() or not convolves

    def accepts(self, form: Form) -> bool:
        return form == self._form

    def is_current(self) -> bool:
        # Keras's function takes the trainable variables apart, so freezing one has it traced anew.
        if self._trainable != [variable.trainable for variable in self._variables]:
            return False
        return self._python is None or self._python.is_unchanged()

    def compile(self, length: int) -> tuple[Any, DrawsAhead]:
        formula, leaves = self._step.formula, len(self._step.formula.batch)
        draws = DrawsAhead(formula, length, _in_bulk)

        def step(constants: Any, state: list[Any], batch: list[Any]) -> list[Any]:
            return formula(constants, state, batch[:leaves], draws.by_line(batch[leaves:]))

        chunk = _specs([*formula.batch, *draws.inputs], length)
        inputs = _specs(formula.state), self._step.constants, chunk
        return self._compiled(step, self._logs, self.log_layout.loss, *inputs), draws

    def compile_stack(self, shape: StackShape) -> Any:
        (length, width, has_own_batches), formula = shape, self._step.formula
        step = jax.vmap(formula, (0, 0, 0 if has_own_batches else None))
        chunk = _specs(formula.batch, length, *[width] * has_own_batches)
        constants = np.stack([self._step.constants] * width)
        return self._compiled(step, [], None, _specs(formula.state, width), constants, chunk)

    def run(self, program: tuple[Any, DrawsAhead], chunk: list[Any], count: int) -> int:
        (function, draws), formula, state = program, self._step.formula, self._state()
        chunk = formula.fitted(chunk, count) + draws.for_steps(state.__getitem__, count)
        taken, results = _call(function, state, self._step.constants, chunk, count)
        self.log_values = results[len(state) :]
        if self.pads_widths:
            self._unpad(results)
        else:
            _assign(self._variables, results[: len(state)])
        return count if self.log_layout.loss is None else int(taken)

    def wait(self) -> None:
        jax.block_until_ready([variable._value for variable in self._variables])

    def stack(self, traces: Sequence[Any], shape: StackShape) -> _StackedState:
        members = [(trace._variables, trace._step) for trace in traces]
        return _StackedState(members, shape.width)

    def _state(self) -> list[Any]:
        values = [variable._value for variable in self._variables]
        if not self.pads_widths:
            return values
        return _resized(values, [shape for shape, _ in self._step.formula.state])

    def _unpad(self, results: list[Any]) -> None:
        """Assign the variables, but not those that were padded only to be read."""
        formula, variables = self._step.formula, self._variables
        due = [
            n
            for n, v in enumerate(variables)
            if formula.results[n] != n or formula.state[n][0] == v.shape
        ]
        values = _resized([results[n] for n in due], [variables[n].shape for n in due])
        on_the_host = jax.device_put([v for v in values if isinstance(v, np.ndarray)][::-1])
        placed = [on_the_host.pop() if isinstance(v, np.ndarray) else v for v in values]
        _assign([variables[n] for n in due], placed)

    def _compiled(self, step: Any, logs: list[Any], loss: int | None, *inputs: Any) -> Any:
        def steps(state: list[Any], constants: Any, chunk: list[Any], count: Any) -> Any:
            """Return the steps that were taken, and the state with the last step's logs."""

            def take_step(carried: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
                index, results = carried
                after = step(constants, results[: len(state)], [leaf[index] for leaf in chunk])
                return index + 1, after[: len(results)]

            def goes_on(carried: tuple[Any, list[Any]]) -> Any:
                index, results = carried
                is_finite = loss is None or jnp.isfinite(results[len(state) + loss]).all()
                return (index < count) & is_finite

            start = 0, [*state, *(jnp.zeros(log.shape, log.dtype) for log in logs)]
            is_single = len(chunk[0]) == 1
            return take_step(start) if is_single else jax.lax.while_loop(goes_on, take_step, start)

        lowered = jax.jit(steps, donate_argnums=0).lower(*inputs, np.int32(0))
        if self._options:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # This XLA lacks the option.
                return lowered.compile(self._options)
        return lowered.compile()

    def _check_against_eager(self, request: TraceRequest) -> None:
        values = [variable._value for variable in self._variables]
        batch, formula = jax.device_put(nest.leaves(request.batch)), self._step.formula

        def compiled() -> list[Any]:
            state = jax.jit(formula)(self._step.constants, self._state(), batch)[: len(values)]
            return _resized(state, [value.shape for value in values])

        eager.check_agreement(
            self.fingerprint, lambda: _take_step(request, values, batch)[0], compiled, values
        )


class _StackedState:
    """The state of several models along a new first axis."""

    def __init__(self, members: list[tuple[list[Any], Step]], width: int) -> None:
        self._variables = [variables for variables, _ in members]
        # By way of the host, since JAX would compile a concatenation for every shape.
        columns = zip(*padded_to(self._variables, width), strict=True)
        self._state = jax.device_put(
            [
                np.stack([resized(np.asarray(variable.value), shape) for variable in column])
                for column, (shape, _) in zip(columns, members[0][1].formula.state, strict=True)
            ]
        )
        self._constants = np.stack(padded_to([step.constants for _, step in members], width))

    def run(self, program: Any, chunk: list[Any], count: int) -> None:
        _, self._state = _call(program, self._state, self._constants, chunk, count)

    def wait(self) -> None:
        jax.block_until_ready(self._state)

    def sync(self) -> None:
        state = jax.device_get(self._state)
        for n, variables in enumerate(self._variables):
            pairs = zip(state, variables, strict=True)
            _assign(
                variables, jax.device_put([resized(np.array(v[n]), to.shape) for v, to in pairs])
            )


def _take_step(request: TraceRequest, state: list[Any], leaves: list[Any]) -> tuple[list[Any], Any]:
    """Return the state after the model's own step, and the step's logs."""
    groups = nest.with_leaves(_variables_in_groups(request.model, request.phase), state)
    # Keras passes the batch through JAX's trees, which sort the keys of a dict.
    batch = jax.tree.map(lambda leaf: leaf, nest.with_leaves(request.batch, leaves))
    logs, after = getattr(request.model, f"{request.phase}_step")(groups, batch)
    return nest.leaves(after), logs


def _read(request: TraceRequest) -> _Reading:
    layouts = []

    def flat_step(state: list[Any], leaves: list[Any]) -> list[Any]:
        after, logs = _take_step(request, state, leaves)
        layouts.append(LogLayout(logs, request))
        return [*after, *layouts[0].values(logs)]

    variables = nest.leaves(_variables_in_groups(request.model, request.phase))
    state, batch = _shapes([v._value for v in variables]), _shapes(nest.leaves(request.batch))
    with eager.with_traceable_crops():
        jaxpr = jax.jit(flat_step).trace(state, batch).jaxpr
    outputs, (layout,) = _shapes(jaxpr.out_avals), layouts
    if outputs[: len(state)] != state or len(outputs) != len(state) + layout.size:
        raise Unsupported("the step changes the type of a variable")
    if jaxpr.effects:
        raise _calling_back(jaxpr)
    step = Step.of(listing_of(jaxpr, len(state)), request)
    digest, convolves, calls_back = _lowered(
        step.formula, len(step.constants), repr(jax.config.values)
    )
    if calls_back:
        raise _calling_back(jaxpr)
    return _Reading(step, layout, outputs[len(state) :], digest, convolves)


@functools.lru_cache(maxsize=64)
def _lowered(formula: Formula, constants: int, settings: str) -> tuple[str, bool, bool]:
    """Return a digest of a formula, and whether it convolves and whether it calls back."""
    inputs = np.zeros(constants, "float32"), _specs(formula.state), _specs(formula.batch)
    # With unused arguments dropped, equal texts could read different variables.
    traced = jax.jit(lambda *given: formula(*given), keep_unused=True).trace(*inputs)
    text = traced.lower().as_text()
    # JAX may pass large constants beside the text.
    digest = hashlib.sha256(text.encode() + digest_of(traced.jaxpr.consts)).hexdigest()
    return digest, "stablehlo.convolution" in text, "callback" in text


@functools.lru_cache(maxsize=32)
def _in_bulk(formula: Formula, length: int) -> Callable[[list[Any], int], Any]:
    def draws(seeds: list[Any], count: Any) -> Any:
        def draw(index: Any, carried: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            *after, numbers = formula(None, carried[0], ())
            return after, carried[1].at[index].set(numbers)

        empty = jnp.zeros((length, *formula.lines[-1].shapes[0]), "uint32")
        return jax.lax.fori_loop(0, count, draw, (seeds, empty))[1]

    function: Callable[[list[Any], int], Any] = jax.jit(draws)
    return function


def _calling_back(jaxpr: Any) -> Unsupported:
    calls = (e for e in jaxpr.eqns if e.effects or "callback" in e.primitive.name)
    places = (source_info_util.summarize(call.source_info) for call in calls)
    lines = (f", in {os.path.basename(place)}" for place in places)
    return Unsupported(f"the model calls back into Python{next(lines, '')}")


def _options_for(request: TraceRequest, step: Step) -> dict[str, Any]:
    if is_on_a_gpu():
        return {}
    if step.pads_rows or not request.is_last_batch:
        is_small = step.pads_widths and request.epoch_length <= _STEPS_TO_COMPILE_QUICKLY
        return _QUICK_ON_CPU if is_small else {}
    is_hidden = request.epoch_length > request.tuning.steps_to_hide_unoptimized
    return _UNOPTIMIZED_ON_CPU if is_hidden else _QUICK_ON_CPU


def _call(program: Any, state: list[Any], constants: Any, chunk: list[Any], count: int) -> Any:
    # Calls return at once, so without this the whole epoch's batches could pile up.
    jax.block_until_ready(state[-1])
    return program(state, constants, chunk, np.int32(count))


def _resized(values: list[Any], shapes: list[Any]) -> list[Any]:
    """Pad or cut arrays. A CPU would take longer to compile that than to do it a thousand times."""
    if is_on_a_gpu():
        return list(_resized_on_the_device(values, tuple(shapes)))
    pairs = zip(values, shapes, strict=True)
    return [v if v.shape == shape else resized(np.asarray(v), shape) for v, shape in pairs]


@functools.partial(jax.jit, static_argnums=1)
def _resized_on_the_device(values: list[Any], shapes: tuple[Any, ...]) -> list[Any]:
    return [
        jax.lax.pad(v, v.dtype.type(0), [(0, to - n, 0) for n, to in zip(v.shape, s, strict=True)])
        for v, s in zip(values, shapes, strict=True)
    ]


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


def _specs(inputs: Sequence[tuple[Any, Any]], *leading: int) -> list[Any]:
    return [jax.ShapeDtypeStruct((*leading, *shape), dtype) for shape, dtype in inputs]
