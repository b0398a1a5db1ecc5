"""Objects of any kind inside an `Inheritance`, which itself is plain data."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from manyfit.serialization.notices import note_missing
from manyfit.serialization.pickler import Pickler, dumps_atom, loads
from manyfit.serialization.reducing import ATOMS, Transfer

_pickled: weakref.WeakKeyDictionary[object, Pickled] = weakref.WeakKeyDictionary()


class Pickled(NamedTuple):
    """An object's pickle or, as a string, the reason why it has none."""

    data: bytes | str

    @classmethod
    def of(cls, obj: object) -> Pickled:
        """Pickle `obj`; a function or class only once, however often it is asked for."""
        if not callable(obj):
            return cls._pickle(obj)
        try:
            if obj not in _pickled:
                _pickled[obj] = cls._pickle(obj)
            return _pickled[obj]
        except TypeError:  # It has no hash, or takes no weak reference.
            return cls._pickle(obj)

    @classmethod
    def _pickle(cls, obj: object) -> Pickled:
        if type(obj) in ATOMS:
            return cls(dumps_atom(obj))
        try:
            return cls(Pickler(Transfer(carries_segments=False)).dumps(obj))
        except Exception as error:
            return cls(f"it cannot be sent ({error})")

    def open(self) -> Any:
        if isinstance(self.data, str):
            raise TypeError(self.data)
        return loads(self.data)


@contextlib.contextmanager
def noting_failure(what: str) -> Iterator[None]:
    """Turn an error into a warning that the worker lacks `what`, which its tasks may not need."""
    try:
        yield
    except Exception as error:
        note_missing(what, str(error))
