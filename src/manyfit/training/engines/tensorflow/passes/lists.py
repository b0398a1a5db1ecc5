"""TensorFlow's lists of tensors, which are worked out while a graph is read.

A recurrent layer keeps its inputs, its outputs and all that its gradient needs in such lists. Every
index is known beforehand, so no list is left in the listing.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.listing import Listing, Value
from manyfit.training.engines.tracing import Unsupported

GET, SET = "TensorListGetItem", "TensorListSetItem"
STACK, UNSTACK = "TensorListStack", "TensorListFromTensor"
PUSH, POP = "TensorListPushBack", "TensorListPopBack"
_KINDS = "TensorList", "EmptyTensorList", "Identity", "ZerosLike", "AddN"


class Row(NamedTuple):
    """An array's element along its first axis."""

    array: Value
    number: int


#: None is an item that has not been set, and reads as zeros.
Item = Value | Row | None


class List(NamedTuple):
    items: tuple[Item, ...]
    #: The shape of an item, as the list was told it.
    item_shape: Value


def takes(operation: Any) -> bool:
    return any(each.dtype == tf.variant for each in (*operation.inputs, *operation.outputs))


def suits(operation: Any) -> bool:
    """False for operations on what else TensorFlow calls a variant, such as an optional value."""
    return takes(operation) and operation.type.startswith(_KINDS)


def whole(listing: Listing, operation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Return the results of an operation outside a loop, where lists are only made and stacked."""
    if operation.type in (GET, POP):
        raise Unsupported("a list's item is read outside a loop")
    return apply(listing, operation, inputs)


def apply(listing: Listing, operation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Return the results of an operation on lists. An item comes as an `Item`."""
    kind, first = operation.type, inputs[0]
    match kind:
        case "EmptyTensorList":
            return [List((), first)]
        case "TensorListReserve":
            return [List((None,) * number_in(inputs[1]), first)]
        case "TensorListFromTensor" if None not in first.shape:
            return [List(tuple(Row(first, n) for n in range(first.shape[0])), inputs[1])]
        case "TensorListStack" if first.items:
            return [stacked(listing, first.items, item_like(operation.outputs[0], first.items))]
        case "TensorListLength":
            return [Value.of(np.int32(len(first.items)))]
        case "TensorListElementShape":
            return [first.item_shape]
        case "ZerosLike":
            return [first._replace(items=(None,) * len(first.items))]
        case "AddN" if len({len(each.items) for each in inputs}) == 1:
            columns = zip(*(each.items for each in inputs), strict=True)
            return [first._replace(items=tuple(map(_only, columns)))]
        case "TensorListPushBack":
            return [first._replace(items=(*first.items, inputs[1]))]
        case "TensorListPopBack" if first.items:
            return [first._replace(items=first.items[:-1]), first.items[-1]]
    if kind not in (GET, SET) or not 0 <= (n := number_in(inputs[1])) < len(first.items):
        raise Unsupported(f"{kind} cannot be worked out")
    if kind == GET:
        return [first.items[n]]
    return [first._replace(items=(*first.items[:n], inputs[2], *first.items[n + 1 :]))]


def number_in(value: Value) -> int:
    if value.constant is None:
        raise Unsupported("an index or a count depends on the data")
    return int(value.constant)


def item_like(tensor: Any, items: Sequence[Item]) -> Value:
    """Return a value with the type of a tensor and the shape of the items, or else its shape."""
    shapes = {i.array.shape[1:] if isinstance(i, Row) else i.shape for i in items if i}
    if not shapes and tensor.op.type != STACK and tensor.shape.rank is not None:
        shapes = {tuple(tensor.shape)}
    if len(shapes) != 1 or None in (shape := shapes.pop()):
        raise Unsupported("the items of a list have no fixed shape")
    return Value(shape, np.dtype(tensor.dtype.as_numpy_dtype))


def stacked(listing: Listing, items: Sequence[Item], like: Value) -> Value:
    """Return the items as one array."""
    shape, zeros = like.shape, Value.of(np.zeros(like.shape, like.dtype))
    rows = [item if isinstance(item, Row) else Row(item or zeros, 0) for item in items]
    arrays = {row.array: 1 if row.array.shape == shape else row.array.shape[0] for row in rows}
    starts = dict(zip(arrays, itertools.accumulate(arrays.values(), initial=0), strict=False))
    picked = tuple(starts[array] + number for array, number in rows)
    result = Value((len(rows), *shape), zeros.dtype)
    if picked == tuple(range(len(rows))) and rows[0].array.shape == result.shape:
        return rows[0].array
    return listing.add(_Pick(picked), [*arrays], [result], None)[0]


@dataclass(frozen=True)
class _Pick:
    """Takes these rows from among those of all its operands."""

    rows: tuple[int, ...]

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        arrays = [tf.reshape(each, (-1, *shapes[0][1:])) for each in operands]
        return [tf.gather(tf.concat(arrays, 0), self.rows)]


def _only(terms: Sequence[Item]) -> Item:
    given = [term for term in terms if term]
    if len(given) > 1:
        raise Unsupported("two lists with the same item set are added")
    return given[0] if given else None
