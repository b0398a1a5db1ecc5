"""One trial in a worker."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import InitVar, dataclass, replace
from typing import Any

from manyfit.training.batches.base import Batches
from manyfit.training.compat import keras_api
from manyfit.training.compat.frozen_weights import FrozenWeights
from manyfit.training.compat.global_state import GlobalState
from manyfit.training.compat.keras_api import IS_KERAS_2
from manyfit.training.compat.metrics import metric_names
from manyfit.training.distribute import Distribution
from manyfit.training.engines.callbacks import TrialCallbacks
from manyfit.training.spec.columns import Columns
from manyfit.training.spec.messages import Observed, OpenTrial, SavedModel
from manyfit.training.spec.options import validates_after
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot
from manyfit.training.spec.tuning import Tuning
from manyfit.training.trainer.checkpoints import CheckpointSchedule
from manyfit.training.trainer.meter import Meter
from manyfit.training.trainer.observer import DependencyObserver
from manyfit.training.trainer.own_globals import TrialGlobals
from manyfit.training.trainer.scorer import Scorer
from manyfit.training.trainer.shared_state import SharedState
from manyfit.training.trainer.snapshots import Snapshot, TrialState


@dataclass(eq=False, kw_only=True, repr=False)
class LiveTrial:
    """A `Trainable` for the engines, and the listener of its callbacks. `trial_setup` makes it.

    All that touches its model happens inside `global_state.entered()`.
    """

    order: OpenTrial
    model: Any
    train: Batches
    validation: Batches | None
    scorer: Scorer
    after: Callable[..., Any] | None
    #: The columns that the training data has from DataFrames.
    columns: Columns
    #: The length of `x`, if it is arrays.
    rows_of_x: int | None
    #: Whether the builder has made the model's variables.
    came_built: bool
    global_state: GlobalState
    distribution: Distribution
    observer: DependencyObserver
    own_globals: TrialGlobals | None
    shared_state: SharedState
    meter: Meter | None
    #: The snapshot to go on from. It is restored after the callbacks have reset themselves.
    pending_snapshot: Snapshot | None
    is_held: bool
    given_callbacks: InitVar[list[Any]]
    callbacks_steer: InitVar[bool]
    tuning: InitVar[Tuning]

    def __post_init__(self, given: list[Any], callbacks_steer: bool, tuning: Tuning) -> None:
        #: Warnings for the caller that have yet to be sent.
        self.warnings: set[str] = set()
        self.frozen = (
            FrozenWeights([]) if self.distribution.reason else FrozenWeights.of(self.model)
        )
        order, snapshot = self.order, self._completed_snapshot()
        self.pending_snapshot, self.is_resumed = snapshot, order.snapshot is not None
        self.order = replace(order, snapshot=None)  # It may be as large as the model.
        self.id, self.attempt, self.spec = order.trial, order.attempt, order.spec
        self.options = self.spec.options
        #: The epochs that are done.
        self.epoch: int = snapshot.epoch if snapshot else self.options["initial_epoch"]
        #: Whether the coordinator has stopped the trial. A callback's stop is no such one.
        self.was_stopped = order.is_pruned and snapshot is not None
        #: What there is to keep if the trial fails as it ends.
        self.saved: SavedModel | None = None
        self.last_snapshot: SerializedSnapshot | None = None
        self.checkpoints = CheckpointSchedule(tuning.share_of_time_for_checkpoints)
        repeatable = 0 if snapshot else tuning.most_seconds_to_repeat
        self._cheap_to_repeat_until = time.monotonic() + repeatable
        steps = self.options["steps_per_epoch"] or self.train.count
        self.callbacks = TrialCallbacks(
            given, self.model, self, epochs=self.options["epochs"], steps=steps
        )
        self.model.stop_training = snapshot is not None and snapshot.has_stopped
        self.state = TrialState(
            self.callbacks, self.after, callbacks_steer=callbacks_steer, is_held=self.is_held
        )

    @property
    def is_over(self) -> bool:
        return self.was_stopped or self.model.stop_training or self.epoch >= self.options["epochs"]

    @property
    def has_arrays(self) -> bool:
        return all(data is None or data.is_stateless for data in (self.train, self.validation))

    @property
    def running_epoch(self) -> int:
        # Only the epoch's beginning tells of one that `BackupAndRestore` has gone on to.
        return self.epoch if self.callbacks.open_epoch is None else self.callbacks.open_epoch

    def validates_in(self, epoch: int) -> bool:
        return self.validation is not None and validates_after(epoch + 1, self.options)

    def stop(self) -> None:
        self.was_stopped = self.model.stop_training = True

    def release_data(self) -> None:
        """Drop the data now. Keras's objects form cycles, so the trial may outlive its end."""
        del self.train, self.validation
        self.saved = self.last_snapshot = None

    def snapshot(self) -> SerializedSnapshot | None:
        """Return a snapshot, or None if a rebuilt trial could not go on from it exactly."""
        lacks = None if self.is_held else self._lacking_in_snapshots
        if not self.scorer.logs or (lacks and not self._goes_on_inexactly):
            return None
        drawn = self.validation.drawn if self.validation else 0
        snapshot = self.state.take(self.epoch, self.scorer, drawn, self.frozen)
        return snapshot and replace(snapshot, lacks=lacks)

    def observed(self) -> Observed | None:
        """Return what the trial has been seen to depend on since the last call."""
        if self.state.watchers_have_acted:
            self.observer.note_that_callbacks_act()
        return self.observer.take_observed()

    def on_traced(self) -> None:
        """Check the `monitor` before the first epoch, as far as the metrics are known by then."""
        model, scorer = self.model, self.scorer
        if (
            IS_KERAS_2
            or keras_api.unbuilt_parts(model) & {"metrics", "loss"}
            or keras_api.overrides(model, "train_step", "test_step", "compute_metrics")
            or keras_api.has_own_loop(model)
        ):
            return
        names = metric_names(model) if scorer.is_required else []
        names += [f"val_{name}" for name in names if self.validation is not None]
        may_be_added = self.callbacks.runs_users_code("on_epoch_end")
        if scorer.monitor in names or not (
            may_be_added or scorer.monitor.startswith("learning_rate")
        ):
            scorer.check(model, names)

    # As the `Listener` of its callbacks:

    def on_begun(self) -> None:
        self.state.on_begun()
        if (snapshot := self.pending_snapshot) is None:
            # There `BackupAndRestore` says which epoch it has restored.
            self.epoch = getattr(self.model, "_initial_epoch", None) or self.epoch
        else:
            # The weights are about to be the snapshot's, whatever epoch a backup had.
            setattr(self.model, "_training_state" if IS_KERAS_2 else "_initial_epoch", None)
            self.state.restore(snapshot)
            self.scorer, self.pending_snapshot = snapshot.scorer, None
        self.on_traced()

    def beginning_an_epoch(self) -> contextlib.AbstractContextManager[None]:
        return self.state.unpinned()

    def on_measured(self) -> None:
        is_whole = self.options["validation_freq"] == 1 and not self.options["steps_per_epoch"]
        self.state.on_measured(has_seen_all_shapes=self.has_arrays and is_whole)
        self.scorer.see_weights(self.model, self.frozen)

    def on_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        self.shared_state.check()
        self.epoch, logs, scorer = epoch + 1, keras_api.plain(logs), self.scorer
        self.model._initial_epoch = None  # Else each later call of `fit` would begin there again.
        is_complete = self.validation is None or self.validates_in(epoch)
        scorer.see_logs(self.model, logs, is_complete=is_complete)
        if is_complete and scorer.monitor not in logs and not scorer.is_required:
            self.warnings.add(
                f"The model logs no {scorer.monitor!r}, by which trials are ranked. For a "
                f"ranking, pass `mode` and as `monitor` one of: {', '.join(sorted(logs))}."
            )

    def _completed_snapshot(self) -> Snapshot | None:
        if self.pending_snapshot is None:
            return None
        if (snapshot := self.pending_snapshot.completed(self.frozen, self.model)) is None:
            self.warnings.add(
                "A trial starts over, since its builder has made other frozen weights than before. "
                "Load them from a file, or draw them from the trial's seed."
            )
        return snapshot

    @property
    def _lacking_in_snapshots(self) -> str | None:
        if not self.train.is_stateless:
            return "the data set's random state"
        return "Keras 2's random state, such as that of dropout" if IS_KERAS_2 else None

    @property
    def _goes_on_inexactly(self) -> bool:
        """True if starting over would cost too much, and the data can be taken to where it is."""
        has_keras_3_loop = not (IS_KERAS_2 or keras_api.overrides(self.model, "fit"))
        can_fast_forward = has_keras_3_loop or not self.train.has_position
        return can_fast_forward and time.monotonic() >= self._cheap_to_repeat_until
