"""Takes out of a scan, such as a recurrent layer's, the products that no later step waits for.

They give the gradients of inputs and weights. After the loop they are made for all steps at once,
and a sum over the steps is one more axis to contract. Products with the inputs stay in the loop,
since XLA may not vectorize a cell that slices their results.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax

from manyfit.training.engines.jax.passes.bind import Bind
from manyfit.training.engines.jax.passes.products import Product
from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.listing import Listing, Operation, Value

#: The sum of such an operation's results is its result for the sums of its operands.
_LINEAR = frozenset({"add_any", "reduce_sum", "reshape", "squeeze", "transpose"})
#: A scan may be there to save memory, so it is left alone if it would hold so many times as much.
_MOST_GROWTH = 8


def has_products(bind: Bind) -> bool:
    """Tell whether this is a scan with matrix products, and without convolutions."""
    is_scan = bind.primitive is lax.scan_p
    return is_scan and bind.runs(lax.dot_general_p) and not bind.runs(lax.conv_general_dilated_p)


def hoisted(scan: Bind, body: Listing, inputs: list[Value], outputs: list[Value]) -> Hoisted | None:
    """Return an action that stands for a scan with this body, if a product can leave it."""
    carried = _count_whole(outputs, body.results)
    plan = _Plan(body, _count_whole(inputs, body.batch) - carried, carried)
    return Hoisted(scan, plan) if plan.pays else None


def _count_whole(outside: list[Value], inside: list[Value]) -> int:
    """Count the values that have no axis of steps. Each version of JAX notes this differently."""
    return sum(outer.shape == inner.shape for outer, inner in zip(outside, inside, strict=True))


@dataclass(frozen=True)
class Hoisted:
    scan: Bind
    plan: _Plan = field(compare=False, repr=False)

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        plan, params = self.plan, self.scan.params
        outside = _AllSteps(plan, operands, params["length"])

        def step(carry: list[Any], read: list[Any]) -> tuple[list[Any], list[Any]]:
            values = _Values(outside)
            values.update(zip([*plan.carry, *plan.read], [*carry, *read], strict=True))
            values.run(plan.inside)
            return values.of(plan.next[each] for each in plan.carry), values.of(plan.kept)

        outside.run(plan.before)
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, kept = lax.scan(step, outside.of(plan.carry), outside.of(plan.read), **options)
        outside.update(zip(plan.kept, kept, strict=True))
        outside.run(plan.after)
        final = dict(zip(plan.carry, last, strict=True))
        final |= {total: outside[total] + outside.sum(term) for total, term in plan.terms.items()}
        return [*(final[each] for each in plan.next), *map(outside.stack, plan.stacked)]


class _Plan:
    """Which of a body's operations run before the loop, inside it, and after it."""

    def __init__(self, body: Listing, constants: int, carried: int) -> None:
        self.inputs, self.stacked = body.batch, body.results[carried:]
        self._sliced = body.batch[constants + carried :]
        #: For each part of the scan's carry, its value in the next step.
        self.next = dict(zip(body.batch[constants:], body.results[:carried], strict=False))
        #: For each part that is only added to, what a step adds. The loop carries the other parts.
        self.terms = _terms(body, self.next)
        self.carry = [value for value in self.next if value not in self.terms]
        self.varying = _following(body.operations, [*self.carry, *self._sliced])

        nexts, terms = [self.next[value] for value in self.carry], [*self.terms.values()]
        operations = _needed(body.operations, [*nexts, *terms, *self.stacked])
        # An operation of which nothing is known may have no form for all steps at once.
        fixed = self.varying & {*_outputs(each for each in operations if not each.axes)}
        self.before = _needed(operations, {*_outputs(operations)} - self.varying)
        self.inside = _needed(_without(operations, self.before), [*nexts, *fixed])
        late = _without(operations, [*self.before, *self.inside])
        #: The late operations whose sum over the steps needs none of their single results.
        self.summable = {
            each.outputs[0]: each for each in late if _is_product(each) or _name(each) in _LINEAR
        }
        wanted = [*self._summands(terms), *self.stacked]
        self.after, self._moves = _needed(late, wanted), any(map(_is_product, late))

        made = {*self.carry, *_outputs(self.inside)}
        #: What the loop reads for each step, and what it keeps of each.
        self.read = _among([*_inputs(self.inside), *nexts], {*self._sliced})
        self.kept = _among([*_inputs(self.after), *wanted], made)
        self.inside = [*map(self._with_weights_turned, self.inside)]

    @property
    def pays(self) -> bool:
        held = max(
            [_size([*self.read, *self.kept]), *(_size([value]) for value in _outputs(self.after))]
        )
        is_lean = held <= _MOST_GROWTH * _size([*self._sliced, *self.stacked])
        return self._moves and bool(self.carry) and is_lean

    def _summands(self, values: Iterable[Value]) -> Iterator[Value]:
        """Yield the values that are needed for each step, to sum these over the steps."""
        for value in values:
            if not (maker := self.summable.get(value)):
                yield value
            else:
                yield from maker.inputs if _is_product(maker) else self._summands(maker.inputs)

    def _with_weights_turned(self, operation: Operation) -> Operation:
        """Transpose weights once, before the loop, where a product would do so in each step."""
        if not _is_product(operation) or _numbers(operation) != (((1,), (1,)), ((), ())):
            return operation
        rows, weights = operation.inputs
        if weights in self.varying or {len(rows.shape), len(weights.shape)} != {2}:
            return operation
        turned = Value(weights.shape[::-1], weights.dtype)
        self.before.append(Operation(lambda given, _: [given[0].T], [weights], [turned], None))
        return operation._replace(action=lambda given, _: [lax.dot(*given)], inputs=[rows, turned])


class _Values(dict[Value, Any]):
    def __missing__(self, value: Value) -> Any:
        assert value.constant is not None
        return value.constant

    def of(self, values: Iterable[Value]) -> list[Any]:
        return [self[value] for value in values]

    def run(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            self.update(zip(operation.outputs, self._results(operation), strict=True))

    def _results(self, operation: Operation) -> Sequence[Any]:
        return _apply(operation, *self.of(operation.inputs))


class _AllSteps(_Values):
    """Values outside the loop. Those that vary have the steps as their first axis."""

    def __init__(self, plan: _Plan, operands: list[Any], length: int) -> None:
        super().__init__(zip(plan.inputs, operands, strict=True))
        self._plan, self._length = plan, length

    def stack(self, value: Value) -> Any:
        is_stacked = value in self._plan.varying
        return self[value] if is_stacked else lax.broadcast(self[value], [self._length])

    def sum(self, value: Value) -> Any:
        if not (maker := self._plan.summable.get(value)):
            return self.stack(value).sum(0, value.dtype)
        if not _is_product(maker):
            return _apply(maker, *map(self.sum, maker.inputs))[0]
        if not self._plan.varying.issuperset(maker.inputs):  # One factor is the same in all steps.
            factors = (self[v].sum(0) if v in self._plan.varying else self[v] for v in maker.inputs)
            return _apply(maker, *factors)[0]
        summed, batched = (
            tuple(tuple(axis + 1 for axis in side) for side in pair) for pair in _numbers(maker)
        )
        product = Product(tuple((0, *side) for side in summed), batched)
        return product([*map(self.stack, maker.inputs)], [value.shape])[0]

    def _results(self, operation: Operation) -> Sequence[Any]:
        axes = [0 if value in self._plan.varying else None for value in operation.inputs]
        function = functools.partial(_apply, operation)
        return (jax.vmap(function, axes) if 0 in axes else function)(*self.of(operation.inputs))


def _terms(body: Listing, nexts: dict[Value, Value]) -> dict[Value, Value]:
    uses, terms = Counter([*_inputs(body.operations), *body.results]), {}
    for addition in (each for each in body.operations if _name(each) == "add_any"):
        for total, term in (addition.inputs, addition.inputs[::-1]):
            if nexts.get(total) is addition.outputs[0] and uses[total] == uses[nexts[total]] == 1:
                terms[total] = term
    return terms


def _apply(operation: Operation, *operands: Any) -> Sequence[Any]:
    return operation.action(list(operands), [value.shape for value in operation.outputs])


def _name(operation: Operation) -> str | None:
    return getattr(getattr(operation.action, "primitive", None), "name", None)


def _params(operation: Operation) -> Any:
    return getattr(operation.action, "params", {})


def _numbers(product: Operation) -> Any:
    return _params(product)["dimension_numbers"]


def _is_product(operation: Operation) -> bool:
    is_float = all(value.dtype == "float32" for value in (*operation.inputs, *operation.outputs))
    return _name(operation) == "dot_general" and is_float and not _params(operation)["precision"]


def _following(operations: Iterable[Operation], sources: Iterable[Value]) -> set[Value]:
    """Return some values, and all that depend on them."""
    found = set(sources)
    for operation in operations:
        if not found.isdisjoint(operation.inputs):
            found.update(operation.outputs)
    return found


def _needed(operations: list[Operation], results: Iterable[Value]) -> list[Operation]:
    listing = Listing([], [], operations=operations)
    listing.end(results)
    return listing.operations


def _without(operations: list[Operation], others: list[Operation]) -> list[Operation]:
    made = {*_outputs(others)}
    return [each for each in operations if made.isdisjoint(each.outputs)]


def _inputs(operations: Iterable[Operation]) -> list[Value]:
    return [value for operation in operations for value in operation.inputs]


def _outputs(operations: Iterable[Operation]) -> list[Value]:
    return [value for operation in operations for value in operation.outputs]


def _among(values: Iterable[Value], chosen: set[Value]) -> list[Value]:
    return [value for value in dict.fromkeys(values) if value in chosen]


def _size(values: Iterable[Value]) -> int:
    return sum(math.prod(value.shape) for value in values)
