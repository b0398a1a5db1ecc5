"""The pickler, which decides how each object travels."""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
import sys
import typing
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle

from manyfit.serialization import (
    classes,
    definitions,
    exceptions,
    functions,
    keras_objects,
    tensors,
)
from manyfit.serialization.module_origin import ModuleOrigin
from manyfit.serialization.reducing import (
    ATOMS,
    CallOnLoad,
    CodeFollower,
    PicklingContext,
    Reducer,
    SelfReducing,
    Transfer,
)

if TYPE_CHECKING:
    from manyfit.data import Segment

#: The last byte of data that holds more than one pickle. A pickle itself ends in a full stop.
_MORE_PICKLES = b"+"
#: By class, the module and the name of the one instance that belongs to its process.
_SINGLETONS = {
    "random.Random": ("random", "_inst"),
    "numpy.random.mtrand.RandomState": ("numpy.random.mtrand", "_rand"),
    "numpy.random.RandomState": ("numpy.random.mtrand", "_rand"),
    "os._Environ": ("os", "environ"),
}


class Pickler(cloudpickle.Pickler):
    """Pickles one object. Its public attributes are described in `PicklingContext`."""

    def __init__(
        self,
        transfer: Transfer,
        reach: CodeFollower | None = None,
        file: Any = None,
        *,
        is_lossy: bool = False,
    ) -> None:
        self._file = file or io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.transfer = transfer
        self.reach = reach
        self.is_lossy = is_lossy
        self.segments: dict[str, Segment] = {}
        self.holds_keras = False
        self.pinned: list[object] = []
        self.stand_ins: dict[int, object] = {}
        self.variables: dict[object, object] = {}
        #: The last object that was not a plain container: the culprit, if pickling fails.
        self.latest: object = None
        self._later: list[CallOnLoad] = []
        self._finally: list[Callable[[], tuple[Any, ...]]] = []

    def dumps(self, obj: object) -> bytes:
        """Return the bytes from which `loads` makes a copy of `obj`."""
        self.dump_whole(obj)
        return bytes(self._file.getvalue())

    def dump_whole(self, obj: object) -> None:
        """Write `obj`, and then the calls that were put off, as pickles that share one memo."""
        self.dump(obj)
        if self._later or self._finally:
            while self._later or self._finally:
                calls, self._later = self._later, []
                if not calls:
                    calls, self._finally = [CallOnLoad(*call()) for call in self._finally], []
                self.dump(calls)
            self.dump(None)
            self._file.write(_MORE_PICKLES)

    def later(self, function: Callable[..., object], *arguments: object) -> None:
        self._later.append(CallOnLoad(function, *arguments))

    def finally_(self, call: Callable[[], tuple[Any, ...]]) -> None:
        self._finally.append(call)

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        kind: Any = type(obj)
        if kind is FunctionType:
            if obj in functions.BUILDERS:  # They are in every task, so every microsecond counts.
                return NotImplemented
            return functions.reduce_function(self, obj)
        if issubclass(kind, type):
            return classes.reduce_class(self, obj)
        if obj is sys.stdout or obj is sys.stderr:
            return getattr, (sys, "stdout" if obj is sys.stdout else "stderr")
        reducer = _reducer_for(kind)
        return NotImplemented if reducer is None else reducer(self, obj)

    def touch(self, definition: object, origin: ModuleOrigin) -> None:
        if self.reach is not None and origin is not ModuleOrigin.LIBRARY:
            self.reach.touch(definition)

    def can_pickle(self, obj: object, *, is_lossy: bool = False) -> bool:
        try:
            Pickler(self.transfer, is_lossy=is_lossy).dumps(obj)
        except Exception:
            return False
        return True


def loads(data: Any, made: dict[int, Any] | None = None) -> Any:
    """Unpickle what `Pickler` wrote. `made` gets, by id, all objects that are in the copy."""
    has_more = data[-1] == _MORE_PICKLES[0]
    if not has_more and made is None:
        return pickle.loads(data)
    unpickler = pickle.Unpickler(io.BytesIO(data))
    obj = unpickler.load()
    while has_more and unpickler.load() is not None:
        pass
    if made is not None:
        made.update((id(part), part) for part in unpickler.memo.copy().values())
    return obj


def dumps_atom(atom: object) -> bytes:
    return pickle.dumps(atom, 5)


def digest(value: object) -> bytes | None:
    """Return a hash of what `value` holds, or None if it cannot be pickled."""
    if type(value) in ATOMS:
        return hashlib.sha1(dumps_atom(value)).digest()
    sink = _Hasher()
    try:
        Pickler(Transfer(outbound=False), file=sink).dump_whole(value)
    except Exception:
        return None
    return sink.hash.digest()


class _Hasher:
    def __init__(self) -> None:
        self.hash = hashlib.sha1()

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if hasattr(data, "raw") else data)


@functools.lru_cache(maxsize=256)
def _reducer_for(kind: type) -> Reducer | None:
    """Return the reducer for a type's instances, or None if cloudpickle's will do.

    Types are known by name, so that nothing has to be imported to rule it out.
    """
    if kind is CodeType:
        return definitions.reduce_code
    if kind is functools._lru_cache_wrapper:
        return functions.reduce_cached
    if kind is functools.cached_property:  # Before Python 3.12 it holds a lock.
        return lambda pickler, cached: (kind, (cached.func,), {"attrname": cached.attrname})
    if kind is typing.NewType:
        return lambda pickler, new: (kind, (new.__name__, new.__supertype__))
    if kind is weakref.ref:
        return _reduce_weak_reference
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return lambda pickler, table: (kind, (), None, None, iter(list(table.items())))
    if issubclass(kind, ModuleType):
        return definitions.reduce_module
    names = [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]
    if names[0] in ("numpy.ndarray", "numpy.memmap"):
        from manyfit.serialization.arrays import reduce_array

        return reduce_array
    if issubclass(kind, SelfReducing):
        return lambda pickler, obj: obj.reduce(pickler)
    for name in names:
        if name in _SINGLETONS:
            return functools.partial(_reduce_singleton, *_SINGLETONS[name])
        if name in ("multiprocessing.managers.BaseProxy", "multiprocess.managers.BaseProxy"):
            return _reduce_proxy
        if name.endswith((".connection._ConnectionBase", ".heap.BufferWrapper")):
            return _refuse
    if issubclass(kind, BaseException):
        return exceptions.reduce_exception
    if reducer := keras_objects.reducer_for(kind) or tensors.reducer_for(kind):
        return reducer
    own = {name for base in kind.__mro__ for name in vars(base)}
    return _reduce_wrapper if "__getattr__" in own and "__setstate__" not in own else None


def _reduce_wrapper(pickler: PicklingContext, obj: Any) -> Any:
    """Pickle an object whose class has `__getattr__`, without calling that method.

    Pickle asks the new, empty instance for `__setstate__`. A wrapper passes the question on to an
    attribute that it does not have yet, and recurses for ever. Before Python 3.11, pickle also asks
    for `__getstate__`, and gets that of the wrapped object.
    """
    kind: Any = type(obj)
    if kind in pickler.dispatch_table:
        return NotImplemented
    if sys.version_info < (3, 11) and is_plain(obj):
        return object.__new__, (kind,), vars(obj), None, None, _fill_wrapper
    recipe = obj.__reduce_ex__(5)
    if isinstance(recipe, str) or len(recipe) not in (3, 4, 5):
        return recipe
    return *recipe, *[None] * (5 - len(recipe)), _fill_wrapper


def _fill_wrapper(obj: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        object.__getattribute__(obj, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(obj, name, value)


def is_plain(instance: object) -> bool:
    """Return whether an instance's `__dict__` is all of its state."""
    kind: Any = type(instance)
    special = {"__reduce__", "__reduce_ex__", "__getstate__", "__slots__"}
    ordinary = kind.__new__ is object.__new__ and hasattr(instance, "__dict__")
    return ordinary and all(special.isdisjoint(vars(base)) for base in kind.__mro__[:-1])


def _reduce_singleton(module_name: str, name: str, pickler: PicklingContext, obj: Any) -> Any:
    # `from random import random` binds a method of one. With a copy, all tasks would draw alike.
    module = sys.modules.get(module_name)
    return (getattr, (module, name)) if getattr(module, name, None) is obj else NotImplemented


def _reduce_proxy(pickler: PicklingContext, proxy: Any) -> Any:
    # The manager drops an object with its last proxy, and a proxy's own pickle omits the key.
    pickler.pinned.append(proxy)
    rebuild, (*arguments, options) = proxy.__reduce__()
    return _make_proxy, (rebuild, *arguments, {**options, "authkey": bytes(proxy._authkey)})


def _make_proxy(rebuild: Callable[..., Any], *arguments: Any) -> Any:
    """Rebuild a manager's proxy, and keep its connection open for as long as it lives.

    Proxies share a connection, which older Pythons close when any proxy of each object is gone.
    Collecting an earlier task's copy would close it in the middle of this task's call.
    """
    proxy = rebuild(*arguments)
    if (users := vars(proxy).get("_idset")) is not None:
        users.add(user := object())
        weakref.finalize(proxy, users.discard, user)
    return proxy


def _reduce_weak_reference(pickler: PicklingContext, reference: weakref.ref[Any]) -> Any:
    # An empty set is gone as soon as the reference to it is made.
    return weakref.ref, (set() if reference() is None else reference(),)


def _refuse(pickler: PicklingContext, obj: Any) -> Any:
    # A pipe would pickle, as the number of a descriptor that means something else in the worker.
    raise TypeError("it belongs to this process")
