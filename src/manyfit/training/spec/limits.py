"""Refuses sizes that only a mistake reaches, and that would hang the caller or fill its memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

MOST_TRIALS = 100_000
#: The most values on one axis of a space, and in all the containers of one parameter.
MOST_VALUES = 1_000_000
MOST_NESTING = 32

_CONTAINERS = (list, tuple, set, frozenset, dict)


def check_count(count: int, what: str) -> None:
    """Raise if `count` is too many trials for one run. `what` names their source."""
    if count > MOST_TRIALS:
        raise ValueError(
            f"{what} has over {MOST_TRIALS:,} trials, the most for one run. "
            "Draw fewer points with `manyfit.sample(n, ...)`, or divide them among several runs."
        )


def check_points(points: Iterable[Mapping[str, Any]]) -> None:
    """Raise if a parameter holds too many values, or is nested too deeply."""
    distinct = {id(value): (name, value) for point in points for name, value in point.items()}
    for name, value in distinct.values():
        level, values = [value], 0
        for _ in range(MOST_NESTING + 1):
            containers = [item for item in level if isinstance(item, _CONTAINERS)]
            if not containers:
                break
            if (values := values + sum(map(len, containers))) > MOST_VALUES:
                raise ValueError(
                    f"The parameter {name!r} holds over {MOST_VALUES:,} values. "
                    "Make it a NumPy array, which may have any size."
                )
            level = [
                item
                for container in containers
                for item in (container.values() if isinstance(container, dict) else container)
            ]
        else:
            raise ValueError(
                f"The parameter {name!r} is nested over {MOST_NESTING} levels deep, or holds "
                "itself. Pass a name instead, by which the builder looks it up."
            )
