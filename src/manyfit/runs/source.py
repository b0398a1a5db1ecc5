"""A builder as text for people: its own source, and the call that gave a trial its model."""

from __future__ import annotations

import ast
import inspect
import linecache
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from manyfit.runs.names import is_large

_DEFINITIONS = ast.FunctionDef, ast.Lambda, ast.ClassDef


def source_of(builder: Any) -> str | None:
    """Return the builder's definition, with nothing around it, or None if it cannot be found."""
    try:
        defined = _definition_of(builder)
        if inspect.isclass(defined):
            return textwrap.dedent(inspect.getsource(defined))
        code = defined.__code__
        text = "".join(linecache.getlines(code.co_filename, defined.__globals__))
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, _DEFINITIONS)]
    except (AttributeError, OSError, SyntaxError, TypeError, ValueError):
        return None
    # `inspect` would give a lambda's whole line, and whatever an edited file now has there.
    found = [node for node in nodes if _name_and_line(node) == (code.co_name, code.co_firstlineno)]
    if len(found) != 1:
        return None
    return textwrap.dedent(ast.get_source_segment(text, found[0], padded=True) or "") + "\n"


def call_of(builder: Any, arguments: Mapping[str, Any]) -> str:
    """Return a builder's call. An argument that no literal can give stands by its name."""
    function = getattr(builder, "func", builder)
    name = getattr(function, "__name__", "")
    parameters = inspect.signature(function).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    texts = {name: name for name in (*needed, *getattr(builder, "keywords", ()))}
    texts |= {name: _literal(value) or name for name, value in arguments.items()}
    listed = ", ".join(f"{key}={text}" for key, text in texts.items() if key.isidentifier())
    return f"{name if name.isidentifier() else 'build'}({listed})"


def _definition_of(builder: Any) -> Any:
    function = inspect.unwrap(getattr(builder, "func", builder))
    is_defined = inspect.isroutine(function) or inspect.isclass(function)
    return function if is_defined else type(function).__call__


def _name_and_line(node: ast.FunctionDef | ast.Lambda | ast.ClassDef) -> tuple[str, int]:
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, min(each.lineno for each in (node, *node.decorator_list))


def _literal(value: Any) -> str | None:
    if is_large(value):
        return None
    text = repr(value.item() if isinstance(value, np.generic) else value)
    try:
        ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return None
    return text
