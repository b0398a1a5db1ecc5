"""Finds the imports and assignments in the user's source, by which it changes libraries."""

from __future__ import annotations

import ast
import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from manyfit.serialization.module_origin import file_of


@dataclass
class SourceFacts:
    """What one or several texts of code contain, whether or not it ever ran."""

    #: The dotted names that are assigned to, such as "ImageFile.LOAD_TRUNCATED_IMAGES".
    assigned: set[str] = field(default_factory=set)
    #: The top-level packages that anything is imported from.
    packages: set[str] = field(default_factory=set)
    #: By module, the name that its `import module` or `from package import enable_x` binds.
    bound: dict[str, str] = field(default_factory=dict)
    #: The variables that the code mentions.
    names: set[str] = field(default_factory=set)

    def unused_imports(self) -> set[str]:
        """Return the modules that can only be imported for their side effects."""
        return {module for module, name in self.bound.items() if name not in self.names}


def stamp(users_modules: Mapping[str, object]) -> object:
    """Return a value that stays equal while another scan would lead to the same result."""
    return len(sys.modules), len(vars(sys.modules["__main__"])), len(_cells()), users_modules


def of_script() -> SourceFacts:
    """Return the facts of the script's file and of a notebook's cells, taken together."""
    whole = SourceFacts()
    for part in (of_module("__main__", None), *map(_scan_cell, _cells())):
        whole.assigned |= part.assigned
        whole.packages |= part.packages
        whole.bound |= part.bound
        whole.names |= part.names
    return whole


def of_module(name: str, version: object) -> SourceFacts:
    """Return the facts of a module's file, which is read once for each `version`."""
    return _scan_file(file_of(sys.modules.get(name)), version)


def _cells() -> Sequence[str]:
    cells: Sequence[str] = vars(sys.modules["__main__"]).get("_ih", ())  # IPython's inputs.
    return cells


@functools.cache
def _scan_file(file: str | None, version: object) -> SourceFacts:
    try:
        return _scan(Path(file).read_bytes() if file else "")
    except OSError:
        return SourceFacts()


@functools.cache
def _scan_cell(source: str) -> SourceFacts:
    return _scan(source)


def _scan(source: str | bytes) -> SourceFacts:
    facts = SourceFacts()
    try:
        with warnings.catch_warnings():  # Running the code has given them already.
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return facts
    for node in ast.walk(tree):
        match node:
            case ast.Name():
                facts.names.add(node.id)
            case ast.Attribute() if isinstance(node.ctx, ast.Store):
                facts.assigned.add(ast.unparse(node))
            case ast.Import():
                for alias in node.names:
                    facts.packages.add(package := alias.name.partition(".")[0])
                    if alias.asname is None:
                        facts.bound[alias.name] = package
            case ast.ImportFrom(module=str(module)):
                facts.packages.add(module.partition(".")[0])
                for alias in node.names:
                    if alias.name.startswith("enable_"):
                        facts.bound[f"{module}.{alias.name}"] = alias.asname or alias.name
    return facts
