"""Tries out Keras's layers that change images at random, to see what they draw from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from manyfit.training.compat.global_state import RandomState
from manyfit.training.compat.keras_api import BACKEND, keras, to_numpy
from manyfit.training.engines.frozen.graph import Call

NAMES = r"Random[A-Z]\w+"


def is_random_layer(operation: Any) -> bool:
    inner = operation._flatten_layers() if isinstance(operation, keras.Layer) else [operation]
    return all(
        type(each).__module__.startswith("keras.src.layers.")
        and re.fullmatch(NAMES, type(each).__name__)
        and each.activity_regularizer is None
        for each in inner
    )


def is_augmentation(call: Call) -> bool:
    """Tell whether a call changes images by a generator of its own, and by no other."""
    if not is_random_layer(call.operation):
        return False
    if BACKEND != "torch" and call.kwargs["training"] is not False:
        return True  # Its trace will show any other generator.
    scope, draws_globally = _tried([call])
    return bool(scope.state_mapping) and not draws_globally


def draws_nothing(call: Call) -> bool:
    scope, draws_globally = _tried([call])
    return not (scope.state_mapping or draws_globally)


def strides_of(calls: Iterable[Call], seeds: Sequence[Any]) -> list[Any]:
    """Return by how much a batch moves each of these states of generators."""
    scope, _ = _tried(calls)
    before = [to_numpy(seed).astype("int64") for seed in seeds]
    with scope:
        return [to_numpy(seed) - start for seed, start in zip(seeds, before, strict=True)]


def _tried(calls: Iterable[Call]) -> tuple[Any, bool]:
    """Return a scope with what the calls would assign, and whether they draw a global number."""
    before = RandomState.capture()
    with keras.StatelessScope() as scope:
        for call in calls:
            call.run({v: keras.ops.zeros((1, *v.shape[1:]), v.dtype) for v in call.inputs})
    after = RandomState.capture()
    before.install()
    return scope, after.digest() != before.digest()
