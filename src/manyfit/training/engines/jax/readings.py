"""Traces a model's step, and turns it into a formula with a fingerprint."""

from __future__ import annotations

import functools
import hashlib
import os
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util

from manyfit.training.compat.keras_api import is_on_a_gpu
from manyfit.training.engines.jax import eager
from manyfit.training.engines.jax.loops import specs
from manyfit.training.engines.jax.passes.bind import Bind
from manyfit.training.engines.jax.passes.reading import digest_of, listing_of
from manyfit.training.engines.jax.state import variables_in_groups
from manyfit.training.engines.listings.formula import Formula, Step
from manyfit.training.engines.tracing import LogLayout, TraceRequest, Unsupported
from manyfit.training.spec import nest


class Reading(NamedTuple):
    """All that tracing finds. It holds no model."""

    step: Step
    log_layout: LogLayout
    logs: list[Any]
    digest: str
    #: Whether it has a convolution that is not rewritten, which XLA may run slowly in a loop.
    convolves: bool


def models_step(
    request: TraceRequest, state: list[Any], leaves: list[Any]
) -> tuple[list[Any], Any]:
    """Return the state after the model's own step, and the step's logs."""
    groups = nest.with_leaves(variables_in_groups(request.model, request.phase), state)
    # Keras passes the batch through JAX's trees, which sort the keys of a dict.
    batch = jax.tree.map(lambda leaf: leaf, nest.with_leaves(request.batch, leaves))
    logs, after = getattr(request.model, f"{request.phase}_step")(groups, batch)
    return nest.leaves(after), logs


def read(request: TraceRequest) -> Reading:
    layouts = []

    def flat_step(state: list[Any], leaves: list[Any]) -> list[Any]:
        after, logs = models_step(request, state, leaves)
        layouts.append(LogLayout(logs, request))
        return [*after, *layouts[0].values(logs)]

    variables = nest.leaves(variables_in_groups(request.model, request.phase))
    state, batch = _shapes([v._value for v in variables]), _shapes(nest.leaves(request.batch))
    with eager.with_traceable_crops():
        jaxpr = jax.jit(flat_step).trace(state, batch).jaxpr
    outputs, (layout,) = _shapes(jaxpr.out_avals), layouts
    if outputs[: len(state)] != state or len(outputs) != len(state) + layout.size:
        raise Unsupported("the step changes the type of a variable")
    if jaxpr.effects:
        raise _calling_back(jaxpr)
    step = Step.of(listing_of(jaxpr, len(state), rewrites=_gains_by_rewrites(request)), request)
    digest, calls_back = _lowered(step.formula, len(step.constants), repr(jax.config.values))
    if calls_back:
        raise _calling_back(jaxpr)
    binds = (line.action for line in step.formula.lines if isinstance(line.action, Bind))
    convolves = any(bind.runs(jax.lax.conv_general_dilated_p) for bind in binds)
    return Reading(step, layout, outputs[len(state) :], digest, convolves)


def _gains_by_rewrites(request: TraceRequest) -> bool:
    """A last batch may be compiled without optimization, which only a library's kernels bear."""
    return not (is_on_a_gpu() or (request.is_last_batch and request.hides_a_slow_last_batch))


@functools.lru_cache(maxsize=64)
def _lowered(formula: Formula, constants: int, settings: str) -> tuple[str, bool]:
    """Return a digest of a formula, and whether it calls back."""
    inputs = np.zeros(constants, "float32"), specs(formula.state), specs(formula.batch)
    # With unused arguments dropped, equal texts could read different variables.
    traced = jax.jit(lambda *given: formula(*given), keep_unused=True).trace(*inputs)
    text = traced.lower().as_text()
    # JAX may pass large constants beside the text.
    digest = hashlib.sha256(text.encode() + digest_of(traced.jaxpr.consts)).hexdigest()
    return digest, "callback" in text


def _calling_back(jaxpr: Any) -> Unsupported:
    calls = (e for e in jaxpr.eqns if e.effects or "callback" in e.primitive.name)
    places = (source_info_util.summarize(call.source_info) for call in calls)
    lines = (f", in {os.path.basename(place)}" for place in places)
    return Unsupported(f"the model calls back into Python{next(lines, '')}")


def _shapes(arrays: Any) -> list[Any]:
    canonical = jax.dtypes.canonicalize_dtype
    return [jax.ShapeDtypeStruct(array.shape, canonical(array.dtype)) for array in arrays]
