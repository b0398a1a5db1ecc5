"""Hooks into imports: after that of a given module, and around each one that a task sets off.

They also let a worker of `fit` run the user's modules as the caller imported them.
"""

from __future__ import annotations

import contextlib
import importlib.util
import linecache
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

Observer = Callable[[str], contextlib.AbstractContextManager[object]]

_waiting: dict[str, list[Callable[[Any], object]]] = {}
_observer: Observer | None = None
_observing = False
#: By name, the text to run in place of a module's file. With None, importing it is an error.
pinned_sources: dict[str, bytes | None] = {}


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback(module)` now if `name` is imported, and else before its import returns."""
    module = sys.modules.get(name)
    if module is not None and name not in _waiting:
        callback(module)
    else:
        _waiting.setdefault(name, []).append(callback)
        _install()


def observe_imports(observer: Observer) -> None:
    """Run the main thread's outermost imports inside `observer(name)`."""
    global _observer
    _observer = observer
    _install()


def imported(name: str) -> Any:
    """Return the module if its import has finished, and else None."""
    module = sys.modules.get(name)
    busy = module is not None and getattr(vars(module).get("__spec__"), "_initializing", False)
    return None if busy else module


def _install() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _is_observed() -> bool:
    return not _observing and threading.current_thread() is threading.main_thread()


class _Finder:
    """Finds a module as the other finders would, and wraps its loader if it is hooked or pinned."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_hooked = name in _waiting or (_observer and _is_observed())
        if not is_hooked and name not in pinned_sources:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                is_source = type(spec.loader) is SourceFileLoader
                if is_source and name in pinned_sources:
                    spec.loader = _PinnedLoader(name, str(spec.origin))
                if is_hooked and spec.loader and (name in _waiting or is_source):
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _PinnedLoader(SourceFileLoader):
    """Runs the text that the caller imported, whatever the file holds by now."""

    def get_code(self, fullname: str) -> CodeType | None:
        text = pinned_sources.get(fullname, on_disk := self.get_data(self.path))
        if text == on_disk:
            return super().get_code(fullname)
        if text is None:
            raise ValueError(
                f"Workers lack the caller's version of `{fullname}`: {self.path} was edited after "
                f"the caller imported it. Call `importlib.reload({fullname})`, or start again."
            )
        # For tracebacks and AutoGraph. Without a time, the entry is not checked against the file.
        lines = importlib.util.decode_source(text).splitlines(keepends=True)
        linecache.cache[self.path] = (len(text), None, lines, self.path)
        return self.source_to_code(text, self.path)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        global _observing
        module.__loader__ = self._spec.loader = self._loader
        name = self._spec.name
        with contextlib.ExitStack() as stack:
            if _observer and _is_observed():
                _observing = True
                stack.callback(_stop_observing)
                stack.enter_context(_observer(name))
            self._loader.exec_module(module)
            for callback in _waiting.pop(name, ()):
                callback(sys.modules.get(name, module))


def _stop_observing() -> None:
    global _observing
    _observing = False


_FINDER = _Finder()
