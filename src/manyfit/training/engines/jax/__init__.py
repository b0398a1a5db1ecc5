"""Traces steps on JAX.

passes     what rewrites a traced step
threefry   has a worker lower the random generator to faster code
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from manyfit.training.compat.keras_api import is_on_a_gpu, unbuilt_parts
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.jax.passes.lifting import Lifted
from manyfit.training.engines.tracing import TraceRequest, Unsupported, padded_to
from manyfit.training.spec import nest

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
    def trace(self, request: TraceRequest) -> JaxTrace:
        return JaxTrace(request)


class JaxTrace:
    """A step as a pure function of the variables, so that its program holds no model."""

    retains = 0
    suits_stacking = True

    def __init__(self, request: TraceRequest) -> None:
        model, phase, batch = request.model, request.phase, request.batch
        if phase == "train" and "optimizer" in unbuilt_parts(model):
            raise Unsupported("a callback has compiled the model anew")
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables] if phase == "train" else []
        groups = [list(group) for group in (*groups, model.metrics_variables)]
        self._variables = nest.leaves(groups)
        self._state: list[Any] | None = None
        self._options: dict[str, Any] = {}
        if not (request.is_first_shape or is_on_a_gpu()):
            is_hidden = request.epoch_length > request.tuning.steps_to_hide_unoptimized
            self._options = _UNOPTIMIZED_ON_CPU if is_hidden else _QUICK_ON_CPU

        def step(state: list[Any], leaves: list[Any]) -> list[Any]:
            # Keras passes the batch through `jax.jit`, which sorts the keys of a dict.
            data = jax.tree.map(lambda leaf: leaf, nest.with_leaves(batch, leaves))
            logs, after = getattr(model, f"{phase}_step")(
                tuple(nest.with_leaves(groups, state)), data
            )
            self.log_names = set(logs)
            return nest.leaves(after)

        self._inputs = _shapes(v.value for v in self._variables), _shapes(nest.leaves(batch))
        jaxpr = jax.jit(step).trace(*self._inputs).jaxpr
        if _shapes(jaxpr.out_avals) != self._inputs[0]:
            raise Unsupported("the step changes the type of a variable")
        if jaxpr.effects:
            raise Unsupported("the model calls back into Python")
        self._lifted = Lifted(jaxpr)
        form = self._lifted.form
        digest, convolves = known = _lowered.pop(form, None) or self._lower()
        self.fingerprint = digest + "-raw" * (self._options is _UNOPTIMIZED_ON_CPU)
        if form is not None:
            _lowered[form] = known
            if len(_lowered) > _FORMS_TO_KEEP:
                del _lowered[next(iter(_lowered))]
        self.suits_a_loop = is_on_a_gpu() or not convolves

    def compile(self, length: int, width: int = 1) -> Any:
        def steps(state: list[Any], constants: Any, chunk: list[Any], count: Any) -> Any:
            scalars = list(constants.T)

            def take_step(index: Any, state: list[Any]) -> Any:
                batch = [leaf[index] for leaf in chunk]
                step = self._step if width == 1 else jax.vmap(self._step, (0, 0, None))
                return step(scalars, state, batch)

            return (
                take_step(0, state)
                if length == 1
                else jax.lax.fori_loop(0, count, take_step, state)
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

    def run(self, program: Any, chunk: list[Any], count: int) -> None:
        if self._state is None:
            self._state = [variable.value for variable in self._variables]
        self._state = _call(program, self._state, self._lifted.constants, chunk, count)

    def wait(self) -> None:
        jax.block_until_ready(self._state)

    def sync(self) -> None:
        if self._state is not None:
            _assign(self._variables, self._state)
            self._state = None

    def stack(self, traces: Sequence[Any], width: int) -> _StackedState:
        variables = [trace._variables for trace in traces]
        return _StackedState(variables, [trace._lifted.constants for trace in traces], width)

    def upload(self, array: Any) -> Any:
        return jax.device_put(array)

    def _step(self, scalars: list[Any], state: list[Any], batch: list[Any]) -> Any:
        return self._lifted.function(*scalars, *state, *batch)

    def _lower(self) -> tuple[str, bool]:
        # With unused arguments dropped, equal texts could read different variables.
        step = jax.jit(self._step, keep_unused=True)
        text = step.lower(_shapes(self._lifted.constants), *self._inputs).as_text()
        if "callback" in text:
            raise Unsupported("the model calls back into Python")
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
        self._state = _call(program, self._state, self._constants, chunk, count)

    def wait(self) -> None:
        jax.block_until_ready(self._state)

    def sync(self) -> None:
        state = jax.device_get(self._state)
        for n, variables in enumerate(self._variables):
            _assign(variables, jax.device_put([np.array(values[n]) for values in state]))


def _call(program: Any, state: list[Any], constants: Any, chunk: list[Any], count: int) -> Any:
    # Calls return at once, so without this the whole epoch's batches could pile up.
    jax.block_until_ready(state[-1])
    return program(state, constants, chunk, np.int32(count))


def _assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _shapes(arrays: Any) -> list[Any]:
    canonical = jax.dtypes.canonicalize_dtype
    return [jax.ShapeDtypeStruct(array.shape, canonical(array.dtype)) for array in arrays]


def _stacked_shapes(arrays: Any, count: int) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((count, *a.shape), a.dtype), arrays)
