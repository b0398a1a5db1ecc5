"""Finds the tensors that a model's call leaves in Python objects.

The search covers the attributes of the user's layers, the variables that those layers'
functions name, and the dicts, lists and plain objects that either holds.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn

from manyfit.training.compat.keras_api import is_keras_own, keras
from manyfit.training.spec import nest

#: The objects of these packages are not searched.
_LIBRARIES = {"keras", "tf_keras", "tensorflow", "tensorflow_probability", "torch", "manyfit"}
#: Larger or deeper containers hold data, and would be slow to search in each step.
_MOST_ITEMS, _MOST_LEVELS = 256, 5


class Location(NamedTuple):
    """An entry of a dict, an item of a list, or a closure's variable, with its present value."""

    #: The id of the layer that it was reached from, and the way there, as the user would write it.
    path: tuple[int, str]
    container: Any
    key: Any
    value: Any

    def put(self, value: Any) -> None:
        if isinstance(self.container, types.CellType):
            self.container.cell_contents = value
        elif not isinstance(self.container, list):
            self.container[self.key] = value
        elif (index := self._index()) is not None:
            self.container[index] = value

    def remove_from_list(self) -> None:
        if isinstance(self.container, list) and (index := self._index()) is not None:
            del self.container[index]

    def _index(self) -> int | None:
        return next((n for n, item in enumerate(self.container) if item is self.value), None)


class TensorFinder:
    """Knows where to look for tensors in the Python objects around a model."""

    def __init__(self, is_tensor: Callable[[Any], bool]) -> None:
        self.is_tensor = is_tensor
        blanks = keras.layers.Layer(name="blank"), keras.Model(name="blank")
        #: The attributes in which Keras and its backend keep their own records.
        self.internal = {name for blank in blanks for name in vars(blank)}
        self.internal |= {"_obj_reference_counts_dict", "_self_tracked_trackables"}
        self._scopes: dict[Any, list[tuple[str, Any, Collection[str]]]] = {}

    def scopes_of(self, code: Any) -> list[tuple[str, Any, Collection[str]]]:
        """List the closure cells and the globals that a class's or a function's code names."""
        if code not in self._scopes:
            self._scopes[code] = list(_scopes(code, set()))
        return self._scopes[code]

    def holds_tensors(self, value: Any, levels: int = 3) -> bool:
        """Tell whether a value is a tensor, or an object such as a distribution that has one."""
        if self.is_tensor(value):
            return True
        if not levels or not _is_record(value):
            return False
        inside = nest.leaves(list(vars(value).values()))
        return any(self.holds_tensors(each, levels - 1) for each in inside)


class AttributeState:
    """A record of what the objects around a model hold at one moment."""

    def __init__(self, finder: TensorFinder, layers: list[Any]) -> None:
        self._finder = finder
        self._locations: list[Location] = []
        #: By id: each container, a copy of its entries, and whether it belongs to a layer.
        self._copies: dict[int, tuple[Any, Any, bool]] = {}
        own = [layer for layer in layers if not is_keras_own(type(layer))]
        for layer in own:
            self._visit(layer, (id(layer), getattr(layer, "name", type(layer).__name__)), 0, True)
        for layer in layers:
            given = [getattr(layer, name, None) for name in ("function", "activation")]
            for code in [type(layer), *filter(_is_users_function, given)]:
                for name, scope, keys in finder.scopes_of(code):
                    self._visit_entries(scope, keys, (0, name), "{}{}", 0, False)

    def new_since(self, earlier: AttributeState) -> dict[tuple[Any, ...], Location]:
        """Find the locations that have new tensors, by a key that all runs share."""
        known = {
            id(leaf) for location in earlier._locations for leaf in nest.leaves(location.value)
        }
        found: dict[tuple[Any, ...], Location] = {}
        locations = {
            (id(location.container), location.key, id(location.value)): location
            for location in self._locations
        }
        for location in locations.values():  # Several functions may lead to one location.
            new = (leaf for leaf in nest.leaves(location.value) if id(leaf) not in known)
            if any(map(self._finder.holds_tensors, new)):
                found[location.path, sum(path == location.path for path, _ in found)] = location
        return found

    def restore(self) -> None:
        """Put back what has changed.

        In globals only tensors are put back, since other threads may be using the rest.
        """
        for container, before, is_of_a_layer in self._copies.values():
            if isinstance(container, list):
                is_same = list(map(id, container)) == list(map(id, before))
                if not is_same and (is_of_a_layer or self._has_tensors([*before, *container])):
                    container[:] = before
                continue
            for key, value in self._entries(container).items():
                is_same = key in before and value is before[key]
                if is_same or not (is_of_a_layer or self._has_tensors(value)):
                    continue
                if key in before:
                    Location((0, ""), container, key, value).put(before[key])
                elif not isinstance(container, types.CellType):
                    del container[key]
            if isinstance(container, dict):
                for key in before.keys() - container.keys():
                    container[key] = before[key]

    def _has_tensors(self, value: Any) -> bool:
        return any(map(self._finder.holds_tensors, nest.leaves(value)))

    def _entries(self, container: Any) -> dict[Any, Any]:
        if isinstance(container, types.CellType):
            with contextlib.suppress(ValueError):  # The cell is empty.
                return {"": container.cell_contents}
            return {}
        return dict(container)

    def _visit(self, value: Any, path: tuple[int, str], level: int, is_of_a_layer: bool) -> bool:
        """Search a container or an object of the user's. Return False for any other value."""
        if isinstance(value, list):
            if id(value) not in self._copies:
                self._copies[id(value)] = value, list(value), is_of_a_layer
                for item in list(value)[-_MOST_ITEMS:]:
                    inner = path[0], f"{path[1]}[...]"
                    if _is_users_object(item):
                        self._visit(item, inner, level + 1, is_of_a_layer)
                    elif not isinstance(item, int | float | str):
                        self._locations.append(Location(inner, value, None, item))
        elif isinstance(value, dict):
            if len(value) <= _MOST_ITEMS and id(value) not in self._copies:
                self._visit_entries(value, list(value), path, "{}[{!r}]", level, is_of_a_layer)
        elif not _is_users_object(value):
            return False
        elif id(vars(value)) not in self._copies:
            is_layer = isinstance(value, keras.layers.Layer) or "_modules" in vars(value)
            internal = self._finder.internal if is_layer else ()
            keys = [k for k in vars(value) if k not in internal and not k.startswith("_self_")]
            self._visit_entries(vars(value), keys, path, "{}.{}", level, is_of_a_layer)
        return True

    def _visit_entries(
        self,
        container: Any,
        keys: Collection[Any],
        path: tuple[int, str],
        spelling: str,
        level: int,
        is_of_a_layer: bool,
    ) -> None:
        if level > _MOST_LEVELS:
            return
        entries = self._entries(container)
        self._copies.setdefault(id(container), (container, entries, is_of_a_layer))
        for key in keys:
            value = entries.get(key)
            if not isinstance(value, int | float | str | None):
                inner = path[0], spelling.format(path[1], key)
                if not self._visit(value, inner, level + 1, is_of_a_layer):
                    self._locations.append(Location(inner, container, key, value))


class UnusableValue(ValueError, AttributeError):
    """The error for a use of an `Unusable`. As an `AttributeError`, it lets `hasattr` pass."""


class Unusable:
    """Stands for a tensor that cannot be joined, and raises if anything uses it."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __repr__(self) -> str:
        return f"<{self._reason}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else UnusableValue(self._reason)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(self._reason)

    @classmethod
    def __torch_function__(
        cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        next(each for each in nest.leaves([args, kwargs]) if isinstance(each, cls))._refuse()

    __array__ = __tf_tensor__ = __bool__ = __float__ = __int__ = __getitem__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __neg__ = __abs__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse


def _is_record(value: Any) -> bool:
    """Tell whether a value is an object with attributes, and no layer, variable or code."""
    is_code = callable(value) or isinstance(value, types.ModuleType)
    return not is_code and hasattr(value, "__dict__") and not hasattr(type(value), "assign")


@functools.lru_cache(maxsize=1024)
def _is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def _is_users_object(value: Any) -> bool:
    is_users = _is_users_module(str(type(value).__module__)) and not isinstance(value, type | tuple)
    return (is_users or isinstance(value, types.SimpleNamespace)) and hasattr(value, "__dict__")


def _is_users_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and _is_users_module(str(value.__module__))


def _scopes(code: Any, seen: set[Any]) -> Iterator[tuple[str, Any, Collection[str]]]:
    """Yield a name, a cell or a dict of globals, and its keys; also for the functions called."""
    if isinstance(code, type):
        kinds = (kind for kind in code.__mro__ if _is_users_module(str(kind.__module__)))
        reached = [member for kind in kinds for member in vars(kind).values()]
    else:
        names = sorted(_global_names(code.__code__))
        yield "", code.__globals__, names
        reached = [code.__globals__.get(name) for name in names]
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            yield name, cell, [""]
            with contextlib.suppress(ValueError):
                reached.append(cell.cell_contents)
    for function in filter(_is_users_function, reached):
        if function not in seen:
            seen.add(function)
            yield from _scopes(function, seen)


def _global_names(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_global_names, inner))
