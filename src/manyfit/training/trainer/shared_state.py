"""Refuses a callback's change to the data, where the trial has the callback but not the data.

A trial has its own copy of all that its callbacks hold, while the arrays and the data sets are
shared by all trials. So such a change would not reach the batches.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from manyfit.training.inspection.state_finder import GENERATORS, Path, Place, StateFinder
from manyfit.training.spec import nest
from manyfit.training.spec.errors import SetupError

#: For a place that the callbacks reach: the data argument that has it too, and the keys it reads.
SharedPlaces = dict[Path, tuple[str, set[Any]]]


def shared_places_of(callbacks: Any, data: Mapping[str, Any]) -> SharedPlaces:
    """Find what the callbacks have in common with these arrays and data sets, by argument."""
    places = _places_of(callbacks)
    places = {p: each for p, each in places.items() if not isinstance(each.owner, GENERATORS)}
    shared_places: SharedPlaces = {}
    for name, value in data.items() if places else ():
        finder = StateFinder()
        keys: dict[int, set[Any]] = {}
        for place in finder.find(name, value).values():
            keys.setdefault(id(place.owner), set()).update(_keys_read(place, finder.names))
        arrays = [each for each in (*nest.leaves(value), *finder.met.values()) if _is_array(each)]
        for path, place in places.items():
            if _is_array(place.owner) and any(np.may_share_memory(place.owner, a) for a in arrays):
                shared_places[path] = name, {None}
            elif keys.get(id(place.owner)):
                shared_places[path] = name, keys[id(place.owner)]
    return shared_places


class SharedState:
    """Watches the places of an `SharedPlaces` in one trial's copy of the callbacks."""

    def __init__(self, callbacks: Any, shared_places: Mapping[Path, Any]) -> None:
        places = _places_of(callbacks) if shared_places else {}
        self._watched: list[Any] = [
            (p, p.read(), *shared_places[path])
            for path, p in places.items()
            if path in shared_places
        ]

    def check(self) -> None:
        """Raise if a callback has changed something that the shared data reads."""
        for place, first, name, keys in self._watched:
            if keys & place.differences(first, place.read()).keys():
                raise SetupError(
                    f"A callback has changed `{name}`, or something that `{name}` reads. All "
                    f"trials share `{name}`, so the change would not reach this trial's batches. "
                    "Pass as `x` a function that returns a `keras.utils.PyDataset` or another data "
                    "set: each trial then has its own, which follows the callback."
                )


def _places_of(callbacks: Any) -> dict[Path, Place]:
    root = callbacks if callable(callbacks) else tuple(nest.leaves(callbacks))
    return StateFinder().find("", root)


def _keys_read(place: Place, names: set[str]) -> set[Any]:
    """Return the keys of a place that the data's code names, or else all, but a sampler's epoch."""
    keys = place.read().keys() if place.keys is None else place.keys
    named = {key for key in keys if key in names or key in (None, "cell_contents")}
    return (named or set(keys)) - ({"epoch"} if "set_epoch" in names else set())


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)
