"""Copies a model's state to plain arrays, and puts such a copy back."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from manyfit.training.compat import untracked
from manyfit.training.compat.global_state import RandomState
from manyfit.training.compat.keras_api import IS_KERAS_2, has_call, keras
from manyfit.training.compat.reading import values_of as values_of
from manyfit.training.compat.structure import Structure, build_as, optimizers_of, structure_of
from manyfit.training.spec import nest
from manyfit.training.spec.plan import weights_so_far
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot, deserialize, serialize


def variables_of(model: Any) -> list[Any]:
    """Return the model's and its optimizers' variables, with the seeds that a file would lose."""
    return [variable for part in _parts_of(model) for variable in part]


def step_variables_of(model: Any) -> list[Any]:
    """Return all the variables that a step may change: those, and the metrics'."""
    return [*variables_of(model), *model.metrics_variables]


def saved_weights_of(model: Any) -> list[Any]:
    """Return what a saved model's predictions depend on."""
    return [*model.weights, *untracked.buffers_of(model)]


def slots_of(optimizer: Any) -> list[Any]:
    return list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)


def assign(variables: Sequence[Any], values: Sequence[Any]) -> None:
    if not fit_each_other(variables, values):
        raise RuntimeError(
            f"The rebuilt model has other variables ({len(variables)}) than the trained one "
            f"({len(values)}), or other shapes. A builder must give the same model on every call."
        )
    for variable, value in zip(variables, values, strict=True):
        if hasattr(variable, "assign"):
            variable.assign(value)
        else:  # A buffer of a PyTorch module.
            variable.copy_(keras.ops.convert_to_tensor(value, value.dtype.name))


def fit_each_other(variables: Iterable[Any], values: Iterable[Any]) -> bool:
    return [tuple(v.shape) for v in variables] == [tuple(v.shape) for v in values]


def digest_of(values: Iterable[Any]) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for value in values:
        digest.update(value.tobytes())
    return digest.digest()


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    if hasattr(optimizer, "_create_all_weights"):  # Keras 2's legacy optimizers.
        optimizer._create_all_weights(variables)
    elif not getattr(optimizer, "built", False):
        optimizer.build(variables)


@dataclass(frozen=True)
class ModelState:
    """The values of all that training changes in a model, and how a fresh model gets the same."""

    #: In the order of `variables_of`, and of `untracked.state_of`.
    variables: list[Any]
    untracked: list[Any]
    build_config: Any
    structure: Structure | None

    @classmethod
    def capture(cls, model: Any) -> ModelState:
        values = values_of(variables_of(model)), values_of(untracked.state_of(model))
        return cls(*values, None if IS_KERAS_2 else model.get_build_config(), structure_of(model))

    def restore(self, model: Any) -> None:
        if len(variables_of(model)) < len(self.variables):  # The model has yet to see a batch.
            if not model.built and self.build_config:
                model.build_from_config(self.build_config)
            if self.structure:
                build_as(self.structure, model)
        if len(variables_of(model)) < len(self.variables):
            build_optimizer(model.optimizer, model.trainable_variables)
        assign(variables_of(model), self.variables)
        # They do not fit a member of a population that has another batch size now.
        if fit_each_other(state := untracked.state_of(model), self.untracked):
            assign(state, self.untracked)


@dataclass(frozen=True)
class TrainingState:
    """All that steps change, so that steps which were only tried can be undone."""

    model: ModelState
    metrics: list[Any]
    random: RandomState

    @classmethod
    def capture(cls, model: Any) -> TrainingState:
        metrics = values_of(model.metrics_variables)
        return cls(ModelState.capture(model), metrics, RandomState.capture())

    def restore(self, model: Any) -> None:
        self.model.restore(model)
        assign(model.metrics_variables, self.metrics)
        self.random.install()

    def digest(self) -> bytes:
        return self.random.digest() + digest_of([*self.model.variables, *self.metrics])


@dataclass(frozen=True)
class WeightsUpdate:
    """Gives the caller's model the state and the history that its copy has reached in a worker."""

    #: The state, whose variables are in `values`, where they take no memory if they are large.
    state: ModelState
    values: SerializedSnapshot
    #: How many of the variables are the model's own, and how many are each optimizer's.
    counts: list[int]
    #: One row of inputs, or else Keras 2's specs, to build a model that was passed unbuilt.
    sample: Any
    input_specs: Any
    history: dict[str, list[Any]]
    epochs: list[int]

    @classmethod
    def capture(cls, model: Any, sample: Any, history: dict[str, list[Any]]) -> WeightsUpdate:
        specs = model.save_spec() if IS_KERAS_2 and sample is None and has_call(model) else None
        counts, epochs = [*map(len, _parts_of(model))], list(getattr(model.history, "epoch", []))
        state = ModelState.capture(model)
        values = serialize(0, state.variables, {})
        return cls(replace(state, variables=[]), values, counts, sample, specs, history, epochs)

    def __call__(self, model: Any) -> None:
        # A model that the caller made under a `tf.distribute` strategy makes variables only there.
        name = "_distribution_strategy" if IS_KERAS_2 else "_distribute_strategy"
        strategy = vars(model).get(name)
        with strategy.scope() if strategy else contextlib.nullcontext():
            self._build(model)
            replace(self.state, variables=self._values_for(model)).restore(model)
        model.history = keras.callbacks.History()
        model.history.history, model.history.epoch = self.history, self.epochs
        model.history.set_model(model)

    def _build(self, model: Any) -> None:
        if self.state.structure:
            build_as(self.state.structure, model)
        if _has_as_many_variables(model, self.counts[0]):
            return
        if self.sample is not None:
            model(self.sample, training=False)
        elif IS_KERAS_2:
            (specs, *_), _ = self.input_specs
            model(nest.map_leaves(lambda spec: keras.Input(type_spec=spec), specs))
        else:
            model.build_from_config(self.state.build_config)

    def _values_for(self, model: Any) -> list[Any]:
        """Leave an optimizer as it is if it serves another model, which was given the same one."""
        values = iter(deserialize(self.values, {}))
        fitting, *all_slots = ([next(values) for _ in range(count)] for count in self.counts)
        for optimizer in optimizers_of(model):
            slots = all_slots.pop(0) if all_slots else []
            if len(slots_of(optimizer)) < len(slots) and optimizer is model.optimizer:
                build_optimizer(optimizer, model.trainable_variables)
            own = slots_of(optimizer)
            fitting += slots if fit_each_other(own, slots) else values_of(own)
        return fitting


def _parts_of(model: Any) -> list[list[Any]]:
    own = weights_so_far(model) if IS_KERAS_2 else list(model.variables)
    return [own, *map(slots_of, optimizers_of(model))]


def _has_as_many_variables(model: Any, count: int) -> bool:
    try:
        return len(model.variables) == count
    except ValueError:  # Keras 2 raises it for an unbuilt `Sequential`, whose layers may be built.
        return False
