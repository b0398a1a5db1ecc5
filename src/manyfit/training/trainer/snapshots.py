"""Takes and restores snapshots: all that a rebuilt trial needs to go on as if it never paused."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from manyfit.serialization import CannotTravel
from manyfit.training.compat import global_state
from manyfit.training.compat.frozen_weights import FrozenWeights
from manyfit.training.compat.global_state import RandomState
from manyfit.training.compat.model_state import ModelState, saved_weights_of, variables_of
from manyfit.training.engines.callbacks import TrialCallbacks
from manyfit.training.spec.errors import SetupError
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot, deserialize, serialize
from manyfit.training.trainer.callback_states import COMPARISONS, CallbackStates
from manyfit.training.trainer.scorer import Scorer
from manyfit.training.trainer.side_state import SideState


@dataclass(frozen=True)
class Snapshot:
    """A trial's state between two epochs. The names that `serialize` writes are the run format."""

    epoch: int
    model: ModelState
    scorer: Scorer
    randomness: RandomState
    global_seed: Any
    #: The callbacks' attributes, as `CallbackStates.take` gives them.
    callbacks: dict[str, dict[str, Any]]
    #: Whether a callback has ended the training.
    has_stopped: bool
    #: The restorable changes of the trial's `SideState`.
    side_state: list[Any] = field(default_factory=list)
    #: The names of the changes that are not held, and of those that are held but that a rebuilt
    #: trial would trace into its steps. Only a population's snapshots have any.
    lost: list[str] = field(default_factory=list)
    traced: list[str] = field(default_factory=list)
    #: The batches that have been drawn from a generator of the trial's own for validation.
    validation_batches: int = 0
    #: The digest of the frozen weights that the builder made, if any are left out as None.
    frozen: str | None = None

    def without(self, frozen: FrozenWeights, model: Any) -> Snapshot:
        """Leave out the weights that are still as the builder made them."""
        if not frozen.bytes:
            return self
        return replace(self._with_values(frozen.left_out, model), frozen=frozen.digest)

    def completed(self, frozen: FrozenWeights, model: Any) -> Snapshot | None:
        """Put those weights back from a rebuilt model. Return None if it has other ones."""
        if self.frozen is None:
            return self
        if self.frozen != frozen.digest:
            return None
        return replace(self._with_values(frozen.filled_in, model), frozen=None)

    def _with_values(self, change: Callable[..., list[Any]], model: Any) -> Snapshot:
        state = replace(self.model, variables=change(variables_of(model), self.model.variables))
        scorer = self.scorer.with_best_weights(functools.partial(change, saved_weights_of(model)))
        return replace(self, model=state, scorer=scorer)

    def serialize(self) -> SerializedSnapshot | None:
        """Return None where something inside cannot be copied."""
        fields = dict(vars(self))
        model, scorer = fields.pop("model"), fields.pop("scorer")
        fields |= {"randomness": vars(self.randomness), "judge": vars(scorer)}
        fields |= {stored: getattr(model, name) for name, stored in _STORED_NAMES.items()}
        try:
            serialized = serialize(self.epoch, fields, COMPARISONS)
        except CannotTravel:
            return None
        # A copy of a layer, held by a callback, would not be the one that trains.
        if serialized.extras and serialized.extras.holds_keras:
            return None
        return replace(serialized, mode=scorer.mode)

    @classmethod
    def deserialize(cls, serialized: SerializedSnapshot) -> Snapshot:
        fields = {"others": [], "structure": None} | deserialize(serialized, COMPARISONS)
        model = ModelState(**{name: fields.pop(stored) for name, stored in _STORED_NAMES.items()})
        scorer, randomness = Scorer(**fields.pop("judge")), RandomState(**fields.pop("randomness"))
        return cls(model=model, scorer=scorer, randomness=randomness, **fields)


#: The names under which the fields of a `ModelState` are stored.
_STORED_NAMES = {
    "variables": "variables",
    "untracked": "others",
    "build_config": "build_config",
    "structure": "structure",
}


class TrialState:
    """Reads and writes the state of a trial's model, of its callbacks, and of what those change.

    Make it before the callbacks' `on_train_begin`, and tell it when that has run.

    Args:
        callbacks_steer: Whether the callbacks' code shows that they act on the training.
        is_held: Whether the trial is a member of a population. It cannot go further back, so its
            snapshots hold what they can, and it is refused only if it is rebuilt from one.
    """

    def __init__(
        self, callbacks: TrialCallbacks, after: Any, *, callbacks_steer: bool, is_held: bool
    ) -> None:
        self._model, self._callbacks, self._after = callbacks.model, callbacks, after
        self._callbacks_steer, self._is_held = callbacks_steer, is_held
        self._callback_states = CallbackStates(callbacks.stateful, self._model)
        self._side: SideState | None = None
        self._has_traced = False

    @property
    def watchers_have_acted(self) -> bool:
        """True if callbacks that seem only to watch have changed what the model reads."""
        if self._side is None or self._callbacks_steer or not self._callbacks.given:
            return False
        return self._side.changes().reach_the_model

    def on_begun(self) -> None:
        """Take the present state for the one with which a rebuilt trial begins."""
        self._side = SideState(self._model, self._callbacks.given, self._after)
        self._callback_states.on_begun(self._side.objects)

    def on_measured(self, *, has_seen_all_shapes: bool) -> None:
        """Note that an epoch's steps have been taken, and so traced."""
        assert self._side is not None
        if has_seen_all_shapes and not self._has_traced:
            self._side.on_traced()
        self._has_traced = True
        self._side.unpin()

    def unpinned(self) -> contextlib.AbstractContextManager[None]:
        """Show callbacks the restored values, where a step is to be traced with the first ones."""
        assert self._side is not None
        return self._side.unpinned()

    def unpin(self) -> None:
        if self._side is not None:
            self._side.unpin()

    def take(
        self, epoch: int, scorer: Scorer, validation_batches: int, frozen: FrozenWeights
    ) -> SerializedSnapshot | None:
        """Return a snapshot, or None if a rebuilt trial could not go on from it exactly."""
        if self._side is None or self._side.has_other_variables:
            return None
        changes = self._side.changes()
        states, left_out = self._callback_states.take(only_plain=self._is_held)
        lost = [*changes.lost, *left_out]
        if not self._is_held and (lost or changes.traced):
            return None
        callbacks_act = self._callbacks_steer or changes.reach_the_model
        snapshot = Snapshot(
            epoch=epoch,
            model=ModelState.capture(self._model),
            scorer=scorer,
            randomness=RandomState.capture(),
            global_seed=global_state.global_seed_state(),
            callbacks=states,
            has_stopped=bool(self._model.stop_training),
            side_state=changes.restorable,
            lost=lost if callbacks_act else [],
            traced=changes.traced,
            validation_batches=validation_batches,
        )
        # A member's snapshot goes to other members, whose builders make other weights.
        serialized = (
            snapshot if self._is_held else snapshot.without(frozen, self._model)
        ).serialize()
        if serialized and callbacks_act and not self._is_held:
            return replace(serialized, planned_epochs=self._callbacks.epochs_looked_up)
        return serialized

    def restore(self, snapshot: Snapshot) -> None:
        assert self._side is not None
        self._callback_states.restore(snapshot.callbacks)
        snapshot.model.restore(self._model)
        global_state.set_global_seed_state(snapshot.global_seed)
        snapshot.randomness.install()
        self._side.restore(snapshot.side_state)
        if not self._has_traced:
            self._side.pin()


def refuse_loss(names: list[str], when: str) -> None:
    if names:
        raise SetupError(
            f"A callback has changed {', '.join(dict.fromkeys(names))} in a way that is lost when "
            f"a member {when}. Keep that value in a weight of the model that does not train, or "
            "make it a parameter and change it with `set`."
        )
