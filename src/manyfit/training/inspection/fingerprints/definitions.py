"""Digests of functions and classes: their code, and the values of the variables that it uses."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from manyfit.serialization.definitions import is_filled, names_in
from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.training.inspection.fingerprints.arrays import digest
from manyfit.training.inspection.fingerprints.bytecode import (
    code_digest,
    imported_modules,
    texts_in,
)
from manyfit.training.inspection.fingerprints.reading import read_by
from manyfit.training.inspection.fingerprints.uses import is_guard, is_incidental

#: What Python and its libraries note in a class.
_CLASS_NOTES = (
    "_abc_impl",
    "_is_protocol",
    "_member_map_",
    "_value2member_map_",
    "_field_defaults",
)
#: Only a variable of these types is taken for a guard.
_SIMPLE = (int, float, str, PurePath, list, tuple, set, type(None))


@dataclass
class CodeFindings:
    """What has been met in functions and classes, beside their digests."""

    #: The digests of the variables that functions use, by name.
    variables: dict[str, str] = field(default_factory=dict)
    #: The digests of the variables that only decide whether code raises or exits, by name.
    #: No function's digest depends on them.
    guards: dict[str, str] = field(default_factory=dict)
    users_code: set[CodeType] = field(default_factory=set)
    library_classes: set[type] = field(default_factory=set)


@dataclass(frozen=True)
class DefinitionDigester:
    """Digests functions and classes for a `Fingerprinter`."""

    #: Returns the digest of any value, such as that of a global.
    of_value: Callable[[Any], str]
    #: Is told each text that stands in the user's code.
    note_text: Callable[[str], None]
    findings: CodeFindings
    #: True to count the whole of each variable, however the code uses it.
    is_exact: bool

    def of_function(self, function: FunctionType) -> str:
        """Digest a user's function by its code and variables, and a library's by its name."""
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells if is_filled(cell)}
        if is_library_module(function.__globals__.get("__name__")):
            wrapped = vars(function).get("__wrapped__")
            if wrapped is None:  # A wrapper has the name of what it wraps, perhaps a script's.
                return digest(name_of(function), self.of_value(closure))
            return self.of_value(wrapped)
        self.findings.users_code.add(code)
        used = {**self._of_variables(code, closure), **self.of_globals(code, function.__globals__)}
        defaults = self.of_value(function.__defaults__), self.of_value(function.__kwdefaults__)
        return digest(code_digest(code), defaults, used)

    def of_globals(self, code: CodeType, namespace: dict[str, Any]) -> dict[str, str]:
        """Return the digests of the globals and the imported modules that code uses, by name."""
        names = (name for name in names_in(code)[0] if name not in ("__name__", "__file__"))
        for text in texts_in(code):
            self.note_text(text)
        imported = imported_modules(code)
        self.findings.variables.update(imported)
        values = {name: namespace[name] for name in names if name in namespace}
        return imported | self._of_variables(code, values)

    def _of_variables(
        self, code: CodeType, values: dict[str, Any], within: tuple[Any, ...] = ()
    ) -> dict[str, str]:
        """Digest each of these variables as far as the code uses it.

        `within` has the user's modules through which the code reaches them, as in `config.RATE`.
        """
        found, is_lenient = {}, not (self.is_exact or within)
        for name, value in sorted(values.items()):
            if is_lenient and is_incidental(code, name, value):
                continue
            if is_lenient and isinstance(value, _SIMPLE) and is_guard(code, name):
                self.findings.guards[name] = self.of_value(value)
                continue
            if isinstance(value, ModuleType) and not is_library_module(value.__name__):
                mentioned = names_in(code)[1] & vars(value).keys() if value not in within else ()
                inside = {attribute: vars(value)[attribute] for attribute in mentioned}
                found[name] = digest(self._of_variables(code, inside, (*within, value)))
                continue
            found[name] = self.of_value(read_by(code, name, value) if is_lenient else value)
            if not isinstance(value, ModuleType):
                self.findings.variables.setdefault(name, found[name])
        return found

    def of_class(self, cls: type) -> str:
        """Digest a user's class by its bases and members, and a library's by its name."""
        if is_library_module(cls.__module__):
            self.findings.library_classes.add(cls)
            return name_of(cls)
        members = {
            name: value
            for name, value in vars(cls).items()
            if name not in _CLASS_NOTES
            and (isinstance(value, FunctionType) or not name.startswith("__"))
            and not (name.startswith("__annotate") or hasattr(value, "__objclass__"))
        }
        if issubclass(cls, enum.Enum):
            members |= {name: member.value for name, member in cls.__members__.items()}
        return digest(cls.__name__, self.of_value(cls.__bases__), self.of_value(members))


def is_library_module(module: str | None) -> bool:
    return origin_of(module) is ModuleOrigin.LIBRARY


def name_of(definition: Any) -> str:
    """Return the name of a function or a class, with its module if that is a library's."""
    name = getattr(definition, "__qualname__", None) or definition.__name__
    module = getattr(definition, "__module__", None)
    if str(module).startswith("manyfit."):  # A run has to outlast a move inside this package.
        module = "manyfit"
    return f"{module}.{name}" if is_library_module(module) else str(name)
