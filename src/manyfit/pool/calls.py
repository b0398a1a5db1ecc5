"""Serializes the user's calls into payloads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from manyfit.serialization import Payload, serialize
from manyfit.workers.messages import Map, MapMode

# Beyond this many calls in a chunk, serializing each alone would cost more than most of them run.
_MOST_SERIALIZED_ALONE = 64
# Nor is it worth unpickling more bytes than this, to give each call a copy of the function.
_MOST_DESERIALIZED = 1 << 30
# Arguments of so many bytes are not serialized again for each call that has them.
_HEAVY = 1 << 16
# Two calls with arguments of their own would take twice the size of one.
_LITTLE_MORE = 1.5


def serialize_chunk(function: Payload, calls: Sequence[tuple[Any, ...]]) -> Map:
    """Serialize the arguments of a chunk, in batches that the worker opens one by one.

    Calls in one batch share one copy of the function and of any argument that they have in common,
    and only writes to arrays are undone between them. So each call gets its own, unless they are
    many and hold neither a large array nor a model, or the function's copies would take seconds.
    """
    is_costly = function.size * len(calls) > _MOST_DESERIALIZED and not function.holds_keras
    if is_costly or (len(calls) > _MOST_SERIALIZED_ALONE and _is_light(function)):
        together = serialize(calls)
        if _is_light(together):
            return Map(MapMode.SHARED, len(calls), payloads=[function, together])
    first = serialize(calls[:1])
    is_heavy = len(calls) > 1 and first.size > _HEAVY and not first.holds_keras
    if is_heavy and _adds_little(first, serialize(calls[:2])):
        together = serialize(calls)
        if _adds_little(first, together):
            return Map(MapMode.COPIED, len(calls), payloads=[function, together])
    others = [serialize([arguments]) for arguments in calls[1:]]
    return Map(MapMode.SEPARATE, len(calls), payloads=[function, first, *others])


def checked_chunksize(method: str, chunksize: Any, more: Sequence[object] = ()) -> int:
    if more or isinstance(chunksize, Iterable):  # As pathos and `concurrent.futures` allow.
        raise TypeError(
            f"{method}() takes one iterable, and then `chunksize`. To call f(a[i], b[i]), write "
            "pool.starmap(f, zip(a, b))."
        )
    size = operator.index(chunksize)
    if size < 1:
        raise ValueError(f"Chunksize must be 1+, not {size}")
    return size


def name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # A `functools.partial`.
    return f"{getattr(function, '__name__', type(function).__name__)}()"


def _adds_little(first: Payload, more: Payload) -> bool:
    """Return whether the calls in `more` share nearly all that they hold with the first."""
    is_alike = more.segments == first.segments and not more.holds_keras
    return is_alike and more.size < _LITTLE_MORE * first.size


def _is_light(payload: Payload) -> bool:
    return not (payload.segments or payload.holds_keras)
