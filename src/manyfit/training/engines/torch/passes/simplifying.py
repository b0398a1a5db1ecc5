"""Takes the calls out of a script that change no bit. Each costs more than a small layer's work."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from manyfit.training.engines.torch.script import Line, Operand, Script, renamed

aten = torch.ops.aten
#: Keras computes a variable's new value, and then copies it there.
_IN_PLACE = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.sub.Tensor: aten.sub_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
}


def simplified(script: Script) -> Script:
    return _in_place(_without_repeats(script.pruned()).pruned())


def _without_repeats(script: Script) -> Script:
    """Use a tensor that is there already in place of its copy, or of the same call's result."""
    writers: dict[int | None, list[int]] = {}
    for n, line in enumerate(script.lines):
        for storage in line.writes:
            writers.setdefault(storage, []).append(n)
    given = {*map(script.storage, [*script.state, *script.batch])}

    def is_settled(name: str, since: int) -> bool:
        return writers.get(script.storage(name), [-1])[-1] < since

    names: dict[str, str] = {}
    calls: dict[Hashable, tuple[int, Line]] = {}
    lines: list[Line] = []
    for n, line in enumerate(script.lines):
        line = _as_a_cast(line.renamed(names), script)
        if lines and _fills(line, lines[-1], script):
            target, source = map(str, line.operands[:2])
            # The state would change under a result, which may be read after the step.
            is_own = script.storage(source) not in given
            if is_own and is_settled(source, n) and is_settled(target, n + 1):
                names |= dict.fromkeys([target, *line.makes], source)
                continue
        elif not line.has_effect:
            first, same = calls.setdefault(_key_of(line, script), (n, line))
            involved = (*line.reads, *line.makes, *same.makes)
            if first < n and all(is_settled(name, first) for name in involved):
                names.update(zip(line.makes, same.makes, strict=True))
                continue
        lines.append(line)
    return replace(script, lines=lines, results=renamed(script.results, names))


def _fills(line: Line, last: Line, script: Script) -> bool:
    """Tell whether a line copies a tensor into a new one like it, as autograd does a gradient."""
    if (last.function, line.function) != (aten.new_empty_strided.default, aten.copy_.default):
        return False
    target, source = (script.values[str(name)] for name in line.operands[:2])
    is_alike = _form(target) == _form(source) and not source.storage_offset()
    return line.operands[0] == last.target and is_alike


def _as_a_cast(line: Line, script: Script) -> Line:
    """Spare a cast its options, which take longer to parse than it takes."""
    if line.function is not aten._to_copy.default:
        return line
    before, after = (script.values[str(name)] for name in (line.operands[0], line.target))
    if before.dtype == after.dtype or _form(before)[1:] != _form(after)[1:]:
        return line
    operands = [line.operands[0], script.constant(after.dtype)]
    return Line(aten.to.dtype, operands, {}, line.target)


def _in_place(script: Script) -> Script:
    lines, uses = list[Line](), script.uses()
    for line in script.lines:
        last = lines[-1] if lines and line.function is aten.copy_.default else None
        if (
            last
            and last.function in _IN_PLACE
            and line.operands[:2] == [last.operands[0], last.target]
        ):
            variable, other, result = map(str, (*last.operands[:2], last.target))
            is_apart = script.storage(other) != script.storage(variable)
            is_alike = _form(script.values[variable]) == _form(script.values[result])
            if uses[result] == 1 and is_apart and is_alike:
                function = _IN_PLACE[last.function]
                lines[-1] = Line(function, last.operands, last.options, line.target, line.writes)
                continue
        lines.append(line)
    return replace(script, lines=lines)


def _key_of(line: Line, script: Script) -> Hashable:
    def key(operand: Operand) -> Hashable:
        if not isinstance(operand, str):
            return tuple(map(key, operand))
        value = script.values[operand]
        is_plain = isinstance(value, bool | int | float | torch.dtype | torch.device | None)
        return (repr(value),) if is_plain else operand

    return line.function, key(line.operands), *line.options, key([*line.options.values()])


def _form(tensor: Any) -> tuple[Any, ...]:
    if not torch.is_tensor(tensor):
        return ()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.layout
