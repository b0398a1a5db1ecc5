"""Reads a `While`, such as a recurrent layer's or its gradient's, as a `Loop`.

Its counters and lists are followed through all the rounds. Every other operation has to be the same
in each round, and is read once: into the body, or before the loop if no round changes its operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from tensorflow.python.ops import while_v2

from manyfit.training.engines.listings.listing import Listing, Value
from manyfit.training.engines.tensorflow.passes import hoisting, lists
from manyfit.training.engines.tensorflow.passes.lists import Item, Row
from manyfit.training.engines.tensorflow.passes.scan import Carried, Loop
from manyfit.training.engines.tracing import Unsupported

KINDS = "While", "StatelessWhile"
#: Following the lists takes time with the square of the rounds.
_MOST_ROUNDS = 1024


class Reader(Protocol):
    listing: Listing

    def for_listing(self, listing: Listing) -> Reader: ...

    def apply(self, operation: Any, inputs: list[Value]) -> Sequence[Value]: ...


def graphs_of(operation: Any) -> list[Any]:
    """Return a loop's condition and its body."""
    return [while_v2._get_graph(operation, name, f"_{name}_graph") for name in ("cond", "body")]


def read(operation: Any, inputs: list[Any], outer: Reader) -> list[Any]:
    """Add a loop to the reader's listing and return its results, or raise `Unsupported`."""
    condition, body = map(_Graph.of, graphs_of(operation))
    carried = {
        n: Value(start.shape, start.dtype)
        for n, start in enumerate(inputs)
        if body.inputs[n] != body.outputs[n] and not _is_followed(start)
    }
    reading, afters = _Reading(outer, {*carried.values()}), set[tuple[Value, ...]]()
    state = [carried.get(n, start) for n, start in enumerate(inputs)]
    while lists.number_in(reading.through(condition, state)[0]):
        state = reading.through(body, state)
        afters.add(tuple(state[n] for n in carried))
        state = [carried.get(n, value) for n, value in enumerate(state)]
        reading.count_a_round()
    if len(afters) != 1:
        raise Unsupported("a loop has no rounds, or they differ")
    loop = reading.loop(goes_backwards=any(node.kind == lists.POP for node in body.nodes))
    for (n, before), after in zip(carried.items(), afters.pop(), strict=True):
        state[n] = Value(before.shape, before.dtype)
        loop.carry(Carried(inputs[n], before, after, state[n]))
    results = [reading.after(loop, value) for value in state]
    sums = hoisting.sums_out_of(loop)
    loop.add_to(outer.listing)
    outer.listing.operations += sums
    return results


def _is_followed(start: Any) -> bool:
    """True for a list and for a counter."""
    return isinstance(start, lists.List) or (
        start.constant is not None and not start.shape and start.dtype.kind == "i"
    )


class _Node(NamedTuple):
    operation: Any
    kind: str
    is_on_lists: bool
    inputs: list[str]
    outputs: list[str]


class _Graph(NamedTuple):
    """A graph in plain Python, which is quick to walk in every round."""

    inputs: list[str]
    nodes: list[_Node]
    outputs: list[str]

    @classmethod
    def of(cls, graph: Any) -> _Graph:
        def names(tensors: Sequence[Any]) -> list[str]:
            return [tensor.name for tensor in tensors]

        nodes = [
            _Node(each, each.type, lists.takes(each), names(each.inputs), names(each.outputs))
            for each in graph.get_operations()
            if each.type not in ("Placeholder", "NoOp")
        ]
        return cls(names(graph.inputs), nodes, names(graph.outputs))


class _Made(NamedTuple):
    """An item of a list, which is what a value of the body was in one round."""

    value: Value
    round: int


class _Reading:
    def __init__(self, outer: Reader, carried: set[Value]) -> None:
        self._outer, self._inner = outer, outer.for_listing(Listing([], []))
        #: The values of the body.
        self._varying, self._rounds = carried, 0
        #: For each operation, its operands and its results when it was last read.
        self._known: dict[Any, tuple[list[Value], Sequence[Value]]] = {}
        #: For each operation that takes items from a list, its result and the items so far.
        self._taken: dict[Any, tuple[Value, list[Item]]] = {}

    def through(self, graph: _Graph, inputs: list[Any]) -> list[Any]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = [values[name] for name in node.inputs]
            if node.kind != "Identity":
                operands = (self._on_lists if node.is_on_lists else self._once)(node, operands)
            values.update(zip(node.outputs, operands, strict=True))
        return [values[name] for name in graph.outputs]

    def count_a_round(self) -> None:
        self._rounds += 1
        if self._rounds > _MOST_ROUNDS:
            raise Unsupported("a loop is too long")

    def loop(self, *, goes_backwards: bool) -> Loop:
        loop = Loop(self._rounds, goes_backwards, self._inner.listing)
        for value, items in self._taken.values():
            if len(items) != self._rounds:
                raise Unsupported("the rounds of a loop differ")
            rows = items[::-1] if goes_backwards else items
            loop.sources[value] = lists.stacked(self._outer.listing, rows, value)
        return loop

    def after(self, loop: Loop, value: Any) -> Any:
        """Return what stands for a variable of the loop once that has ended."""

        def row(item: _Made) -> Row:
            return Row(loop.array_of(item.value), loop.row_of(item.round))

        if isinstance(value, lists.List):
            items = (row(item) if isinstance(item, _Made) else item for item in value.items)
            return value._replace(items=tuple(items))
        if value in self._varying:
            raise Unsupported("a counter depends on the data")
        return value

    def _once(self, node: _Node, operands: list[Value]) -> list[Value]:
        before, results = self._known.get(node.operation, (None, ()))
        if before != operands:
            varies = not self._varying.isdisjoint(operands)
            results = (self._inner if varies else self._outer).apply(node.operation, operands)
            unknown = [value for value in results if value.constant is None]
            if before is not None and unknown:
                raise Unsupported("the rounds of a loop differ")
            self._varying.update(unknown if varies else ())
            self._known[node.operation] = operands, results
        return list(results)

    def _on_lists(self, node: _Node, operands: list[Any]) -> list[Any]:
        if node.kind in (lists.SET, lists.PUSH) and operands[-1] in self._varying:
            operands = [*operands[:-1], _Made(operands[-1], self._rounds)]
        if node.kind in (lists.STACK, lists.UNSTACK):
            raise Unsupported("a loop takes a list as a whole")
        *results, item = lists.apply(self._outer.listing, node.operation, operands)
        # What was pushed as a plain value is the same in all rounds, or a counter.
        if node.kind == lists.GET or (node.kind == lists.POP and not isinstance(item, Value)):
            item = self._take(node.operation, item)
        return [*results, item]

    def _take(self, operation: Any, item: Item | _Made) -> Value:
        if isinstance(item, _Made):
            raise Unsupported("a loop reads an item that it has set")
        if operation not in self._taken:
            value = lists.item_like(operation.outputs[-1], [item])
            self._taken[operation] = value, []
            self._varying.add(value)
        value, items = self._taken[operation]
        items.append(item)
        return value
