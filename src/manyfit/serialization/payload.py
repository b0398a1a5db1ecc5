"""The interface of serialization: `Payload`, and the functions that make one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from manyfit.serialization import initializer, keras_objects, module_state
from manyfit.serialization.pickler import Pickler, digest, dumps_atom, loads
from manyfit.serialization.reach import Reach
from manyfit.serialization.reducing import ATOMS, PicklingContext, SelfReducing, Transfer
from manyfit.serialization.refusals import refusal

if TYPE_CHECKING:
    from manyfit.data import Segment

_submission: ContextVar[Transfer | None] = ContextVar("submission", default=None)


class Payload(SelfReducing):
    """An object as it was when it was pickled: bytes, and the shared memory that they refer to.

    A payload inside a pickled object travels unopened.
    """

    __slots__ = ("_pinned", "frames", "holds_keras", "segments")

    def __init__(self, frames: Sequence[Any], segments: Iterable[Segment] = ()) -> None:
        #: The object; then, if it reaches any, the state of the user's modules.
        self.frames = list(frames)
        self.segments = tuple(segments)
        #: True if a Keras layer, model, optimizer, metric or variable is inside.
        self.holds_keras = False
        self._pinned: Sequence[object] = ()

    @property
    def size(self) -> int:
        """The number of bytes that travel by value."""
        return sum(memoryview(frame).nbytes for frame in self.frames)

    @property
    def holds_proxy(self) -> bool:
        """True if a `Manager`'s proxy is inside. Only the process that pickled it knows."""
        return any(not isinstance(held, Payload) or held.holds_proxy for held in self._pinned)

    def open(
        self,
        *,
        persistent: bool = False,
        read_only: bool = False,
        made: dict[int, Any] | None = None,
    ) -> Any:
        """Return a fresh copy of the object.

        Args:
            persistent: The object is a pool's initializer, whose globals last for later tasks.
            read_only: Nobody will write to the large arrays inside. That spares Windows from
                reserving room for a copy of each.
            made: Gets, by id, all objects that are in the copy.
        """
        if persistent:
            with initializer.opening(digest):
                return self.open(read_only=read_only, made=made)
        if read_only and self.segments:
            from manyfit.serialization.arrays import reading_only

            token = reading_only.set(True)
            try:
                return self.open(made=made)
            finally:
                reading_only.reset(token)
        if len(self.frames) > 1:
            module_state.adopt(self.frames[1])
        return loads(self.frames[0], made)

    def reduce(self, pickler: PicklingContext) -> Any:
        pickler.segments.update((segment.id, segment) for segment in self.segments)
        pickler.holds_keras |= self.holds_keras
        pickler.pinned.append(self)
        frames = [bytes(frame) for frame in self.frames]
        return self._rebuild, (frames, [segment.id for segment in self.segments], self.holds_keras)

    @classmethod
    def _rebuild(cls, frames: list[bytes], segments: list[str], holds_keras: bool) -> Payload:
        payload = cls(frames)
        payload.holds_keras = holds_keras
        if segments:
            from manyfit.data import Segment

            payload.segments = tuple(map(Segment.named, segments))
        return payload


def serialize(obj: object, *, share_large: bool = True) -> Payload:
    """Serialize `obj` as it is now.

    Args:
        share_large: True on the way to a worker, where large arrays go as snapshots. False for a
            result on its way back, which carries its arrays by value.

    Raises:
        CannotTravel: Something inside cannot leave this process.
    """
    if type(obj) in ATOMS:
        return Payload([dumps_atom(obj)])
    if type(obj) in (tuple, list) and _is_flat(obj):
        return Payload([dumps_atom(obj)])
    return _serialize(
        obj, (_submission.get() or Transfer()) if share_large else Transfer(outbound=False)
    )


@contextlib.contextmanager
def one_submission() -> Iterator[None]:
    """Promise that nothing changes while this is open, so that an array is compared only once."""
    token = _submission.set(Transfer())
    try:
        yield
    finally:
        _submission.reset(token)


def serialize_to_keep(obj: object) -> Payload:
    """Serialize `obj` so that any process can open it at any time, from its frames alone.

    A task's result, by contrast, refers to classes and shared arrays that its caller has.
    """
    return _serialize(obj, Transfer(outbound=False, carries_segments=False, omitted=frozenset()))


def serialize_model_without_weights(model: Any) -> Payload:
    """Serialize a model as `serialize_to_keep` does, but for what `load_weights` will fill."""
    omitted = keras_objects.saved_variables(model)
    return _serialize(model, Transfer(outbound=False, carries_segments=False, omitted=omitted))


def _is_flat(items: Any) -> bool:
    """Return whether a list or tuple holds only atoms and tuples of atoms, as most arguments do."""
    return all(
        type(item) in ATOMS or (type(item) is tuple and ATOMS.issuperset(map(type, item)))
        for item in items
    )


def _serialize(obj: object, transfer: Transfer) -> Payload:
    reach = Reach(transfer) if transfer.outbound else None
    pickler = Pickler(transfer, reach)
    try:
        frames = [pickler.dumps(obj)]
    except MemoryError:
        raise
    except Exception as error:
        raise refusal(obj, pickler.latest, error, outbound=transfer.outbound) from error
    if reach and (state := reach.state(pickler)):
        frames.append(state)
    payload = Payload(frames, pickler.segments.values())
    payload.holds_keras = pickler.holds_keras
    payload._pinned = pickler.pinned
    return payload
