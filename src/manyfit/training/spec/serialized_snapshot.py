"""A snapshot as JSON and raw arrays.

The caller keeps one without a framework, and reading one that comes from a disk runs no code.
"""

from __future__ import annotations

import collections
import datetime
import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from manyfit.runs.spool import Spool
from manyfit.serialization import Payload, serialize_to_keep

_SCALARS = frozenset({type(None), bool, int, float, str})
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


@dataclass(frozen=True, eq=False, repr=False)
class SerializedSnapshot:
    #: The epochs done.
    epoch: int
    state: bytes
    arrays: Spool
    #: The values that are no plain data. A snapshot that has any is not written to disk.
    extras: Payload | None = None
    #: Whether "min" or "max" is best, for a pruner that judges the trial before it goes on.
    mode: str = "auto"
    #: What the snapshot lacks, so that a resumed trial may differ from one that never paused.
    lacks: str | None = None
    #: The number of epochs by which a callback has planned those done, if one has.
    planned_epochs: int | None = None


def serialize(epoch: int, value: Any, named: Mapping[str, object]) -> SerializedSnapshot:
    """Encode a value, or raise `CannotTravel`. `deserialize` needs the same `named` objects."""
    encoder = _Encoder(named)
    state = json.dumps(encoder.encode(value), separators=(",", ":")).encode()
    extras = serialize_to_keep(encoder.extras) if encoder.extras else None
    return SerializedSnapshot(epoch, state, Spool(map(_bytes_of, encoder.arrays)), extras)


def is_plain(value: Any, named: Mapping[str, object]) -> bool:
    """Tell whether a value can be serialized without `extras`."""
    encoder = _Encoder(named)
    encoder.encode(value)
    return not encoder.extras


def deserialize(serialized: SerializedSnapshot, named: Mapping[str, object]) -> Any:
    extras = serialized.extras.open() if serialized.extras else ()
    mutable: list[Any] = []

    def remember(value: Any) -> Any:
        mutable.append(value)
        return value

    def array(dtype: str, shape: list[int], start: int, end: int) -> Any:
        kind = np.dtype(dtype)
        is_within = end <= len(serialized.arrays) and start >= 0
        if kind.hasobject or not is_within or end - start != math.prod(shape) * kind.itemsize:
            raise ValueError(f"Bytes {start} to {end} hold no {dtype} of shape {shape}.")
        result = np.empty(shape, kind)
        serialized.arrays.read_into(_bytes_of(result), start)
        return remember(result)

    makers: dict[str, Callable[..., Any]] = {
        **{tag: make for tag, _, make in _KINDS.values()},
        "list": lambda *items: remember(list(items)),
        "dict": lambda *items: remember(dict(items)),
        "array": array,
        "scalar": lambda array: array[()],
        "again": mutable.__getitem__,
        "named": named.__getitem__,
        "extra": extras.__getitem__,
    }

    def make(members: dict[str, Any]) -> Any:
        ((tag, arguments),) = members.items()
        return makers[tag](*arguments)

    return json.loads(serialized.state, object_hook=make)


class _Encoder:
    """Writes all but JSON's scalars as `{tag: [arguments]}`."""

    def __init__(self, named: Mapping[str, object]) -> None:
        self.arrays: list[Any] = []
        self.extras: list[Any] = []
        self._size = 0
        self._names = {id(value): name for name, value in named.items()}
        #: The mutable values by id. Two references to one list, dict or array stay that.
        self._mutable: dict[int, tuple[int, object]] = {}
        self._open: set[int] = set()

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if id(value) in self._mutable:
            return {"again": [self._mutable[id(value)][0]]}
        if id(value) in self._names:
            return {"named": [self._names[id(value)]]}
        if id(value) in self._open or not _has_a_tag(value):
            self.extras.append(value)
            return {"extra": [len(self.extras) - 1]}
        if isinstance(value, np.generic):
            return {"scalar": [self.encode(np.array(value))]}
        if kind is np.ndarray:
            encoded = self._array(value)
        else:
            tag, parts, _ = _KINDS[kind]
            self._open.add(id(value))
            items = parts(value)
            is_flat = _SCALARS.issuperset(map(type, items))  # As a generator's 625 numbers are.
            encoded = {tag: items if is_flat else [*map(self.encode, items)]}
            self._open.remove(id(value))
        if kind in (list, dict, np.ndarray):
            self._mutable[id(value)] = len(self._mutable), value
        return encoded

    def _array(self, array: Any) -> dict[str, Any]:
        self.arrays.append(array)
        start, self._size = self._size, self._size + array.nbytes
        is_numpys = array.dtype.type.__module__ == "numpy"  # As bfloat16 is not.
        dtype = array.dtype.str if is_numpys else array.dtype.name
        return {"array": [dtype, array.shape, start, self._size]}


def _bytes_of(array: Any) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _has_a_tag(value: Any) -> bool:
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return not (value.dtype.hasobject or value.dtype.names) and value.dtype.itemsize > 0
    if type(value) is collections.defaultdict:
        return value.default_factory in _FACTORIES.values()
    if type(value) is np.random.Generator:
        return type(value.bit_generator).__name__ in _BIT_GENERATORS
    return type(value) in _KINDS


def _generator(state: dict[str, Any]) -> np.random.Generator:
    (name,) = (name for name in _BIT_GENERATORS if name == state["bit_generator"])
    bits = getattr(np.random, name)()
    bits.state = state
    return np.random.Generator(bits)


def _with_state(generator: Any, setter: str, state: Any) -> Any:
    getattr(generator, setter)(state)
    return generator


def _each(container: Any) -> Sequence[Any]:
    return list(container.items() if isinstance(container, dict) else container)


#: For each type: its tag, how to take it apart, and how to put it together.
_KINDS: dict[type, tuple[str, Callable[[Any], Sequence[Any]], Callable[..., Any]]] = {
    list: ("list", _each, lambda *items: list(items)),
    dict: ("dict", _each, lambda *items: dict(items)),
    tuple: ("tuple", _each, lambda *items: items),
    set: ("set", _each, lambda *items: set(items)),
    bytes: ("bytes", lambda content: [content.hex()], bytes.fromhex),
    type(Path()): ("path", lambda path: [str(path)], Path),
    datetime.datetime: ("time", lambda time: [time.isoformat()], datetime.datetime.fromisoformat),
    collections.OrderedDict: ("ordered", _each, lambda *items: collections.OrderedDict(items)),
    collections.Counter: ("counter", _each, lambda *items: collections.Counter(dict(items))),
    collections.deque: (
        "deque",
        lambda queue: [queue.maxlen, *queue],
        lambda length, *items: collections.deque(items, length),
    ),
    collections.defaultdict: (
        "defaultdict",
        lambda table: [table.default_factory.__name__, *table.items()],
        lambda factory, *items: collections.defaultdict(_FACTORIES[factory], items),
    ),
    random.Random: (
        "random",
        lambda generator: [generator.getstate()],
        lambda state: _with_state(random.Random(), "setstate", state),
    ),
    np.random.RandomState: (
        "random_state",
        lambda generator: [generator.get_state()],
        lambda state: _with_state(np.random.RandomState(), "set_state", state),
    ),
    np.random.Generator: ("generator", lambda g: [g.bit_generator.state], _generator),
}
