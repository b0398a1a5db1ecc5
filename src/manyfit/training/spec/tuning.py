"""The thresholds that a worker's tests need to vary. The others stand beside their code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from manyfit.data.board import Board


@dataclass(frozen=True)
class Tuning:
    """Thresholds that trade one cost against another. None of them is a promise to users."""

    #: The most steps in one call of a compiled program. A `Stop` is heard only between two calls.
    longest_chunk: int = 64
    #: The steps that repay compiling and timing a stack of models, given its odds of being faster.
    steps_to_try_stacking: Mapping[str, int] = field(
        default_factory=lambda: {
            "torch": 4_000,
            "gpu": 20_000,
            "jax": 400_000,
            "tensorflow": 400_000,
        }
    )
    #: Trials share the gathering of an epoch's batches from the size that takes milliseconds.
    least_epoch_bytes_to_share: int = 16 << 20
    #: The share of the host's free memory that a group's variables may take. A trial needs several
    #: times as much, for gradients and snapshots.
    share_of_memory_for_a_group: float = 1 / 64
    #: Data goes to a GPU in pieces of this size, so that the host never holds a second copy.
    upload_bytes: int = 64 << 20
    #: On JAX, an epoch of so many steps hides a last batch that is compiled without optimization.
    steps_to_hide_unoptimized: int = 200
    #: On TensorFlow, an epoch of so many steps repays the second that XLA needs to compile one.
    steps_to_replay_for_xla: int = 1000
    #: On PyTorch, a recording keeps every tensor of a step. Larger steps dwarf Keras's Python.
    most_bytes_to_record: int = 256 << 20
    #: A trial that cannot go on exactly starts over, unless it has trained for so many seconds.
    most_seconds_to_repeat: float = 60.0
    #: The share of a trial's time that its checkpoints may take.
    share_of_time_for_checkpoints: float = 0.02
    #: The share of the free memory that a worker's features may take. The rest go to the disk.
    share_of_memory_for_features: float = 1 / 8
    #: The most bytes of features that are kept for one array, and for the trials to come.
    most_feature_bytes: int = 32 << 30
    #: Where the workers of the caller's host find each other's features. The run sets it.
    board: Board | None = None
    #: The newest Keras with which the tests have compared the compiled engine.
    tested_keras: tuple[int, int] = (3, 16)
