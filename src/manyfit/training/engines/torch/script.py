"""A recorded step as lines of calls, which passes rewrite and which become Python's source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

#: A value's name, or a list of operands.
Operand = str | list[Any]


class Line(NamedTuple):
    function: Any
    operands: list[Operand]
    options: Mapping[str, Operand]
    #: The names of its results, with "_" for those that are no tensors.
    target: Operand
    #: The storages that it writes to.
    writes: frozenset[int] = frozenset()
    is_random: bool = False

    @property
    def reads(self) -> list[str]:
        return names_in([*self.operands, *self.options.values()])

    @property
    def makes(self) -> list[str]:
        return [name for name in names_in(self.target) if name != "_"]

    @property
    def has_effect(self) -> bool:
        return self.is_random or bool(self.writes)

    def renamed(self, names: Mapping[str, str]) -> Line:
        options = {key: renamed(value, names) for key, value in self.options.items()}
        return self._replace(operands=renamed(self.operands, names), options=options)


@dataclass(frozen=True)
class Script:
    state: list[str]
    batch: list[str]
    lines: list[Line]
    results: list[Operand]
    #: What each name stood for when the step was recorded. One that no line makes is a constant.
    values: dict[str, Any] = field(repr=False)

    def storage(self, name: str) -> int | None:
        tensor = self.values[name]
        return storage_of(tensor) if hasattr(tensor, "untyped_storage") else None

    def constant(self, value: Any) -> str:
        self.values[name := f"c{len(self.values)}"] = value
        return name

    def uses(self) -> Counter[str]:
        return Counter([*names_in(self.results), *(n for line in self.lines for n in line.reads)])

    def pruned(self) -> Script:
        """Leave out what nothing needs."""
        needed, lines = set(names_in(self.results)), []
        for line in reversed(self.lines):
            if line.has_effect or not needed.isdisjoint(line.makes):
                lines.append(line)
                needed.update(line.reads)
        return replace(self, lines=lines[::-1])

    def source(self) -> tuple[str, list[Any]]:
        """Return the source of `step(given, state, batch)`, and `given`."""
        made = {name for line in self.lines for name in line.makes}
        functions = {f"f{n}": line.function for n, line in enumerate(self.lines)}
        others = made.union(self.state, self.batch)
        constants = {name: self.values[name] for name in self.uses() if name not in others}
        needed, body = {*names_in(self.results)}, [f"return {_text(self.results)}"]
        for function, line in reversed([*zip(functions, self.lines, strict=True)]):
            # Freed after their last use, as they would be by autograd.
            if spent := sorted(made.intersection(line.reads) - needed):
                body.append(f"del {', '.join(spent)}")
            options = (f"{key}={_text(value)}" for key, value in line.options.items())
            arguments = ", ".join([*map(_text, line.operands), *options])
            body.append(f"{_text(line.target)} = {function}({arguments})")
            needed.update(line.reads)
        inputs = {"given": [*functions, *constants], "state": self.state, "batch": self.batch}
        head = (f"{_text(names)} = {argument}" for argument, names in inputs.items())
        source = "\n    ".join(["def step(given, state, batch):", *head, *reversed(body)])
        return source, [*functions.values(), *constants.values()]


def storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def names_in(operand: Operand) -> list[str]:
    if isinstance(operand, str):
        return [operand]
    return [name for each in operand for name in ([each] if type(each) is str else names_in(each))]


def renamed(operand: Any, names: Mapping[str, str]) -> Any:
    if isinstance(operand, str):
        return names.get(operand, operand)
    return [renamed(item, names) for item in operand]


def _text(operand: Operand) -> str:
    return operand if isinstance(operand, str) else f"[{', '.join(map(_text, operand))}]"
