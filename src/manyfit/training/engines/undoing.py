"""Takes back steps that several trials have tried. Call these outside of any scope."""

from __future__ import annotations

from collections.abc import Sequence

from manyfit.training.compat.model_state import TrainingState
from manyfit.training.engines.base import Trainable


def states_of(trials: Sequence[Trainable]) -> list[TrainingState]:
    states = []
    for trial in trials:
        with trial.global_state.entered():
            states.append(TrainingState.capture(trial.model))
    return states


def restore(trials: Sequence[Trainable], states: Sequence[TrainingState]) -> None:
    for trial, state in zip(trials, states, strict=True):
        with trial.global_state.entered():
            state.restore(trial.model)
