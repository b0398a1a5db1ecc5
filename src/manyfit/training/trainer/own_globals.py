"""Keeps what one trial's code changes in the user's modules from the other trials of its worker."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from manyfit.training.inspection.state_finder import (
    ABSENT,
    GENERATORS,
    Entries,
    Opaque,
    Place,
    StateFinder,
    Values,
    is_scalar,
)


class TrialGlobals:
    """One trial's values of the globals that its code can reach. They hold only inside `entered`.

    What its builder or data functions put in an empty place stays for all trials, as in a cache.

    Args:
        code: The user's functions and objects.
        is_inline: Whether the trial runs in the caller, whose own changes and logs must stay.
        with_environment: Whether the environment variables count among the globals.
    """

    def __init__(self, code: Any, *, is_inline: bool, with_environment: bool) -> None:
        self._code, self._is_inline = code, is_inline
        self._own: dict[Place, Values] = {}
        #: The values that the trial found as it entered, or None while it is outside.
        self._outside: dict[Place, Values] | None = None
        #: The names and the texts in the code.
        self.names: set[str] = set()
        self._find_places()
        if with_environment:
            self._own[_Environment(os.environ)] = {}

    def on_built(self) -> None:
        """Add the globals of modules that the builder has imported. Call it inside `entered`."""
        assert self._outside is not None
        self._outside |= {place: place.read() for place in self._find_places()}
        for place, outside in self._outside.items():
            filled = place.differences(outside, place.read()).items()
            outside |= {k: v for k, v in filled if _is_empty(outside.get(k)) and not is_scalar(v)}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Give the globals this trial's values, and afterwards put back those from before."""
        if self._outside is not None:
            yield
            return
        self._outside = {place: place.read() for place in self._own}
        for place, own in self._own.items():
            self._write(place, self._outside[place], self._outside[place] | own)
        try:
            yield
        finally:
            outside, self._outside = self._outside, None
            for place, before in outside.items():
                now, own = place.read(), self._own[place]
                if self._is_inline and isinstance(place.owner, dict):
                    before = now | before
                own |= {key: now.get(key, ABSENT) for key in own} | place.differences(before, now)
                self._write(place, now, before)

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Take back whatever the block changes, as when it builds a model only to look at it."""
        before = {place: place.read() for place in self._own}
        try:
            yield
        finally:
            for place, values in before.items():
                self._write(place, place.read(), values)

    def _find_places(self) -> list[Place]:
        """Add the places that are not known yet, and return them."""
        known = {(id(p.owner), key) for p in self._own for key in p.keys or [None]}
        new, finder = [], StateFinder(enters_keras=False)
        places = finder.find("", self._code)
        self.names |= finder.names
        for place in places.values():
            if place.keys is not None:
                place.keys = {key for key in place.keys if (id(place.owner), key) not in known}
            is_known = (id(place.owner), None) in known or place.keys == set()
            # A generator that was set back would give every trial the same numbers.
            if not (is_known or isinstance(place, Opaque) or isinstance(place.owner, GENERATORS)):
                self._own[place] = {} if self._is_inline else place.read()
                new.append(place)
        return new

    def _write(self, place: Place, now: Values, wanted: Values) -> None:
        for key, value in place.differences(now, wanted).items():
            place.write(key, value)


class _Environment(Entries):
    """The environment variables, which are decoded again only when one has changed."""

    _encoded: Values | None = None

    def read(self) -> Values:
        if (encoded := dict(getattr(self.owner, "_data", self.owner))) != self._encoded:
            self._encoded, self._decoded = encoded, super().read()
        return dict(self._decoded)


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) in (dict, list) and not value)
