"""The caller's logging set-up and warning filters, as plain data."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from manyfit.serialization.import_hooks import imported
from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.serialization.notices import note_missing

# Warnings

_filters: tuple[list[Any], list[Any]] = ([], [])


class _ByName(type):
    """The metaclass of stand-ins for a category of warning, whose module need not be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(_name(base) == _name(cls) for base in other.__mro__)


def _name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__name__


def read_filters(warnings: Any) -> list[Any]:
    global _filters
    if warnings.filters != _filters[0]:
        filters = list(warnings.filters)
        plain = [(a, text, _name(kind), module, line) for a, text, kind, module, line in filters]
        _filters = (filters, plain)
    return _filters[1]


def write_filters(warnings: Any, filters: list[Any]) -> None:
    warnings.resetwarnings()
    for action, text, (defined_in, name), module, line in filters:
        category = _ByName(name, (Warning,), {"__module__": defined_in})
        warnings.filters.append((action, text, category, module, line))


# Logging

#: In a worker, the loggers that were set up after the caller's, and the handlers added to them.
_loggers: set[str] = set()
_handlers: list[tuple[Any, Any]] = []
#: The handlers that the worker had already, and that stand for one of the caller's.
_reused: list[Any] = []
_NOWHERE = os.path.abspath(os.devnull)


def read_logging(logging: Any) -> tuple[int, list[Any]]:
    loggers = [
        (log.name, log.level, log.propagate, log.disabled, _describe_all(log))
        for log in (logging.root, *list(logging.root.manager.loggerDict.values()))
        if type(log) is not logging.PlaceHolder
        and (log.level or log.handlers or log.disabled or not log.propagate)
    ]
    return logging.root.manager.disable, loggers


def handlers_now() -> list[tuple[Any, Any]]:
    """Return each handler that the user may have added, with its logger."""
    if (logging := imported("logging")) is None:
        return []
    loggers = (logging.root, *list(logging.root.manager.loggerDict.values()))
    real = (log for log in loggers if type(log) is not logging.PlaceHolder and log.handlers)
    return [(log, handler) for log in real for handler in _users_handlers(log)]


def drop_handlers_since(earlier: list[tuple[Any, Any]]) -> None:
    """Remove the handlers that a module's import has added, and the caller has removed again."""
    for logger, handler in handlers_now():
        if (logger, handler) not in (*earlier, *_handlers) and handler not in _reused:
            logger.removeHandler(handler)


def _describe_all(logger: Any) -> list[Any]:
    return list(map(_describe, _users_handlers(logger))) if logger.handlers else []


def _users_handlers(logger: Any) -> list[Any]:
    # A library gives its own loggers their handlers when the worker imports it.
    package = logger.name.partition(".")[0]
    of_library = package in sys.modules and package != "__main__" and _is_library(package)
    return [h for h in logger.handlers if not of_library or hasattr(h, "baseFilename")]


@functools.cache
def _is_library(package: str) -> bool:
    return origin_of(package) is ModuleOrigin.LIBRARY


def _describe(handler: Any) -> tuple[Any, ...]:
    """Return a handler's target, level and format, as plain data."""
    kind, stream = type(handler).__name__, getattr(handler, "stream", None)
    if described := getattr(handler, "_inherited_as", None):
        return tuple(described)
    if hasattr(handler, "baseFilename"):
        target: tuple[Any, ...] = ("file", handler.baseFilename, handler.encoding)
        target = ("null",) if handler.baseFilename == _NOWHERE else target
    elif stream is not None and stream in (sys.stdout, sys.__stdout__):
        target = ("stdout",)
    elif kind == "RichHandler" or (stream is not None and stream in (sys.stderr, sys.__stderr__)):
        target = ("stderr",)
    else:
        # What a forked worker logs to pytest's handler never reaches the test either.
        is_null = kind.endswith("NullHandler") or kind == "LogCaptureHandler"
        target = ("null",) if is_null else ("missing", kind)
    formatter, layout = handler.formatter, None
    if formatter is not None and hasattr(formatter, "_style"):
        style = {"StrFormatStyle": "{", "StringTemplateStyle": "$"}
        layout = (
            formatter._fmt,
            formatter.datefmt,
            style.get(type(formatter._style).__name__, "%"),
        )
    return target, handler.level, layout


def write_logging(logging: Any, set_up: tuple[int, list[Any]]) -> None:
    while _handlers:
        logger, handler = _handlers.pop()
        logger.removeHandler(handler)
        handler.close()
    logging.disable(set_up[0])
    for name in _loggers - {logger[0] for logger in set_up[1]}:  # The caller has reset them.
        logger = logging.getLogger(name)
        logger.setLevel(logging.NOTSET)
        logger.propagate, logger.disabled = True, False
    _loggers.clear()
    _reused.clear()
    for name, level, propagate, disabled, handlers in set_up[1]:
        _loggers.add(name)
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate, logger.disabled = propagate, disabled
        present = list(logger.handlers)
        for description in handlers:
            if existing := next((h for h in present if _describe(h)[0] == description[0]), None):
                present.remove(existing)
                _reused.append(existing)
                _configure(logging, existing, *description[1:])
            else:
                handler = _make_handler(logging, *description)
                handler._inherited_as = description
                logger.addHandler(handler)
                _handlers.append((logger, handler))


def _configure(logging: Any, handler: Any, level: int, layout: Any) -> None:
    """Make a handler that a module has added here like the caller's, which may have changed it."""
    handler.setLevel(level)
    if _describe(handler)[2] != layout:
        handler.setFormatter(layout and logging.Formatter(*layout, validate=False))


def _make_handler(logging: Any, target: tuple[Any, ...], level: int, layout: Any) -> Any:
    kind, *details = target
    if kind == "file" and not os.path.isdir(os.path.dirname(details[0])):  # On another host.
        kind = "stderr"
    if kind == "file":  # Opened to append, whatever the caller's mode: it must not be emptied.
        handler = logging.FileHandler(details[0], "a", details[1], delay=True)
    elif kind in ("stdout", "stderr"):
        handler = logging.StreamHandler(getattr(sys, kind))
    elif kind == "null":
        handler = logging.NullHandler()
    else:
        handler = logging.Handler()
        handler.emit = lambda record: note_missing(
            f"logging handler `{details[0]}`", "only those for files and standard streams travel"
        )
    handler.setLevel(level)
    if layout is not None:
        handler.setFormatter(logging.Formatter(*layout, validate=False))
    return handler
