"""A trial's state as plain values: all that a rebuilt model needs to go on as if never paused."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from manyfit.serialization import CannotTravel
from manyfit.training.compat import untracked
from manyfit.training.compat.global_state import (
    RandomState,
    global_seed_state,
    set_global_seed_state,
)
from manyfit.training.compat.keras_api import IS_KERAS_2, has_call, keras, to_numpy
from manyfit.training.compat.structure import Structure, build_as, optimizers_of, structure_of
from manyfit.training.spec import nest
from manyfit.training.spec.plan import weights_so_far
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot, freeze, thaw
from manyfit.training.trainer.scorer import Scorer

#: The only functions in a snapshot that a disk may hold. `EarlyStopping` chooses one as it runs.
COMPARISONS = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in (("numpy", np), *([] if IS_KERAS_2 else [("keras", keras.ops)]))
    for name in ("less", "greater")
}


def variables_of(model: Any) -> list[Any]:
    """With the states of seed generators, which a `.keras` file loses."""
    slots = (slot for optimizer in optimizers_of(model) for slot in slots_of(optimizer))
    return [*_own_variables(model), *slots]


def assign(variables: list[Any], values: list[Any]) -> None:
    shapes = [tuple(variable.shape) for variable in variables]
    if shapes != [value.shape for value in values]:
        raise RuntimeError(
            f"The rebuilt model has other variables ({len(variables)}) than the trained one "
            f"({len(values)}), or other shapes. A builder must give the same model on every call."
        )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


@dataclass(frozen=True)
class Snapshot:
    epoch: int
    variables: list[Any]
    randomness: RandomState
    global_seed: Any
    #: As `CallbackStates.take` gives them.
    callbacks: dict[str, dict[str, Any]]
    scorer: Scorer
    #: Whether a callback has ended the training.
    has_stopped: bool
    build_config: Any
    #: The values of its `untracked` state.
    others: list[Any] = field(default_factory=list)
    structure: Structure | None = None
    #: The restorable changes of its `SideState`.
    side_state: list[Any] = field(default_factory=list)
    #: The names of the changes that it does not hold, and of those that it holds but that a
    #: rebuilt trial would trace into its steps. Only a population's snapshots have any.
    lost: list[str] = field(default_factory=list)
    traced: list[str] = field(default_factory=list)
    #: The batches that have been drawn from a generator of the trial's own for validation.
    validation_batches: int = 0

    @classmethod
    def take(cls, epoch: int, model: Any, callbacks: dict[str, Any], scorer: Scorer) -> Snapshot:
        values = [to_numpy(variable) for variable in variables_of(model)]
        randomness, seed = RandomState.capture(), global_seed_state()
        config = None if IS_KERAS_2 else model.get_build_config()
        has_stopped = bool(model.stop_training)
        others = untracked.read(untracked.state_of(model))
        rest = has_stopped, config, others, structure_of(model)
        return cls(epoch, values, randomness, seed, callbacks, scorer, *rest)

    def freeze(self) -> SerializedSnapshot | None:
        """None where something inside cannot be copied."""
        parts = {"randomness": vars(self.randomness), "judge": vars(self.scorer)}
        try:
            frozen = freeze(
                self.epoch,
                {k: v for k, v in vars(self).items() if k != "scorer"} | parts,
                COMPARISONS,
            )
        except CannotTravel:
            return None
        # A copy of a layer, held by a callback, would not be the one that trains.
        if frozen.extras and frozen.extras.holds_keras:
            return None
        return replace(frozen, mode=self.scorer.mode)

    @classmethod
    def thaw(cls, frozen: SerializedSnapshot) -> Snapshot:
        fields = thaw(frozen, COMPARISONS)
        parts = {
            "randomness": RandomState(**fields["randomness"]),
            "scorer": Scorer(**fields.pop("judge")),
        }
        return cls(**fields | parts)

    def restore(self, model: Any) -> None:
        if len(variables_of(model)) < len(self.variables):  # It has yet to see a batch.
            if not model.built and self.build_config:
                model.build_from_config(self.build_config)
            if self.structure:
                build_as(self.structure, model)
        if len(variables_of(model)) < len(self.variables):
            build_optimizer(model.optimizer, model.trainable_variables)
        assign(variables_of(model), self.variables)
        untracked.write(untracked.state_of(model), self.others)
        set_global_seed_state(self.global_seed)
        self.randomness.install()


@dataclass(frozen=True)
class WeightsUpdate:
    """Gives the caller's model the state that its copy has reached in a worker."""

    model: list[Any]
    optimizers: list[list[Any]]
    #: The values of its `untracked` state.
    others: list[Any]
    #: One row of inputs or else Keras's notes, with which to build a model that was passed unbuilt.
    sample: Any
    build_config: Any
    structure: Structure | None
    history: dict[str, list[Any]]
    epochs: list[int]

    @classmethod
    def take(cls, model: Any, sample: Any, history: dict[str, list[Any]]) -> WeightsUpdate:
        slots = [[to_numpy(variable) for variable in slots_of(o)] for o in optimizers_of(model)]
        values = [to_numpy(variable) for variable in _own_variables(model)]
        config = None
        if sample is None and has_call(model):
            config = model.save_spec() if IS_KERAS_2 else model.get_build_config()
        others = untracked.read(untracked.state_of(model))
        epochs = list(getattr(model.history, "epoch", []))
        return cls(values, slots, others, sample, config, structure_of(model), history, epochs)

    def __call__(self, model: Any) -> None:
        # A model that the caller made under a `tf.distribute` strategy makes variables only there.
        strategy = vars(model).get(
            "_distribution_strategy" if IS_KERAS_2 else "_distribute_strategy"
        )
        with strategy.scope() if strategy else contextlib.nullcontext():
            self._fill(model)

    def _fits(self, model: Any) -> bool:
        try:
            return len(model.variables) == len(self.model)
        except ValueError:  # Keras 2's, of an unbuilt `Sequential`, whose layers may be built.
            return False

    def _fill(self, model: Any) -> None:
        if self.structure:
            build_as(self.structure, model)
        if not self._fits(model):
            if self.sample is not None:
                model(self.sample, training=False)
            elif IS_KERAS_2:
                (specs, *_), _ = self.build_config
                model(nest.map_leaves(lambda spec: keras.Input(type_spec=spec), specs))
            else:
                model.build_from_config(self.build_config)
        assign(_own_variables(model), self.model)
        untracked.write(untracked.state_of(model), self.others)
        for optimizer, values in zip(optimizers_of(model), self.optimizers, strict=False):
            if len(slots_of(optimizer)) < len(values) and optimizer is model.optimizer:
                build_optimizer(optimizer, model.trainable_variables)
            # One optimizer object that was given to several models can serve only the first.
            if [tuple(slot.shape) for slot in slots_of(optimizer)] == [v.shape for v in values]:
                assign(slots_of(optimizer), values)
        model.history = keras.callbacks.History()
        model.history.history, model.history.epoch = self.history, self.epochs
        model.history.set_model(model)


def _own_variables(model: Any) -> list[Any]:
    return weights_so_far(model) if IS_KERAS_2 else list(model.variables)


def slots_of(optimizer: Any) -> list[Any]:
    return list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    if hasattr(optimizer, "_create_all_weights"):  # Keras 2's legacy optimizers.
        optimizer._create_all_weights(variables)
    elif not getattr(optimizer, "built", False):
        optimizer.build(variables)
