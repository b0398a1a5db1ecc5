"""`Inheritance`: taken in the caller at each submission, applied in the worker before the task."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

from manyfit.serialization import initializer, notices, registered
from manyfit.serialization.import_hooks import observe_imports, pinned_sources
from manyfit.serialization.inheritance import (
    assignments,
    diagnostics,
    environment,
    frameworks,
    keras_settings,
    module_versions,
    plug_ins,
    reset,
    seeds,
    standard,
)
from manyfit.serialization.inheritance.assignments import Assigned, Target
from manyfit.serialization.inheritance.plug_ins import PlugIn
from manyfit.serialization.inheritance.settings import Values
from manyfit.serialization.module_origin import current_directory
from manyfit.serialization.pickler import digest

_LIBRARIES = (*standard.LIBRARIES, *frameworks.LIBRARIES, *keras_settings.REGISTRIES)

_captured: Inheritance | None = None
_applied: Inheritance | None = None
_initializers_directory: str | None = None


@dataclass(frozen=True, repr=False)  # No repr: the environment may hold secrets.
class Inheritance:
    """What a fork would have inherited. Plain data, and equal while nothing has changed."""

    directory: str | None
    variables: dict[str, str]
    imports: module_versions.Imports
    settings: list[Values]
    assignments: dict[Target, Assigned]
    generators: dict[str, object]
    plug_ins: frozenset[PlugIn]
    #: Only for a worker of `fit`, which has to train the model that the caller would.
    sources: module_versions.ModuleTexts | None = None

    @classmethod
    def capture(cls) -> Inheritance:
        global _captured
        imports = module_versions.capture()
        now = cls(
            current_directory(),
            environment.capture(),
            imports,
            [library.capture() if library.module in sys.modules else {} for library in _LIBRARIES],
            assignments.capture(imports.versions),
            seeds.capture(),
            plug_ins.capture(imports.versions),
        )
        earlier = _captured
        if earlier is not None and now == earlier:
            return earlier  # The same object compares at once.
        _captured = now
        return now

    @classmethod
    def for_training(cls) -> Inheritance:
        """Capture the text of the user's modules too, and make a missing value an error."""
        return replace(cls.capture(), sources=module_versions.texts())

    def environment(self) -> dict[str, str]:
        """Return the environment to start a worker with."""
        return dict(self.variables)

    @property
    def search_path(self) -> list[str]:
        return cast("list[str]", self.settings[0]["path"])

    def relocated(
        self, directory: str | None, variables: dict[str, str], search_path: list[str]
    ) -> Inheritance:
        """Return a copy for a worker on another host."""
        settings = [{**self.settings[0], "path": search_path}, *self.settings[1:]]
        return replace(self, directory=directory, variables=variables, settings=settings)

    def needs_new_worker(self, previous: Inheritance) -> bool:
        """Return whether a worker that last applied `previous` is unable to apply this one."""
        return self is not previous and (
            environment.needs_restart(previous.variables, self.variables)
            or self.imports.outdate(previous.imports)
            or bool(self.sources and self.sources.are_edited and not previous.sources)
        )

    def apply(self) -> None:
        """Make this worker like its caller, but for what the pool's initializer has set."""
        global _applied
        if initializer.settle(digest):
            _keep_initializers_changes()
        reset.before_task()
        directory = _initializers_directory or self.directory
        if directory is not None and directory != current_directory():
            os.chdir(directory)
        if self is _applied:
            return
        previous, _applied = _applied, self
        notices.set_strict(self.sources is not None)
        pinned_sources.clear()
        pinned_sources.update(self.sources.texts if self.sources else {})
        if previous is None:  # The worker was started with this environment.
            seeds.before_initializer()
            observe_imports(_importing)
        else:
            environment.apply(previous.variables, self.variables)
        registered.callers_modules.update(self.imports.packages, self.imports.versions)
        for library, values in zip(_LIBRARIES, self.settings, strict=True):
            library.inherit(values)
        assignments.inherit(self.assignments)
        seeds.inherit(self.generators)
        plug_ins.inherit(self.plug_ins)


def _keep_initializers_changes() -> None:
    global _initializers_directory
    for library in (*standard.LIBRARIES, *frameworks.LIBRARIES):
        library.keep_changes()
    seeds.keep_changes()
    reset.keep_changes()
    if _applied is not None and current_directory() != _applied.directory:
        _initializers_directory = current_directory()


@contextlib.contextmanager
def _importing(name: str) -> Iterator[None]:
    """Decide, around a module's import, whether the settings that it changes are to stay.

    Under a fork, a module is imported only once. If the caller has imported it, the caller's
    settings already include its changes and whatever came after, so they are put back. If not, the
    changes have to outlast the task.
    """
    assert _applied is not None
    imports = _applied.imports
    if "." in name and name not in imports.versions and name.partition(".")[0] in imports.packages:
        yield  # A library's lazy part.
        return
    is_users = name in imports.versions
    libraries = (*frameworks.LIBRARIES, *(standard.LIBRARIES if is_users else ()))
    before = [library.capture() for library in libraries]
    handlers = diagnostics.handlers_now() if is_users else None
    with seeds.undisturbed() if is_users else contextlib.nullcontext():
        yield
    for library, values in zip(libraries, before, strict=True):
        if imports.include(name):
            library.undo_changes(values)
        else:
            library.keep_changes(values)
    if handlers is not None:
        diagnostics.drop_handlers_since(handlers)
