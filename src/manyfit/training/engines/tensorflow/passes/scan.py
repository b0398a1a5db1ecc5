"""A loop with a fixed number of rounds, each of which takes a row of some arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.formula import Formula, Step
from manyfit.training.engines.listings.listing import Listing, Value
from manyfit.training.engines.tracing import Unsupported


class Carried(NamedTuple):
    """A value before the loop, before and after a round, and after the loop."""

    start: Value
    before: Value
    after: Value
    end: Value


@dataclass
class Loop:
    """A loop while it is read. Its body may use any value of the listing around it."""

    rounds: int
    #: Whether the first round has the last row.
    goes_backwards: bool
    body: Listing = field(default_factory=lambda: Listing([], []))
    carried: list[Carried] = field(default_factory=list)
    #: For values of the body, the arrays whose rows they are, and those whose rows they become.
    sources: dict[Value, Value] = field(default_factory=dict)
    targets: dict[Value, Value] = field(default_factory=dict)

    def carry(self, value: Carried) -> None:
        if None in value.before.shape or value.before.shape != value.after.shape:
            raise Unsupported("a shape changes in a loop")
        self.carried.append(value)

    def row_of(self, round: int) -> int:
        return self.rounds - 1 - round if self.goes_backwards else round

    def array_of(self, value: Value) -> Value:
        """Return the array that has a row for what a value of the body is in each round."""
        if value in self.sources:
            return self.sources[value]
        return self.targets.setdefault(value, Value((self.rounds, *value.shape), value.dtype))

    def add_to(self, listing: Listing) -> None:
        body = self.body
        body.state = [each.before for each in self.carried]
        body.end([*(each.after for each in self.carried), *self.targets])
        own = {*body.state, *(value for each in body.operations for value in each.outputs)}
        used = [*(value for each in body.operations for value in each.inputs), *body.results]
        given = [v for v in dict.fromkeys(used) if v not in own and v.constant is None]
        rows, fixed = ([v for v in given if (v in self.sources) == side] for side in (True, False))
        body.batch = [*rows, *fixed]
        step = Step.of(body, None)
        inputs = [*(each.start for each in self.carried), *map(self.array_of, rows), *fixed]
        outputs = [*(each.end for each in self.carried), *self.targets.values()]
        dtypes = tuple(value.dtype for value in self.targets)
        scan = Scan(step.formula, self.rounds, self.goes_backwards, len(rows), dtypes)
        listing.add(scan, [Value.of(step.constants), *inputs], outputs, None)


@dataclass(frozen=True)
class Scan:
    """The action of a `Loop`. It takes the body's constants, its state and its other inputs."""

    body: Formula
    rounds: int
    goes_backwards: bool
    #: A round gets a row of so many of the other inputs, and the rest whole.
    sources: int
    #: The types of the arrays that it fills.
    dtypes: tuple[Any, ...]

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        constants, *given = map(tf.convert_to_tensor, operands)
        size = len(self.body.state)
        start, sources = given[:size], given[size : size + self.sources]
        fixed = given[size + self.sources :]

        def take(index: Any, state: list[Any], targets: list[Any]) -> list[Any]:
            row = self.rounds - 1 - index if self.goes_backwards else index
            results = self.body(constants, state, [*(tf.gather(s, row) for s in sources), *fixed])
            results = [*map(tf.convert_to_tensor, results)]
            pairs = zip(targets, results[size:], strict=True)
            return [index + 1, results[:size], [_with_row(t, row, value) for t, value in pairs]]

        empty = [tf.zeros(*pair) for pair in zip(shapes[size:], self.dtypes, strict=True)]
        _, end, targets = tf.while_loop(lambda i, *_: i < self.rounds, take, [0, start, empty])
        return [*end, *targets]


def _with_row(array: Any, row: Any, value: Any) -> Any:
    corner = tf.stack([row, *[0] * value.shape.rank])
    return tf.ensure_shape(xla.dynamic_update_slice(array, value[None], corner), array.shape)
