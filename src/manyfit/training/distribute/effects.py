"""Records what one call of a model produces: outputs, losses, attributes and changed variables.

A replica's effects are recorded, and those on variables are undone, so that the joined effects of
all replicas can be applied once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from manyfit.training.compat.keras_api import is_keras_own, keras
from manyfit.training.distribute.attributes import AttributeState, Location, TensorFinder
from manyfit.training.spec import nest

#: An effect's name, which is the same in every replica and in every run of one call.
Key = tuple[Any, ...]
#: An effect's key, and the position of a tensor among the effect's values.
Leaf = tuple[Key, int]
#: A "buffer" belongs to a PyTorch module, and its changes cannot be intercepted.
Kind = Literal["output", "loss", "attribute", "variable", "buffer"]
OUTPUTS: Key = ("output",)

_REMEDIES: dict[Kind, str] = {
    "output": "Compare the rows of a batch in the loss or in `train_step`, which get them all",
    "loss": "Return what it needs from `call`, and compute it in the loss or in `train_step`",
    "attribute": "Keep a value for each row in it, and reduce that in the loss",
    "variable": "Update it in `train_step`, which gets the whole batch",
    "buffer": "Make it a Keras variable, or update it in `train_step`",
}


@dataclass
class Effect:
    """One thing that a call produces, with the tensors that have to be joined for it."""

    kind: Kind
    #: What an error message calls the effect.
    subject: str
    #: Tensors and whatever lies between them. For a variable, its change as float64.
    values: list[Any]
    #: The layer, the `Location` or the variable that the values are for.
    target: Any = None
    #: For a variable: its value before the call, and the layer that owns it, if any.
    before: Any = None
    owner: Any = None

    def bare(self) -> Effect:
        """Return the effect without its tensors, to be kept beyond a step."""
        return Effect(self.kind, self.subject, [], owner=self.owner)

    def refusal(self, cause: str | None = None) -> str:
        """Explain why the effect cannot be had from several GPUs."""
        cause = cause or (
            "depends on the rows of a batch together, other than as their sum or their mean"
        )
        return (
            f"{self.subject} {cause}. So it cannot be put together from each GPU's share of the "
            f"rows. {_REMEDIES[self.kind]}; or use JAX, or leave out `gpus_per_task` and "
            "`hosts_per_task`."
        )


class VariableAccess(Protocol):
    """A backend's access to the variables whose assignments it intercepts."""

    def identify(self, variable: Any) -> Any:
        """Return the object that the backend's hook sees when a layer's variable is assigned."""

    def read(self, variable: Any) -> Any:
        """Return the value as float64, without a gradient."""

    def write(self, variable: Any, value: Any) -> None: ...

    def shield(self, variable: Any) -> Callable[[], None]:
        """Return a function that undoes the assignments which follow."""


class CalledModel:
    """A model that a step calls, with what all recordings of that call need to know of it."""

    def __init__(
        self, model: Any, layers: list[Any], finder: TensorFinder, access: VariableAccess
    ) -> None:
        self.model, self.access = model, access
        self._layers, self.finder = layers, finder
        #: Whether the model runs any code that might mix rows or leave tensors behind.
        self.has_own_code = any(map(_has_own_code, layers))

    def state(self) -> AttributeState:
        return AttributeState(self.finder, self._layers if self.has_own_code else [])

    def owner_of(self, variable: Any) -> Any:
        return self._owners.get(id(variable))

    def records(self, variable: Any) -> bool:
        """Tell whether the replicas' changes to a variable are joined.

        Of the changes that Keras's own layers make, those of the first replica count.
        """
        if not self.has_own_code or is_seed(variable):
            return False
        owner = self.owner_of(variable)
        return not (is_keras_own(type(owner)) or normalizes_batch(owner))

    @functools.cached_property
    def _owners(self) -> dict[int, Any]:
        tables = [
            f"_{trainable}_{what}"
            for trainable in ("trainable", "non_trainable")
            for what in ("variables", "weights")  # In Keras 3 and in Keras 2.
        ]
        return {
            id(self.access.identify(variable)): layer
            for layer in self._layers
            for table in tables
            for variable in vars(layer).get(table, ())
        }


class CallRecording:
    """The effects that one call has had so far."""

    def __init__(self, called: CalledModel) -> None:
        self.called = called
        self.effects: dict[Key, Effect] = {}
        #: The keys of variables that were assigned where the change could not be recorded.
        self.missed: set[Key] = set()
        self.outputs: Any = None
        self._start = called.state()
        self._undo: dict[int, tuple[Any, Callable[[], None]]] = {}

    def add_loss(self, layer: Any, loss: Any) -> None:
        earlier = sum(key[:2] == ("loss", id(layer)) for key in self.effects)
        subject = f"What {layer.name!r} gives to `add_loss`"
        self.effects["loss", id(layer), earlier] = Effect("loss", subject, [loss], layer)

    def before_assignment(self, variable: Any) -> None:
        """Note a variable's value, and how to undo its changes, unless that has been done."""
        if id(variable) not in self._undo:
            access, owner = self.called.access, self.called.owner_of(variable)
            place = f" of {owner.name!r}" if owner is not None else ""
            name = variable.name.rpartition("/")[2].partition(":")[0]
            subject = f"The change that `call` makes to the variable {name!r}{place}"
            effect = Effect("variable", subject, [], variable, access.read(variable), owner)
            self.effects[key_of(variable)] = effect
            self._undo[id(variable)] = variable, access.shield(variable)

    def finish(self, outputs: Any) -> None:
        """Take the effects of a call that has returned, and undo its assignments."""
        model = self.called.model
        self.outputs = outputs
        for variable, value in self._undo_assignments():
            effect = self.effects[key_of(variable)]
            effect.values = [value - effect.before]
        for key, location in self.called.state().new_since(self._start).items():
            self.effects["attribute", key] = _of_location(location)
        subject = f"An output of {model.name!r}"
        self.effects[OUTPUTS] = Effect("output", subject, nest.leaves(outputs), model)

    def abandon(self) -> None:
        """Undo the call's assignments."""
        for _, undo in self._undo.values():
            undo()

    def pause(self) -> Callable[[], None]:
        """Make way for another replica in the middle of a call. Return a function that resumes."""
        values, mine = self._undo_assignments(), self.called.state()
        self._start.restore()

        def resume() -> None:
            mine.restore()
            for variable, value in values:
                self.called.access.write(variable, value)

        return resume

    def _undo_assignments(self) -> list[tuple[Any, Any]]:
        values = [(each, self.called.access.read(each)) for each, _ in self._undo.values()]
        self.abandon()
        return values


def key_of(variable: Any) -> Key:
    return "variable", id(variable)


def is_seed(variable: Any) -> bool:
    return "seed_generator_state" in variable.name


def normalizes_batch(layer: Any) -> bool:
    return any("BatchNormalization" in kind.__name__ for kind in type(layer).__mro__)


def _of_location(location: Location) -> Effect:
    subject = f"What `call` leaves in `{location.path[1]}`"
    return Effect("attribute", subject, nest.leaves(location.value), location)


def _has_own_code(layer: Any) -> bool:
    """Tell whether a layer runs code other than Keras's, which computes each row by itself."""
    kind = type(layer)
    if not is_keras_own(kind) or any(word in kind.__name__ for word in ("Lambda", "Torch", "AddL")):
        return True
    activation = getattr(layer, "activation", None)
    operations = vars(layer).get("_operations", ())  # Only a functional model has these.
    return (
        layer.activity_regularizer is not None
        or (callable(activation) and not is_keras_own(activation))
        or not all(isinstance(operation, keras.layers.Layer) for operation in operations)
    )
