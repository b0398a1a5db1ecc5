"""Faster random numbers for JAX on a CPU, with the same bits.

For CPUs alone, JAX lowers its generator to a loop of five rounds. XLA runs each operation of so
small a loop on its own, which takes half the step of a small model with dropout, and needs about a
second to compile it for every shape of weight. Unrolled, as for GPUs, it is a single kernel.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.random import threefry2x32_p

from manyfit.training.engines import patches

#: Before this version, XLA's code for the unrolled form is no faster.
_PAYS_FROM = (0, 10)


@contextlib.contextmanager
def unrolled() -> Iterator[None]:
    """Hide the rule for CPUs, so that the general one applies. A JAX without it is left alone."""
    rules, rule = _rules_for_cpus(), None
    if rules is not None:
        rule = rules.pop(threefry2x32_p, None)
    try:
        yield
    finally:
        if rule is not None:
            rules[threefry2x32_p] = rule


def _rules_for_cpus() -> Any:
    if jax.__version_info__ < _PAYS_FROM:
        return None
    try:
        return patches.LOWERING_RULES_FOR_CPUS.resolve()["cpu"]
    except (ImportError, AttributeError):
        return None
