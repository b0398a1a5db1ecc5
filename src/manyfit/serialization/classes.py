"""How classes travel: by name if a worker can import them, and else as cloudpickle sends them.

cloudpickle overwrites a class each time it arrives, in the process that defined it too. Here a
class that returns to that process is left as it is.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

from cloudpickle import cloudpickle

from manyfit.serialization import initializer
from manyfit.serialization.definitions import is_found_by_name, publish
from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.serialization.reducing import PicklingContext

#: Classes that were defined in this process and sent by value.
_native: weakref.WeakSet[type] = weakref.WeakSet()
#: The native classes that a worker may send back as a mere token, by token.
_expected: dict[str, type] = {}
#: Classes that arrived by value, with their tokens.
_arrived: weakref.WeakKeyDictionary[type, str | None] = weakref.WeakKeyDictionary()


def reduce_class(pickler: PicklingContext, cls: type) -> Any:
    origin = origin_of(cls.__module__)
    if origin is ModuleOrigin.LIBRARY or (origin is ModuleOrigin.USER and is_found_by_name(cls)):
        pickler.touch(cls, origin)
        return cloudpickle._class_reduce(cls)
    token = _arrived.get(cls)
    if token and not pickler.transfer.outbound and pickler.transfer.omitted is None:
        # The caller has it. Its methods' globals may be huge, or bound to this worker.
        return _expected_class, (token,)
    if cls not in _arrived:
        _native.add(cls)
    if pickler.transfer.outbound and "<locals>" not in cls.__qualname__:
        token = f"{os.getpid()}:{id(cls)}"
        _expected[token] = cls
    make, arguments, state, _, _, fill = cloudpickle._dynamic_class_reduce(cls)
    is_named_tuple = issubclass(cls, tuple) and "_fields" in vars(cls)  # Its maker forbids them.
    if "__slots__" in vars(cls) and make is cloudpickle._make_skeleton_class and not is_named_tuple:
        # Set only afterwards, they would leave each instance a `__dict__` that cannot travel back.
        arguments[3]["__slots__"] = vars(cls)["__slots__"]
    return make, arguments, (fill, state, cls.__qualname__, token), None, None, _fill_class


def _expected_class(token: str) -> type:
    if token in _expected:
        return _expected[token]
    return next(cls for cls, its_token in list(_arrived.items()) if its_token == token)


def _fill_class(cls: type, parts: tuple[Any, Any, str, str | None]) -> None:
    if cls in _native:  # Its methods would be replaced by copies, cut off from their globals.
        return
    fill, state, cls.__qualname__, token = parts
    fill(cls, (initializer.without_kept(cls, state[0]), state[1]))
    _arrived[cls] = token or _arrived.get(cls)
    publish(cls)
