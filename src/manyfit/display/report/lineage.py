"""A population's generations, and the parameters that its winner's ancestors trained with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from manyfit.display.report.parameters import json_number, text_of
from manyfit.runs import Results, lineage
from manyfit.runs.text import printable


def lineage_of(results: Results, numbers: Mapping[str, int]) -> dict[str, Any] | None:
    """Return a population's lineage as JSON. `numbers` has each trial's index in the page."""
    if not (generations := lineage.read(results.directory)):
        return None
    schedule = next((trial.schedule for trial in results._ranked()), None) or []
    return {
        "generations": [
            {
                "epoch": generation.epoch,
                "members": [
                    {
                        "name": printable(member.name),
                        "trial": numbers.get(member.name),
                        "fitness": json_number(member.fitness),
                        "params": _texts(member.params),
                        "parents": member.parents,
                    }
                    for member in generation.members
                ],
            }
            for generation in generations
        ],
        "schedule": [{"epoch": epoch, "params": _texts(params)} for epoch, params in schedule],
    }


def _texts(params: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(printable(name), text_of(value)) for name, value in params.items()]
