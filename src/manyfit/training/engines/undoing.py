"""Takes back steps that several trials have tried."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from manyfit.training.compat.global_state import GlobalState
from manyfit.training.compat.model_state import TrainingState
from manyfit.training.engines.base import Trainable


def inside(state: GlobalState) -> contextlib.AbstractContextManager[None]:
    """Enter a trial's state, from its own scope or from none."""
    return contextlib.nullcontext() if state.is_entered else state.entered()


def states_of(trials: Sequence[Trainable]) -> list[TrainingState]:
    states = []
    for trial in trials:
        with inside(trial.global_state):
            states.append(TrainingState.capture(trial.model))
    return states


def restore(trials: Sequence[Trainable], states: Sequence[TrainingState]) -> None:
    for trial, state in zip(trials, states, strict=True):
        with inside(trial.global_state):
            state.restore(trial.model)
