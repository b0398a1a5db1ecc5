"""Finds the places where the user's code can keep state, so that it can be read and written.

The places are the globals, closure variables and attributes that the code can reach, and the
containers, arrays and variables in them. Snapshots store the paths that lead to them.
"""

from __future__ import annotations

import copy
import dis
import functools
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Container, Iterable, Mapping, MutableMapping
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from manyfit.serialization.definitions import is_filled, names_in
from manyfit.serialization.module_origin import ModuleOrigin, origin_of, package_of
from manyfit.training.inspection.fingerprints import keras_objects, state_digest
from manyfit.training.inspection.fingerprints.bytecode import texts_in
from manyfit.training.inspection.fingerprints.libraries import is_outside
from manyfit.training.inspection.fingerprints.uses import is_incidental
from manyfit.training.spec.conversion import as_array
from manyfit.training.spec.kinds import is_a

#: The way to a place from where the search began. It is the same in every process.
Path = tuple[str, ...]
#: A place's values by key. One that holds a single value has it under None.
Values = dict[Any, Any]

#: The value, in `Values`, of a key that a place lacks.
ABSENT: Any = type("Absent", (), {})()
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

#: Larger containers and arrays are data, which is too slow to copy again and again.
_MOST_ITEMS, _MOST_BYTES = 256, 1 << 16
_SCALARS = (Number, str, bytes, PurePath, np.generic, type(None))
_DEFINITIONS = (type, FunctionType, BuiltinFunctionType)
#: Code that names one of these may reach any attribute of a module.
_DYNAMIC = frozenset({"getattr", "setattr", "vars", "globals", "__dict__"})
#: Keras changes these attributes as it trains or builds.
_OF_KERAS = {*keras_objects.KERAS_ATTRIBUTES, "model", "params"}
#: The private attributes in which Keras keeps what a user may set.
_SETTINGS_OF_KERAS = ("_trainable", "_fn", "_fn_kwargs", "_function", "_learning_rate")
#: The objects of libraries that only hold the user's.
_HOLDERS = {
    "tensorflow": ("DatasetV2", "StructuredFunctionWrapper", "_GeneratorState"),
    "torch": ("Dataset", "DataLoader"),
}


class Place:
    """The attributes of a class or a closure's cell. Subclasses are the other kinds of place."""

    def __init__(self, owner: Any, keys: Iterable[Any] | None = None) -> None:
        self.owner = owner
        #: The owner's keys that belong to this place, or None if all do.
        self.keys = None if keys is None else set(keys)

    def read(self) -> Values:
        values = {key: getattr(self.owner, key, ABSENT) for key in self.keys or ()}
        return {key: value for key, value in values.items() if value is not ABSENT}

    def write(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            delattr(self.owner, key)
        else:
            setattr(self.owner, key, value)

    def differences(self, before: Values, now: Values) -> Values:
        """Return the values of `now` that `before` lacks, and `ABSENT` for those that went."""
        if _are_the_very_same(before, now):
            return {}
        pairs = ((key, now.get(key, ABSENT)) for key in {**before, **now})
        return {k: new for k, new in pairs if not self._is_same(before.get(k, ABSENT), new)}

    def _is_same(self, old: Any, new: Any) -> bool:
        is_comparable = type(old) is type(new) and is_scalar(old)
        return old is new or (is_comparable and repr(old) == repr(new))  # NaN is not equal to NaN.


class Entries(Place):
    """A dict, a module's globals or an object's attributes."""

    def read(self) -> Values:
        if self.keys is None:
            return dict(self.owner)
        return {key: self.owner[key] for key in self.keys if key in self.owner}

    def write(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.owner[key]
        else:
            self.owner[key] = value


class Settings(Place):
    """The attributes of a layer or another object of Keras's, without Keras's own bookkeeping."""

    def __init__(self, owner: Any, mentioned: Container[str]) -> None:
        super().__init__(owner)
        #: A private attribute counts if the user's code names it.
        self._mentioned = mentioned

    def read(self) -> Values:
        return {name: value for name, value in vars(self.owner).items() if self._counts(name)}

    def _counts(self, name: str) -> bool:
        if name.startswith("_"):
            return name in _SETTINGS_OF_KERAS or (name in self._mentioned and name != "_model")
        return name not in _OF_KERAS

    def write(self, key: Any, value: Any) -> None:
        is_property = key == "_trainable" and hasattr(type(self.owner), "trainable")
        super().write("trainable" if is_property else key, value)


class MutableValue(Place):
    """A list, a set, an array, a variable or a random generator, which is changed in place."""

    def read(self) -> Values:
        owner = self.owner
        if isinstance(owner, list | set | deque):
            return {None: list(owner)}
        if isinstance(owner, GENERATORS):
            return {None: copy.deepcopy(owner)}
        return {None: np.array(owner.numpy() if is_variable(owner) else as_array(owner))}

    def write(self, key: Any, value: Any) -> None:
        owner = self.owner
        if isinstance(owner, list | set | deque):
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(value)
        elif isinstance(owner, np.random.Generator):
            owner.bit_generator.state = value.bit_generator.state
        elif isinstance(owner, np.random.RandomState):
            owner.set_state(value.get_state())
        elif isinstance(owner, random.Random):
            owner.setstate(value.getstate())
        elif isinstance(owner, np.ndarray):
            owner[...] = value
        elif is_variable(owner):
            owner.assign(value)
        else:
            owner.data.copy_(owner.new_tensor(value))

    def _is_same(self, old: Any, new: Any) -> bool:
        if isinstance(new, list):
            return len(old) == len(new) and all(map(super()._is_same, old, new))
        return pickle.dumps(old) == pickle.dumps(new)


class Opaque(Place):
    """Data, or an object of a library, in which a change can be seen but not repeated."""

    def read(self) -> Values:
        return {None: state_digest(self.owner)}


def _are_the_very_same(before: Values, now: Values) -> bool:
    """Tell this without a loop in Python, since it is asked whenever two trials take turns."""
    olds, news = [*before, *before.values()], [*now, *now.values()]
    return len(olds) == len(news) and all(map(operator.is_, olds, news))


def is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS)


def is_variable(value: Any) -> bool:
    return keras_objects.is_variable(value) or is_a(value, "tensorflow", "Variable")


class StateFinder:
    """Searches from one object after another, and reports each place only once.

    Args:
        tracked: Variables whose values are taken care of elsewhere.
        enters_keras: Whether to look inside layers, and not only at their code.
        with_logs: Whether a list counts that the code only adds to.
    """

    def __init__(
        self, tracked: Iterable[Any] = (), *, enters_keras: bool = True, with_logs: bool = False
    ) -> None:
        self._tracked, self._enters_keras = set(map(id, tracked)), enters_keras
        self._with_logs = with_logs
        #: The libraries of all that the searches have met, and that its code imports.
        self.libraries: set[str] = set()
        #: By id, all that the searches have met.
        self.met: dict[int, Any] = {}
        #: The names and the texts in the code that the searches have met.
        self.names: set[str] = set()
        self._claimed: set[tuple[int, str]] = set()

    def find(self, label: str, root: Any) -> dict[Path, Place]:
        """Return the places that `root` reaches and no earlier search has, by their paths."""
        self._found: dict[Path, Place] = {}
        self._waiting: deque[tuple[Path, Any]] = deque([((label,), root)])
        self._label, self._modules = label, dict[str, ModuleType]()
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            for module in self._modules.values():  # Now that it is known which names are used.
                names = vars(module) if self.names & _DYNAMIC else ()
                self._claim(vars(module), {*self.names, *names})
        return self._found

    def _visit(self, path: Path, value: Any) -> None:
        if isinstance(value, ModuleType):
            self._note_origin(name := vars(value).get("__name__", ""))
            if _is_users(name):
                self._modules[name] = value
        elif not (is_scalar(value) or id(value) in self.met):
            is_defined = isinstance(value, _DEFINITIONS) and value.__module__
            self._note_origin((value if is_defined else type(value)).__module__)
            if not is_outside(value):
                self.met[id(value)] = value
                self._follow(path, self._inside(path, value))

    def _note_origin(self, module: str) -> None:
        if not _is_users(module):
            self.libraries.add(str(module).partition(".")[0])

    def _follow(self, path: Path, parts: Mapping[Any, Any]) -> None:
        self._waiting += (((*path, _path_part(n, key)), parts[key]) for n, key in enumerate(parts))

    def _add(self, path: Path, place: Place) -> Values:
        self._found[path] = place
        return {} if isinstance(place, MutableValue | Opaque) else place.read()

    def _inside(self, path: Path, value: Any) -> Mapping[Any, Any]:
        """Note the place that `value` is, if it is one, and return its parts."""
        if isinstance(value, FunctionType):
            return self._in_function(path, value)
        if isinstance(value, type):
            return self._in_class(path, value)
        if isinstance(value, MethodType):
            return {"": value.__func__, "self": value.__self__}
        if isinstance(value, functools.partial):
            return {"": value.func, **dict(enumerate(value.args)), **value.keywords}
        if isinstance(value, property):
            return {"": value.fget, "setter": value.fset}
        if isinstance(value, GeneratorType) and value.gi_frame:
            self._in_code(value.gi_code, value.gi_frame.f_globals)
            return dict(value.gi_frame.f_locals)
        if isinstance(value, MutableMapping | list | set | deque | tuple | frozenset):
            return self._in_container(path, value)
        return self._in_object(path, value)

    def _in_container(self, path: Path, container: Any) -> Mapping[Any, Any]:
        if len(container) > _MOST_ITEMS:
            return self._add(path, Opaque(container))
        if isinstance(container, MutableMapping):
            return self._add(path, Entries(container))
        if not isinstance(container, tuple | frozenset):
            self._add(path, MutableValue(container))
        return {} if isinstance(container, set | frozenset) else dict(enumerate(container))

    def _in_object(self, path: Path, value: Any) -> Mapping[Any, Any]:
        kind, package = type(value), package_of(type(value))
        if is_variable(value):
            if id(value) not in self._tracked and self._enters_keras:
                self._add((*path, "value"), MutableValue(value))
            return self._add(path, Settings(value, self.names)) if self._enters_keras else {}
        if isinstance(value, np.ndarray) or is_a(value, "torch", "Tensor"):
            is_writable = not isinstance(value, np.ndarray) or value.flags.writeable
            if is_writable and id(value) not in self._tracked:
                is_small = value.nbytes <= _MOST_BYTES and value.dtype != object
                is_real = not getattr(value, "is_meta", False)
                self._add(path, (MutableValue if is_small and is_real else Opaque)(value))
            return {}
        if isinstance(value, GENERATORS):
            return self._add(path, MutableValue(value))
        if keras_objects.is_configured(value) or is_a(value, "keras", "Callback"):
            return {"class": kind, **self._in_keras_object(path, value)}
        if _is_users(kind.__module__) or package in ("types", "argparse"):
            own = self._add(path, Entries(vars(value))) if hasattr(value, "__dict__") else {}
            return {"class": kind, **own}
        if is_a(value, package, *_HOLDERS.get(package, ())):
            return dict(vars(value))
        if callable(value):  # Such as `lru_cache`, `jax.jit`, `tf.function` or `staticmethod`.
            return {"": getattr(value, "__wrapped__", None) or getattr(value, "__func__", None)}
        if package not in ("jax", "jaxlib", "tensorflow", "keras", "tf_keras", "manyfit"):
            self._add(path, Opaque(value))
        return {}

    def _in_keras_object(self, path: Path, value: Any) -> Mapping[Any, Any]:
        place = Settings(value, self.names)
        if is_a(value, "keras", "Callback"):  # Its own attributes are in its state already.
            return {k: v for k, v in vars(value).items() if k not in ("model", "_model", "params")}
        if not self._enters_keras:
            return {name: each for name, each in place.read().items() if callable(each)}
        layers = []
        if hasattr(value, "_flatten_layers"):
            layers = list(value._flatten_layers(include_self=False, recursive=False))
        compiled = getattr(getattr(value, "_compile_config", None), "config", {})
        parts = {f"layer {n}": each for n, each in enumerate(filter(_is_not_input, layers))}
        return {
            **parts,
            **self._add(path, place),
            **{f"compiled {k}": compiled[k] for k in compiled},
        }

    def _in_function(self, path: Path, function: FunctionType) -> Mapping[Any, Any]:
        code, is_users = function.__code__, _is_users(function.__globals__.get("__name__"))
        parts = {"": vars(function).get("__wrapped__")}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if not is_filled(cell) or id(cell) in self.met:
                continue
            value = cell.cell_contents
            if self._is_a_log(code, name, value):
                continue
            self.met[id(cell)] = cell
            if is_users:
                self._add((*path, name, "cell"), Place(cell, ["cell_contents"]))
            if is_users or callable(value) or package_of(type(value)) in _HOLDERS:
                parts[name] = value
        if not is_users:
            return parts
        self._in_code(code, function.__globals__)
        attributes = self._add((*path, "attributes"), Entries(vars(function)))
        defaults = {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
        return {**attributes, **defaults, **parts}

    def _in_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Note the names in code, and add the globals and the modules that it uses."""
        used, named = names_in(code)
        self.names |= {*named, *texts_in(code)}
        self._claim(namespace, (n for n in used if not self._is_a_log(code, n, namespace.get(n))))
        self.libraries |= {
            n for n in _imported_by(code) if n not in sys.modules or not _is_users(n)
        }
        package = namespace.get("__package__")
        for name in sorted(named):  # The modules that the code imports itself.
            for module in name, f"{package}.{name}":
                if module in sys.modules and origin_of(module) is ModuleOrigin.USER:
                    self._modules[module] = sys.modules[module]

    def _claim(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        """Add these globals to the place that this search has for their module."""
        path: Path = self._label, str(namespace.get("__name__"))
        while path in self._found and self._found[path].owner is not namespace:
            path = *path, "again"
        place = self._found.setdefault(path, Entries(namespace, ()))
        assert place.keys is not None
        for name in sorted(names):
            if not name.startswith("__") and (id(namespace), name) not in self._claimed:
                self._claimed.add((id(namespace), name))
                if not isinstance(namespace.get(name), ModuleType):
                    place.keys.add(name)
                self._follow(path, {name: namespace.get(name)})

    def _in_class(self, path: Path, cls: type) -> Mapping[Any, Any]:
        if not _is_users(cls.__module__):
            return {}
        members = {
            name: value
            for name, value in vars(cls).items()
            if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        self._add(path, Place(cls, (n for n in members if not hasattr(members[n], "__get__"))))
        return {**members, "bases": cls.__bases__}

    def _is_a_log(self, code: CodeType, name: str, value: Any) -> bool:
        """Tell whether a variable is a list that the code only adds to, and so is no state."""
        is_a_list = isinstance(value, list | set | deque)
        return is_a_list and not self._with_logs and is_incidental(code, name, value)


def _is_users(module: str | None) -> bool:
    return origin_of(module) is not ModuleOrigin.LIBRARY


@functools.lru_cache(maxsize=1024)
def _imported_by(code: CodeType) -> frozenset[str]:
    imports = (op.argval for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME")
    inner = (_imported_by(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(name.partition(".")[0] for name in imports if name).union(*inner)


def _is_not_input(layer: Any) -> bool:
    """Tell whether a layer counts. A `Sequential` adds its input late, which shifts the others."""
    return not is_a(layer, "keras", "InputLayer")


def _path_part(position: int, key: Any) -> str:
    return str(key) if is_scalar(key) else f"item {position}"
