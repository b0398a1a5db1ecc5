"""What the pickler offers its reducers, so that it imports them and they need not import it.

A reducer returns what `__reduce__` would for one kind of object, or else `NotImplemented`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Any, Protocol

from manyfit.serialization.module_origin import ModuleOrigin

if TYPE_CHECKING:
    from manyfit.data import Segment

#: The types that hold no other object, and that `pickle` alone sends right.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


@dataclass
class Transfer:
    """Where the payloads of one submission go, and the work that they share."""

    #: True on the way to a worker, and False on the way back.
    outbound: bool = True
    #: True if shared memory can go along.
    carries_segments: bool = True
    #: Only for a payload that is to be kept: the ids of variables that go without their values.
    omitted: frozenset[int] | None = None
    #: By `id`, each array that was looked at and its snapshot, so that it is compared only once.
    snapshots: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    #: By the definitions that a payload names, the state of the modules that they reach.
    reached: dict[tuple[int, ...], tuple[bytes | None, Any, Any, Any]] = field(default_factory=dict)


class CodeFollower(Protocol):
    """Follows the user's code to the module-level values that it can read, as `Reach` does."""

    def touch(self, definition: object) -> None:
        """Add a function, class or module to those that are followed."""

    def globals_with_keras(self, function: FunctionType) -> set[str]:
        """Return the globals through which `function` reaches a Keras object."""


class PicklingContext(Protocol):
    """The pickler of one object, as its reducers see it."""

    transfer: Transfer
    #: None where the receiver's modules are left as they are.
    reach: CodeFollower | None
    #: True if an exception may lose those of its attributes that cannot travel.
    is_lossy: bool
    #: By id, the shared memory that the pickle refers to.
    segments: dict[str, Segment]
    holds_keras: bool
    #: Objects that must live until the payload has been opened.
    pinned: list[object]
    #: By `id` of a function's globals or cell, what travels in its place.
    stand_ins: dict[int, object]
    #: The variables pickled so far, by the keys that optimizers know them by.
    variables: dict[object, object]
    dispatch_table: Any

    def later(self, function: Callable[..., object], *arguments: object) -> None:
        """Have the receiver call `function` once all that was pickled so far is complete."""

    def finally_(self, call: Callable[[], tuple[Any, ...]]) -> None:
        """Have the receiver make a call after all others. `call` is asked for it only then."""

    def touch(self, definition: object, origin: ModuleOrigin) -> None:
        """Have `reach` follow a definition, unless it is a library's."""

    def can_pickle(self, obj: object, *, is_lossy: bool = False) -> bool:
        """Return whether `obj` pickles, by trying it in a pickler of its own."""


Reducer = Callable[[PicklingContext, Any], Any]


class SelfReducing:
    """The base of a class of ours that is its own reducer."""

    __slots__ = ()

    def reduce(self, pickler: PicklingContext) -> Any:
        raise NotImplementedError


class CallOnLoad:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> Any:
        return self._reduced
