"""What a trial is to train, as values that can travel to any worker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from manyfit.runs.names import describe


class Serialized(Protocol):
    """An object of which each trial opens a copy of its own."""

    def open(self) -> Any: ...


@dataclass(frozen=True)
class OptimizerSpec:
    """One of Keras's own optimizers, by name."""

    name: str
    settings: dict[str, Any]

    @property
    def program(self) -> str:
        """A text that optimizers share if they differ only in the rate, which is a variable."""
        rate = self.settings.get("learning_rate", 0.0)
        fixed = {**self.settings, "learning_rate": None if isinstance(rate, float) else rate}
        return repr((self.name.lower(), sorted(fixed.items())))

    def __str__(self) -> str:
        return f"{self.name}({','.join(f'{k}={describe(v)}' for k, v in self.settings.items())})"


@dataclass(frozen=True)
class Recipe:
    """The user's objects for one builder. They travel together, so that they stay connected."""

    #: A builder or a compiled model.
    model: Any
    #: By argument of `fit`: functions, `callbacks`, `after`, and data that is no arrays.
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class TrialSpec:
    """What one trial is to train."""

    name: str
    repeat: int
    seed: int
    #: Decides the order of rows, which is the same in every repeat.
    order_seed: int
    recipe: Serialized
    params: Serialized
    #: The names of the parameters that each function takes: "model", "after", "rows" and so on.
    takes: Mapping[str, tuple[str, ...]]
    #: The plain arguments of `Model.fit`, such as `epochs`.
    options: Mapping[str, Any]
    is_in_place: bool
    fold: int | None = None
    #: The optimizer that a population has put in place of the builder's.
    optimizer: OptimizerSpec | None = None
    #: Whether a `Script` has chosen its options and its data, which the caller does not know.
    is_scripted: bool = False

    def arguments_of(self, role: str, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for one of the user's functions."""
        known = {"fold": self.fold, **params}
        return {name: known[name] for name in self.takes[role]}
