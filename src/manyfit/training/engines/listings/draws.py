"""Draws a step's random numbers ahead and in bulk, once for all the trials that have one seed.

Dropout's numbers take longer than all the rest of a small step. They follow from a seed that
nothing but its own counter moves, and are the same for every rate and every width.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from manyfit.training.batches.chunks import aligned_empty
from manyfit.training.compat.keras_api import is_on_a_gpu
from manyfit.training.engines.listings.formula import Fixed, Formula, Lifted, Line, Operand
from manyfit.training.engines.listings.listing import Draw

#: More numbers for a step would not stay in the processor's cache, for a chunk of steps.
_MOST_NUMBERS = 1 << 15
_MOST_BYTES_KEPT = 96 << 20

#: Takes a formula of seeds. Its result takes their values and a count, and returns so many draws.
Compile = Callable[[Formula, int], Callable[[list[Any], int], Any]]


class _Stream(NamedTuple):
    """One of a step's draws. Its formula returns the next seeds, and then the numbers."""

    line: int
    #: Where the seeds are in the step's state.
    seeds: list[int]
    size: int
    #: Equal for draws that differ only in size. The longer one begins with the shorter.
    key: str
    draw: Callable[[list[Any], int], Any]


class DrawsAhead:
    """The draws of a formula that can be made without it, for chunks of `length` steps."""

    def __init__(self, formula: Formula, length: int, compile: Compile) -> None:
        self._length, self._streams = length, list[_Stream]()
        #: The shape and the type of each draw's numbers for one step.
        self.inputs: list[tuple[Any, Any]] = []
        for n, line in enumerate(formula.lines if length > 1 and not is_on_a_gpu() else ()):
            if isinstance(line.action, Draw) and (found := _on_its_own(formula, line)):
                seeds, part = found
                *moving, drawing = part.lines
                key = repr(part._replace(lines=(*moving, drawing._replace(shapes=()))))
                ((size,),) = drawing.shapes
                self._streams.append(_Stream(n, seeds, size, key, compile(part, length)))
                self.inputs.append(((size,), line.action.dtype))

    def for_steps(self, state: Callable[[int], Any], count: int) -> list[Any]:
        """Return each draw's numbers for the next steps, given a function that reads the state."""
        return [
            self._numbers(s, [np.array(state(n)) for n in s.seeds], count) for s in self._streams
        ]

    def by_line(self, numbers: Sequence[Any]) -> dict[int, Any]:
        """Return one step's numbers as the formula takes them."""
        return {stream.line: each for stream, each in zip(self._streams, numbers, strict=True)}

    def _numbers(self, stream: _Stream, seeds: list[Any], count: int) -> Any:
        key = stream.key, count, *(seed.tobytes() for seed in seeds)
        if (numbers := _kept.get(key)) is None or numbers.shape[1] < stream.size:
            numbers = _kept.add(key, np.asarray(stream.draw(seeds, count))[:count])
        if numbers.shape == (self._length, stream.size):
            return numbers
        chunk = aligned_empty((self._length, stream.size), numbers.dtype)
        chunk[:count] = numbers[:, : stream.size]
        return chunk


class _Kept(dict[Hashable, Any]):
    """Forgets at random. Each trial asks in one order, so the oldest is needed the soonest."""

    size, _choice = 0, random.Random(0).choice

    def add(self, key: Hashable, numbers: Any) -> Any:
        self.size -= self.pop(key, numbers[:0]).nbytes
        while self and self.size + numbers.nbytes > _MOST_BYTES_KEPT:
            self.size -= self.pop(self._choice(list(self))).nbytes
        kept = self[key] = aligned_empty(numbers.shape, numbers.dtype)
        kept[...] = numbers
        self.size += kept.nbytes
        return kept


_kept = _Kept()


def _on_its_own(formula: Formula, draw: Line) -> tuple[list[int], Formula] | None:
    """Return the state that a draw depends on and a formula of it, if that is only counters."""
    size, inputs = len(formula.state), len(formula.state) + len(formula.batch)
    makers = [n for n, line in enumerate(formula.lines) for _ in line.shapes]
    seeds, lines, waiting = set[int](), set[int](), [draw.operands[0]]
    while waiting:
        if isinstance(operand := waiting.pop(), Fixed):
            continue
        if isinstance(operand, Lifted) or size <= operand < inputs:
            return None
        if operand < size and operand not in seeds:
            seeds.add(operand)
            waiting.append(formula.results[operand])
        elif operand >= inputs and (maker := makers[operand - inputs]) not in lines:
            lines.add(maker)
            waiting += formula.lines[maker].operands
    state, numbers = sorted(seeds), math.prod(draw.shapes[0])
    if numbers > _MOST_NUMBERS or any(formula.state[n][1].kind not in "iu" for n in state):
        return None
    made = (position for position, maker in enumerate(makers, inputs) if maker in lines)
    moved = {old: new for new, old in enumerate(itertools.chain(state, made))}

    def renumbered(operands: Sequence[Operand]) -> tuple[Operand, ...]:
        return tuple(moved[each] if isinstance(each, int) else each for each in operands)

    assert isinstance(draw.action, Draw)
    flat = Line(draw.action.in_bulk, draw.operands[:1], ((numbers,),))
    own = [*(formula.lines[n] for n in sorted(lines)), flat]
    return state, Formula(
        tuple(formula.state[n] for n in state),
        (),
        tuple(line._replace(operands=renumbered(line.operands)) for line in own),
        (*renumbered([formula.results[n] for n in state]), len(moved)),
    )
