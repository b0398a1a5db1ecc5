"""Decides how large a group a trial asks to train in."""

from __future__ import annotations

from manyfit.system.memory import available_memory
from manyfit.training.batches import gpu_feed
from manyfit.training.batches.chunks import Chunk
from manyfit.training.compat.keras_api import is_on_a_gpu
from manyfit.training.engines.benchmark import (
    MOST_STATE_TO_STACK,
    StackingBenchmark,
    is_worth_trying,
    state_bytes,
)
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.stacked_steps import program_for, trying_to_stack
from manyfit.training.engines.steps import Steps
from manyfit.workers.context import current

_MOST_STACKED = 64
_MOST_STACKED_ON_A_CPU = 8
#: A step that moves so many bytes fills any GPU.
_MOST_BYTES_OF_A_STACK = 8 << 30
#: A group of four saves three quarters of the gathering. Larger ones leave workers idle at the end.
_MOST_UNSTACKED = 4
#: A group computes a frozen part's features once, which is most of each trial's work.
_MOST_BEHIND_A_FROZEN_PART = 32
#: The most bytes that the variables of a group may take on a CPU.
_MOST_STATE_OF_A_GROUP = 128 << 20
#: The arithmetic of a model that is larger than so many rows dwarfs the gathering.
_MOST_STATE_IN_ROWS = 1024


def group_size_for(compiled: CompiledTrial, benchmark: StackingBenchmark | None) -> int:
    """Return the size that pays or, without a benchmark, the largest stack that fits."""
    if not compiled.circumstances.can_join_a_group or compiled.training.hooks.need_the_process:
        return 1
    cut, state = compiled.cuts.get("train"), state_bytes(compiled.trial)
    if cut and cut.source.part.is_held_once:
        state = max(1, state - cut.source.part.weights.bytes)
    share = compiled.tuning.share_of_memory_for_a_group * available_memory(with_swap=False)[0]
    room = max(_MOST_STATE_OF_A_GROUP, gpu_feed.room_for_steps())
    most = max(1, min(room, int(share)) // state)
    if benchmark is None:
        return min(most, _widest_stack(compiled.training))
    if cut and not cut.source.keeps_all:
        return min(most, _MOST_BEHIND_A_FROZEN_PART)
    if compiled.circumstances.has_own_length:  # A group of the longest could outlast all the rest.
        return 1
    stacked = _size_to_stack(compiled, benchmark, most)
    return stacked if stacked > 1 else min(most, _size_to_read_once(compiled, state))


def _size_to_stack(compiled: CompiledTrial, benchmark: StackingBenchmark, most: int) -> int:
    steps = compiled.training
    if not is_worth_trying(compiled, steps, 1):
        return 1
    if not is_on_a_gpu():
        return min(most, _MOST_STACKED_ON_A_CPU) if _loops(steps) else 1
    # A GPU's worker takes no members before their stack has won: others could train them.
    size = min(most, _widest_stack(steps), 1 + compiled.circumstances.similar_waiting)
    own_batches = current().fold is not None
    shape = size > 1 and benchmark.rehearse(compiled, steps, size, own_batches=own_batches)
    if shape and (validation := compiled.validation) and (usual := validation.usual):
        with trying_to_stack([validation]):  # On JAX it compiles while the members are built.
            program_for([validation], shape._replace(length=usual.length))
    return size if shape else 1


def _widest_stack(steps: Steps) -> int:
    if not (steps.usual and (room := gpu_feed.room_for_steps())):
        return _MOST_STACKED
    # Each fold has a chunk of its own.
    size = steps.usual.trace.step_bytes + _batch_bytes(steps) * steps.usual.length
    fitting = max(1, min(room, _MOST_BYTES_OF_A_STACK) // size)
    return min(_MOST_STACKED, 1 << fitting.bit_length() - 1)


def _size_to_read_once(compiled: CompiledTrial, state: int) -> int:
    if not compiled.trial.train.is_stateless:  # A pipeline may have to run anew for each group.
        return _MOST_UNSTACKED if state <= MOST_STATE_TO_STACK or is_on_a_gpu() else 1
    steps, batch_bytes = compiled.training, _batch_bytes(compiled.training)
    epoch_bytes = batch_bytes * steps.source.steps_per_epoch
    gathers_much = epoch_bytes >= compiled.tuning.least_epoch_bytes_to_share and not is_on_a_gpu()
    form = Chunk.of(steps.source.samples()[0]).form
    is_small = form and state <= _MOST_STATE_IN_ROWS * batch_bytes // form.rows
    return _MOST_UNSTACKED if _loops(steps) and gathers_much and is_small else 1


def _loops(steps: Steps) -> bool:
    return steps.usual is not None and steps.usual.length > 1


def _batch_bytes(steps: Steps) -> int:
    return sum(leaf.nbytes for leaf in Chunk.of(steps.source.samples()[0]).leaves)
