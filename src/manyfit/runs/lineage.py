"""Who descends from whom in a population: `manyfit-lineage.json` in its run directory."""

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

    #: That of its trial.
    name: str
    #: The monitored metric. None if the member has diverged or ended.
    fitness: float | None
    #: What it trained with, and under "optimizer" one that has replaced the builder's.
    params: dict[str, Any]
    #: The places, in the generation before, of those whose weights it has: its own, another's
    #: after a copy, or several after recombination. None of them in the first generation.
    parents: tuple[int, ...]


@dataclass(frozen=True)
class Generation:
    #: The epochs done by its end.
    epoch: int
    #: In the order of the run's trials.
    members: list[Individual]
    #: From the end of the generation before to the end of this one.
    seconds: float = 0.0
    #: The part of those in which the worker that took longest was training or validating.
    training_seconds: float = 0.0


def read(directory: Path) -> list[Generation]:
    """Empty for a run that is no population's."""
    try:
        text = (directory / FILE).read_bytes()
    except FileNotFoundError:
        return []
    try:
        return from_plain(json.loads(text, object_hook=decode_object))
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{directory / FILE} is damaged: {error}") from None


def write(directory: Path, generations: Sequence[Generation]) -> None:
    """For readers only: a population resumes from its checkpoints, so this is not synced."""
    with files.writing(directory / FILE) as file, file:  # A closed file is not synced.
        file.write(json.dumps(encode(to_plain(generations)), allow_nan=False).encode() + b"\n")


def to_plain(generations: Sequence[Generation]) -> list[dict[str, Any]]:
    return [{**vars(g), "members": [dict(vars(m)) for m in g.members]} for g in generations]


def from_plain(records: Sequence[dict[str, Any]]) -> list[Generation]:
    return [
        dataclasses.replace(Generation(**r), members=[Individual(**m) for m in r["members"]])
        for r in records
    ]
