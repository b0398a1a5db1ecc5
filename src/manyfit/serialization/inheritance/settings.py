"""Settings: state of a library that is read in the caller and written in the worker.

A worker imports nothing for the sake of a setting. It writes it when the library is imported.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from manyfit.serialization.import_hooks import imported, when_imported
from manyfit.serialization.notices import note_missing

Values = Mapping[str, object]


@dataclass(frozen=True)
class Setting:
    name: str
    #: Takes the module. The value must be plain data, and cheap to get: it is read for each task.
    #: An `AttributeError` or `KeyError` says that the library has no such setting.
    read: Callable[[Any], object]
    #: Takes the module and a value. `None` if a worker can only warn that it lacks the setting.
    write: Callable[[Any, Any], object] | None


class Library:
    """The settings of one module."""

    def __init__(self, module: str, *settings: Setting) -> None:
        self.module = module
        self._settings = {setting.name: setting for setting in settings}
        # In a worker, from the weakest to the strongest: what the import left, what the caller
        # has, and what the initializer or a module that only this worker imports has set.
        self._defaults: Values | None = None
        self._callers: Values | None = None
        self._own: dict[str, object] = {}
        #: The values just after the import, once the caller's had been written.
        self._inherited: Values = {}

    def capture(self) -> Values:
        """Return the values in this process, or none if it has not imported the module."""
        module = imported(self.module)
        return {} if module is None else self.read(module)

    def inherit(self, values: Values) -> None:
        """Take the caller's values, now or when the module is imported."""
        earlier, self._callers = self._callers, values
        if earlier is None:
            when_imported(self.module, self._on_import)
        elif values != earlier:
            self._put({n: v for n, v in self._wanted().items() if values.get(n) != earlier.get(n)})

    def restore(self) -> set[str]:
        """Go back to the values that a task starts with, and return the names of those written."""
        return self._put(self._wanted())

    def keep_changes(self, since: Values | None = None) -> None:
        """From now on, let tasks start with what has changed."""
        before = since or self._inherited
        self._own.update({n: v for n, v in self.capture().items() if v != before.get(n, v)})

    def undo_changes(self, since: Values) -> None:
        """Put back the settings that have changed, if the caller has sent a value for them."""
        self._put(
            {n: v for n, v in (since or self._inherited).items() if n in (self._callers or ())}
        )

    def read(self, module: Any) -> Values:
        values = {}
        for name, setting in self._settings.items():
            try:  # noqa: SIM105  Faster than `suppress`, and this runs for each task.
                values[name] = setting.read(module)
            except (AttributeError, KeyError):
                pass
        return values

    def write(self, module: Any, name: str, value: object) -> None:
        write = self._settings[name].write
        if write is not None:
            write(module, value)
        elif value:  # Else it is a task that has set it, and the caller has nothing to pass on.
            raise RuntimeError("it is tied to the caller's process")

    def _wanted(self) -> Values:
        return {**(self._defaults or {}), **(self._callers or {}), **self._own}

    def _on_import(self, module: Any) -> None:
        self._defaults = self.read(module)
        self._put(self._wanted())
        self._inherited = self.read(module)

    def _put(self, values: Values) -> set[str]:
        if self._defaults is None:
            return set()
        module = sys.modules[self.module]
        wrong = [name for name, now in self.read(module).items() if now != values.get(name, now)]
        for name in wrong:
            try:
                self.write(module, name, values[name])
            except Exception as error:
                note_missing(f"{self.module} setting `{name}`", str(error))
        return set(wrong)


def attribute(path: str) -> Setting:
    """Return the setting that is the attribute at this dotted path from the module."""
    *parents, name = path.split(".")
    return Setting(
        path,
        lambda module: getattr(_follow(module, parents), name),
        lambda module, value: setattr(_follow(module, parents), name, value),
    )


def accessors(getter: str, setter: str) -> Setting:
    """Return the setting that the functions at these dotted paths get and set."""
    get, set_ = getter.split("."), setter.split(".")
    return Setting(
        setter,
        lambda module: _follow(module, get)(),
        lambda module, value: _follow(module, set_)(value),
    )


def _follow(found: Any, path: list[str]) -> Any:
    for name in path:
        found = getattr(found, name)
    return found
