"""Reads and writes `manyfit-lineage.json`, which tells who descends from whom in a population."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manyfit.runs import files
from manyfit.runs.encoding import decode_object, encode

FILE = "manyfit-lineage.json"


@dataclass(frozen=True)
class Individual:
    """A member at the end of a generation."""

    #: The name of the member's trial.
    name: str
    #: The monitored metric. None if the member has diverged or ended.
    fitness: float | None
    #: The parameters that it trained with, and under "optimizer" one that replaced the builder's.
    params: dict[str, Any]
    #: The indices, in the generation before, of the members whose weights it has: its own,
    #: another's after a copy, or several after recombination. The first generation has none.
    parents: tuple[int, ...]


@dataclass(frozen=True)
class Generation:
    #: The epochs done by its end.
    epoch: int
    #: The members, in the order of the run's trials.
    members: list[Individual]
    #: The time from the end of the generation before to the end of this one.
    seconds: float = 0.0
    #: The part of that time in which the worker that took longest was training or validating.
    training_seconds: float = 0.0


def read(directory: Path) -> list[Generation]:
    """Read the generations of a run, which has none unless it is a population's."""
    try:
        text = (directory / FILE).read_bytes()
    except FileNotFoundError:
        return []
    try:
        return from_plain(json.loads(text, object_hook=decode_object))
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{directory / FILE} is damaged: {error}") from None


def write(directory: Path, generations: Sequence[Generation]) -> None:
    """Write the generations, without a sync, since a population resumes from its checkpoints."""
    with files.writing(directory / FILE) as file, file:  # A closed file is not synced.
        file.write(json.dumps(encode(to_plain(generations)), allow_nan=False).encode() + b"\n")


def to_plain(generations: Sequence[Generation]) -> list[dict[str, Any]]:
    return [{**vars(g), "members": [dict(vars(m)) for m in g.members]} for g in generations]


def from_plain(records: Sequence[dict[str, Any]]) -> list[Generation]:
    return [
        dataclasses.replace(Generation(**r), members=[Individual(**m) for m in r["members"]])
        for r in records
    ]
