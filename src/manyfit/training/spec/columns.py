"""Gives a DataFrame's columns the order that they had in training, where their names match."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from manyfit.training.spec import nest
from manyfit.training.spec.kinds import is_a, is_written_out

#: The column names of each DataFrame, by its place in the data: "x", "y/0", "x/wide".
Columns = dict[str, list[str]]

_ROLES = ("x", "y")


def columns_of(x: Any = None, y: Any = None, *_: Any) -> Columns:
    """Return the column names of the DataFrames in `x` and `y`."""
    return {
        place: [*map(str, leaf.columns)]
        for role, data in zip(_ROLES, (x, y), strict=True)
        for place, leaf in _leaves_by_place(role, data)
        if is_a(leaf, "pandas", "DataFrame")
    }


def columns_in(name: str, value: Any) -> Columns:
    """Return the column names in one data argument of `fit`, as the user gave it."""
    if name == "validation_data":
        return columns_of(*value) if isinstance(value, tuple | list) else columns_of(value)
    return columns_of(**{name: value}) if name in _ROLES else {}


def reordered(
    arrays: tuple[Any, ...], own: Columns, wanted: Columns
) -> tuple[tuple[Any, ...], Columns]:
    """Return `(x, y, ...)` with its `own` columns in the `wanted` order, and their names.

    Columns of other names count by their position, as in Keras.
    """
    places = (place for place in own.keys() & wanted.keys() if own[place] != wanted[place])
    orders = {
        place: _order(place, own[place], wanted[place])
        for place in places
        if sorted(own[place]) == sorted(wanted[place])
    }
    if not orders:
        return arrays, own

    def reorder(role: str, data: Any) -> Any:
        pairs = _leaves_by_place(role, data)
        return nest.with_leaves(
            data, (a.take(orders[p], 1) if p in orders else a for p, a in pairs)
        )

    matched = *map(reorder, _ROLES, arrays), *arrays[len(_ROLES) :]
    return matched, own | {place: wanted[place] for place in orders}


def _order(place: str, own: list[str], wanted: list[str]) -> list[int]:
    positions = {name: position for position, name in enumerate(own)}
    if len(positions) < len(own):
        twice = next(name for position, name in enumerate(own) if positions[name] != position)
        raise ValueError(
            f"The columns of `{place}` are in another order than in training, and cannot be "
            f"matched by name, since several are named {twice!r}. Put them in the same order."
        )
    return [positions[name] for name in wanted]


def _leaves_by_place(place: str, data: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(data, Mapping):
        for key, item in data.items():
            yield from _leaves_by_place(f"{place}/{key}", item)
    elif isinstance(data, tuple | list) and not is_written_out(data):
        for key, item in enumerate(data):
            yield from _leaves_by_place(place if len(data) == 1 else f"{place}/{key}", item)
    elif data is not None:
        yield place, data
