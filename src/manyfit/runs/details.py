"""What a trial's record holds beside the fields of `Trial`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Details:
    """Its fields are part of the run format."""

    #: The `initial_epoch`.
    first_epoch: int = 0
    #: For each metric that some epochs lack, the positions in the history of those that have it.
    logged_at: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: The length of the `x` in which `validation_rows` are positions.
    rows_of_x: int | None = None
    #: The call that builds the model, as text, if Keras needs the user's code to load it.
    call: str | None = None
    #: What builds a model that its builder leaves unbuilt.
    build_config: Any = None


def positions_of_rare_metrics(epochs: Sequence[Mapping[str, Any]]) -> dict[str, list[int]]:
    """Return the `logged_at` for the logs of these epochs."""
    positions: dict[str, list[int]] = {}
    for position, logs in enumerate(epochs):
        for name in logs:
            positions.setdefault(name, []).append(position)
    return {name: found for name, found in positions.items() if len(found) < len(epochs)}
