"""The commands that a population sends its members. `trainer.member_handlers` obeys them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from manyfit.training.spec.serialized_snapshot import SerializedSnapshot
from manyfit.training.spec.trial import OptimizerSpec, Serialized, TrialSpec

Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class VariableLayout:
    """Describes the variables in a member's snapshots: the model's, then its optimizers'."""

    #: The shape of each weight, whether it trains, and its place among the variables.
    shapes: Shapes
    trains: list[bool]
    places: list[int]
    #: The number of the model's variables. Those that are no weights hold seeds.
    count: int
    optimizers: list[str]
    #: The bytes of all the variables.
    size: int

    @property
    def seeds(self) -> Sequence[int]:
        """The places of the variables that hold seeds."""
        return sorted(set(range(self.count)) - set(self.places))


@dataclass(frozen=True, kw_only=True)
class UpdateMember:
    """All changes to a member between two epochs, in the order in which they are made."""

    epoch: int
    params: Serialized
    #: The state and the history that the member takes over, and how to read the variables there.
    snapshot: SerializedSnapshot | None
    layout: VariableLayout | None
    #: How that snapshot's model was built, if its builder had other parameters than this one's.
    former: TrialSpec | None
    keeps_optimizer_state: bool
    #: False if the member's callbacks are made from other parameters than the snapshot's were.
    keeps_callback_states: bool
    #: The optimizer of a member that has not been rebuilt, perhaps with another learning rate.
    optimizer: OptimizerSpec | None
    learning_rate: float | None
    weights: list[Any] | None
    #: The metrics of the weights that the member ends up with, to stand for its last epoch.
    logs: dict[str, Any] | None


@dataclass(frozen=True)
class DescribeVariables:
    """Asks for the member's `VariableLayout`."""


@dataclass(frozen=True)
class GetMode:
    """Asks whether a low ("min") or a high ("max") value of the monitored metric is best."""


@dataclass(frozen=True)
class GetWeights:
    """Asks for the member's weights."""


@dataclass(frozen=True)
class Evaluate:
    """Asks for the member's metrics, or for those that it would have with other `weights`."""

    weights: list[Any] | None = None
    on_training_data: bool = False


@dataclass(frozen=True)
class IsLearningRate:
    """Asks whether the builder uses the parameter `name` as the learning rate, and for no more."""

    spec: TrialSpec
    name: str


@dataclass(frozen=True)
class GetShapes:
    """Asks for the shapes of another point's weights. It fails as that point's builder does."""

    spec: TrialSpec


@dataclass(frozen=True)
class EndTraining:
    """Makes the epoch that the member has done its last."""


MemberCommand = (
    DescribeVariables
    | EndTraining
    | Evaluate
    | GetMode
    | GetShapes
    | GetWeights
    | IsLearningRate
    | UpdateMember
)
