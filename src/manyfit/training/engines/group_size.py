"""How large a group a trial would like to train in."""

from __future__ import annotations

import math

from manyfit.system.memory import available_memory
from manyfit.training.compat.keras_api import BACKEND, is_keras_own, is_on_a_gpu
from manyfit.training.compat.model_state import variables_of
from manyfit.training.engines.steps import Steps
from manyfit.training.spec import nest
from manyfit.training.trainer.live_trial import LiveTrial
from manyfit.workers.context import current

_MOST_STACKED = 64
_MOST_STACKED_ON_A_CPU = 8
# A larger model's own arithmetic keeps a device busy.
_MOST_STATE_TO_STACK = 8 << 20
# The steps that pay for compiling and timing a stack, given how likely it is to be faster.
_STEPS_TO_TRY_STACKING = {"torch": 4_000, "gpu": 20_000, "jax": 400_000, "tensorflow": 400_000}
# So many save three quarters of the gathering. Larger groups would leave workers idle at the end.
_MOST_IN_TURN = 4
# What the variables of a group may take, and of the host's free memory. A trial needs several times
# as much, for gradients and snapshots.
_STATE_BYTES = 128 << 20
_SHARE_OF_THE_HOST = 1 / 64
# Gathering is worth sharing where it takes milliseconds, and is not dwarfed by the arithmetic.
_LEAST_EPOCH_BYTES = 16 << 20
_MOST_STATE_IN_ROWS = 1024
_HOOKS = [f"on_{span}_{edge}" for span in ("train", "epoch", "test") for edge in ("begin", "end")]


def company_for(trial: LiveTrial, steps: Steps, *, is_asked_for: bool) -> int:
    # A function may give each trial other data, or give all of them the same callback.
    if trial.spec.takes.keys() - {"model", "after"} or trial.spec.fold is not None:
        return 1
    state = _bytes_of(trial)
    most = _MOST_STACKED if is_asked_for else _unasked(trial, steps, state)
    room = min(_STATE_BYTES, int(_SHARE_OF_THE_HOST * available_memory(with_swap=False)[0]))
    return max(1, min(most, room // state))


def pays_to_try_stacking(trial: LiveTrial, steps: Steps, size: int) -> bool:
    """For a group of this size, and the trials like it that this worker has ahead."""
    ahead = (size + trial.similar_waiting) * trial.epochs_ahead * steps.in_an_epoch
    is_enough = ahead >= _STEPS_TO_TRY_STACKING["gpu" if is_on_a_gpu() else BACKEND]
    return is_enough and _bytes_of(trial) <= _MOST_STATE_TO_STACK and steps.suits_a_stack


def runs_users_code(trial: LiveTrial) -> bool:
    """It may rely on a global, as a tracker's current run or what the builder left."""
    schedules = (getattr(callback, "schedule", None) for callback in trial.callbacks.given)
    has_own_schedule = any(callable(each) and not is_keras_own(each) for each in schedules)
    return "after" in trial.spec.takes or has_own_schedule or has_own_hooks(trial)


def has_own_hooks(trial: LiveTrial) -> bool:
    return any(map(trial.callbacks.runs_users_code, _HOOKS))


def _unasked(trial: LiveTrial, steps: Steps, state: int) -> int:
    feed = steps.feed
    # A group of the longest trials could outlast all the rest.
    if runs_users_code(trial) or steps.length == 1 or "epochs" in (current().params or ()):
        return 1
    if pays_to_try_stacking(trial, steps, 1):
        return _MOST_STACKED if is_on_a_gpu() else _MOST_STACKED_ON_A_CPU
    row = sum(leaf.nbytes for leaf in nest.leaves(feed.sample(1)))
    epoch = row * feed.batch_size * (feed.steps or feed.batches_in_a_lap)
    gathers_much = epoch >= _LEAST_EPOCH_BYTES and state <= _MOST_STATE_IN_ROWS * row
    return _MOST_IN_TURN if gathers_much and not is_on_a_gpu() else 1


def _bytes_of(trial: LiveTrial) -> int:
    return 1 + sum(4 * int(math.prod(variable.shape)) for variable in variables_of(trial.model))
