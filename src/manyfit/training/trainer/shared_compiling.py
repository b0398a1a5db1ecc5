"""Has JAX compile a step of `evaluate` or `predict` once for all models that lower to its text."""

from __future__ import annotations

import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.jax.passes.reading import digest_of
from manyfit.training.trainer import patches

_MOST_KEPT = 16

_programs: OrderedDict[Hashable, Any] = OrderedDict()


def sharing_programs() -> contextlib.AbstractContextManager[Any]:
    """Share the programs of the step functions that Keras makes inside this block."""
    if keras.distribution.distribution() or keras.config.is_nnx_enabled():
        return contextlib.nullcontext()
    return patches.JAX_JIT.applied(lambda stock: _SharedJit)


class _SharedJit:
    """Stands in for `jax.jit`. Each model is still traced, which is what proves two equal."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        # With unused arguments dropped, equal texts could read different variables.
        self._jitted = jax.jit(function, keep_unused=True, **options)
        self._by_form: dict[Hashable, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        if jax.config.jax_disable_jit or any(isinstance(x, jax.core.Tracer) for x in leaves):
            return self._jitted(*arguments)
        form = tree, *((jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves)
        if (program := self._by_form.get(form)) is None:
            program = self._by_form[form] = self._program_for(arguments, form)
        return program(*arguments)

    def _program_for(self, arguments: tuple[Any, ...], form: Hashable) -> Any:
        traced = self._jitted.trace(*arguments)
        lowered = traced.lower()
        text = lowered.as_text()
        if traced.jaxpr.effects or "callback" in text:  # The text does not say what is called.
            return self._jitted
        # JAX may pass large constants beside the text.
        digest = hashlib.sha256(text.encode() + digest_of(traced.jaxpr.consts)).digest()
        key = digest, form, lowered.out_tree, repr(jax.config.values)
        _programs[key] = program = _programs.pop(key, None) or lowered.compile()
        if len(_programs) > _MOST_KEPT:
            _programs.popitem(last=False)
        return program
