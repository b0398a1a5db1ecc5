"""Decides how large a group a trial asks to train in."""

from __future__ import annotations

import math

from manyfit.system.memory import available_memory
from manyfit.training.batches.chunks import Chunk
from manyfit.training.compat.keras_api import BACKEND, is_on_a_gpu
from manyfit.training.compat.model_state import variables_of
from manyfit.training.engines.base import Trainable
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.runner import Owner
from manyfit.training.engines.steps import Steps

_MOST_STACKED = 64
_MOST_STACKED_ON_A_CPU = 8
#: A model with more bytes of variables keeps a device busy with its own arithmetic.
_MOST_STATE_TO_STACK = 8 << 20
#: A group of four saves three quarters of the gathering. Larger ones leave workers idle at the end.
_MOST_UNSTACKED = 4
#: A group computes a frozen part's features once, which is most of each trial's work.
_MOST_BEHIND_A_FROZEN_PART = 32
#: The most bytes that the variables of a group may take.
_MOST_STATE_OF_A_GROUP = 128 << 20
#: The arithmetic of a model that is larger than so many rows dwarfs the gathering.
_MOST_STATE_IN_ROWS = 1024


def group_size_for(compiled: CompiledTrial, *, is_asked_for: bool) -> int:
    if not compiled.circumstances.can_join_a_group or compiled.training.hooks.need_the_process:
        return 1
    cut, state = compiled.cuts.get("train"), _state_bytes(compiled.trial)
    if cut and cut.source.part.is_held_once:
        state = max(1, state - cut.source.part.weights.bytes)
    most = _MOST_STACKED if is_asked_for else _size_that_pays(compiled, state)
    share = compiled.tuning.share_of_memory_for_a_group * available_memory(with_swap=False)[0]
    return max(1, min(most, min(_MOST_STATE_OF_A_GROUP, int(share)) // state))


def worth_benchmarking_stacking(owner: Owner, steps: Steps, group_size: int) -> bool:
    """Tell whether enough steps remain to repay compiling and timing a stacked program."""
    trial = owner.trial
    # A member of a population has no end, and is taken to have come half of its way.
    epochs_left = trial.epoch + 1 if trial.is_held else trial.options["epochs"] - trial.epoch
    models = group_size + owner.circumstances.similar_waiting
    needed = owner.tuning.steps_to_try_stacking["gpu" if is_on_a_gpu() else BACKEND]
    if models * epochs_left * steps.source.steps_per_epoch < needed or steps.why_not_stacked:
        return False
    is_small = _state_bytes(trial) <= _MOST_STATE_TO_STACK
    return is_small and steps.usual is not None and steps.usual.trace.suits_stacking


def _size_that_pays(compiled: CompiledTrial, state: int) -> int:
    steps, cut = compiled.training, compiled.cuts.get("train")
    if cut and not cut.source.keeps_all:
        return _MOST_BEHIND_A_FROZEN_PART
    if compiled.circumstances.has_own_length:  # A group of the longest could outlast all the rest.
        return 1
    loops = steps.usual is not None and steps.usual.length > 1
    if loops and worth_benchmarking_stacking(compiled, steps, 1):
        return _MOST_STACKED if is_on_a_gpu() else _MOST_STACKED_ON_A_CPU
    batch = Chunk.of(steps.source.samples()[0])
    batch_bytes = sum(leaf.nbytes for leaf in batch.leaves)
    if not compiled.trial.train.is_stateless:  # A pipeline may have to run anew for each group.
        return _MOST_UNSTACKED if state <= _MOST_STATE_TO_STACK else 1
    epoch_bytes = batch_bytes * steps.source.steps_per_epoch
    gathers_much = epoch_bytes >= compiled.tuning.least_epoch_bytes_to_share
    is_small = batch.form and state <= _MOST_STATE_IN_ROWS * batch_bytes // batch.form.rows
    return _MOST_UNSTACKED if loops and gathers_much and is_small and not is_on_a_gpu() else 1


def _state_bytes(trial: Trainable) -> int:
    return 1 + sum(4 * int(math.prod(variable.shape)) for variable in variables_of(trial.model))
