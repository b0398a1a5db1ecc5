"""Replaces attributes of other packages. Each layer declares its patches in a `patches.py`."""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

#: Takes the stock value, and returns the value to put in its place.
Replace = Callable[[Any], Any]
Requirement = Literal["keras2", "keras3", "keras3.16", "jax", "tensorflow", "torch"]

_ABSENT = object()


@dataclass(frozen=True)
class Patch:
    """One attribute that manyfit replaces. A test checks that each declared target exists."""

    #: As `module:attribute`, such as "keras:Model.compile". It is imported only when patched.
    target: str
    reason: str
    #: The version of Keras, and the Keras backend, without which the target does not exist.
    requires: tuple[Requirement, ...] = ()

    def install(self, replace: Replace, owner: Any = None) -> Any:
        """Patch the target for good, and return its stock value.

        With an `owner`, such as one model, patch that object's attribute of the target's name.
        """
        owner, name = self._place(owner)
        stock = getattr(owner, name)
        _set(owner, name, replace(stock))
        return stock

    @contextlib.contextmanager
    def applied(self, replace: Replace, owner: Any = None) -> Iterator[Any]:
        """Patch the target for the length of a block, and yield its stock value."""
        owner, name = self._place(owner)
        own = vars(owner).get(name, _ABSENT)
        stock = self.install(replace, owner)
        try:
            yield stock
        finally:
            _set(owner, name, own)

    def resolve(self) -> Any:
        """Return the target, as for a table in which one entry is to be changed."""
        return pkgutil.resolve_name(self.target)

    def _place(self, owner: Any) -> tuple[Any, str]:
        module, _, path = self.target.partition(":")
        parents, _, name = path.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{parents}") if owner is None else owner, name


def _set(owner: Any, name: str, value: Any) -> None:
    """Write past an instance's `__setattr__`, in which Keras would start to track the value."""
    kind: Any = type(owner) if isinstance(owner, type | ModuleType) else object
    if value is _ABSENT:
        kind.__delattr__(owner, name)
    else:
        kind.__setattr__(owner, name, value)
