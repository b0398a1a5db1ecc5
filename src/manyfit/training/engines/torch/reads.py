"""The values of Python's that a recorded step has read, and so holds as constants."""

from __future__ import annotations

import operator
from itertools import chain
from typing import Any

from manyfit.training.engines.torch.places import Holder, Namespace, Place, is_plain
from manyfit.training.engines.torch.reach import Reach, Trail


class Reads:
    """What a step can reach stands in for what it has read."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._places: list[Place] = []
        #: The ids of the objects' dicts, and the attributes to which the step has assigned.
        self._assigned: set[tuple[int, str]] = set()
        self._outputs: list[Namespace] = []
        self._glance: _Glance | None = None
        #: What another model needs to `retrace` the step.
        self.trail: Trail | None = None

    def retrace(self, trail: Trail) -> None:
        """Find the places without taking the step, from that of an equal model."""
        self.end(Reach(self._model, trail))

    def begin(self) -> Reach:
        return Reach(self._model)

    def note_assignment(self, owner: Any, name: str) -> None:
        """Note what comparing would miss: an assignment of the value that is there already."""
        self._assigned.add((id(getattr(owner, "__dict__", None)), name))

    def end(self, reach: Reach) -> list[str]:
        """Undo the step's changes, and return the names of those that a replay could not repeat."""
        changed: list[str] = []
        # Without the user's code, a change is Keras's note of something that it does only once.
        for place in reversed(reach.places + reach.generators if reach.code else []):
            names = place.changes()
            if isinstance(place, Namespace):
                assigned = [name for owner, name in self._assigned if owner == id(place.owner)]
                for name in (*names, *assigned):
                    if is_plain(value := place.owner.get(name, place)) and not reach.is_loaded(
                        name
                    ):
                        place.outputs[name] = value
                self._outputs += [place] * bool(place.outputs)
                changed += (name for name in names if name not in place.outputs)
            else:
                changed += names
            if names:
                place.restore()
        self._places, self.trail = reach.places, reach.trail()
        self._look()
        return changed

    def repeat_writes(self) -> None:
        """Assign what the step assigns without reading it, such as `self.last_shape = x.shape`."""
        for place in self._outputs:
            for name, value in place.outputs.items():
                place.write(name, value)

    def are_unchanged(self) -> bool:
        if self._glance is None:
            return False
        if self._glance.shows_no_change():
            return True
        if any(place.changes() for place in self._places):
            return False
        self._look()  # An equal number has taken another's place, or an attribute is new.
        return True

    def _look(self) -> None:
        for place in self._places:
            place.before = place.read()
        self._glance = _Glance(self._places)


class _Glance:
    """Compares all holders at once, by identity and in loops of C's."""

    def __init__(self, places: list[Place]) -> None:
        holders = [place for place in places if isinstance(place, Holder)]
        self._others = [place for place in places if not isinstance(place, Holder)]
        self._owners = [holder.owner for holder in holders]
        self._lengths = list(map(len, self._owners))
        self._peeks = [peek for holder in holders if (peek := holder.peek())]
        self._objects = [each for peek in self._peeks for each in peek()]

    def shows_no_change(self) -> bool:
        if list(map(len, self._owners)) != self._lengths:
            return False
        try:
            objects = chain.from_iterable([peek() for peek in self._peeks])
        except KeyError:
            return False
        are_same = all(map(operator.is_, objects, self._objects))
        return are_same and not any(place.changes() for place in self._others)
