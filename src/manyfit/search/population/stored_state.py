"""What the run directory keeps of a population, beside the snapshots of its members."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from manyfit.runs.encoding import encode
from manyfit.runs.names import brief, is_large
from manyfit.search.population.state import MemberState, Trained
from manyfit.training.spec.member_commands import VariableLayout
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot
from manyfit.training.spec.trial import OptimizerSpec


def note_of(state: MemberState, known: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return what to store of a state that has reached its trial, whose snapshot has the rest."""
    return {
        "params": _flagged(state.params, known),
        "optimizer": state.optimizer and vars(state.optimizer),
        "layout": state.layout and vars(state.layout),
        "metrics": state.metrics,
        "parents": state.parents,
        "schedule": [(epoch, _flagged(params, known)) for epoch, params in state.schedule],
    }


def state_from(
    note: Mapping[str, Any], snapshot: SerializedSnapshot | None, known: Mapping[str, Sequence[Any]]
) -> MemberState:
    """Return the state that a note describes.

    A note can only name some values. Those are looked up among the `known` values of each
    parameter.
    """
    params = _recognized(note["params"], known)
    optimizer = note["optimizer"] and OptimizerSpec(**note["optimizer"])
    return MemberState(
        params,
        optimizer,
        trained=None if snapshot is None else Trained(snapshot, params),
        layout=note["layout"] and VariableLayout(**note["layout"]),
        metrics=note["metrics"],
        parents=note["parents"],
        schedule=tuple((epoch, _recognized(then, known)) for epoch, then in note["schedule"]),
    )


def check_is_resumable(then: Mapping[str, Any], now: Mapping[str, Any], directory: Path) -> None:
    for name in sorted(then.keys() | now.keys()):
        if then.get(name) != now.get(name):
            raise ValueError(
                f"The population in {directory} began with {name}={then.get(name)}, and this call "
                f"has {name}={now.get(name)}. Pass the same to resume it, or another `directory`."
            )


def _flagged(
    params: Mapping[str, Any], known: Mapping[str, Sequence[Any]]
) -> dict[str, tuple[Any, str, bool]]:
    """Return each value with its description, and whether JSON gives it back."""
    flagged = {}
    for name, value in params.items():
        if is_large(value) and any(value is given for given in known.get(name, ())):
            flagged[name] = None, brief(value), False  # A later call has it too.
        else:
            flagged[name] = value, brief(value), "'$object'" not in repr(encode(value))
    return flagged


def _recognized(flagged: Mapping[str, Any], known: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    params = {}
    for name, (value, text, is_whole) in flagged.items():
        namesakes = () if is_whole else (v for v in known.get(name, ()) if brief(v) == text)
        # The text of a large value has a hash, so large namesakes are equal.
        matches = {text if is_large(v) else id(v): v for v in namesakes}
        if not is_whole and len(matches) != 1:
            raise ValueError(
                f"A member had {name}={text}, which the directory could keep only by that name, "
                f"and {len(matches)} values in `params` go by it. To resume a population, give it "
                "numbers or text as parameters, and look the objects up in the builder."
            )
        params[name] = value if is_whole else matches.popitem()[1]
    return params
