"""Takes a kernel's gradient out of a loop.

The loop adds up a small matrix product in each round. One large product of all the rounds' factors
is the same sum, and makes one pass over the kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.listing import Operation, Value
from manyfit.training.engines.tensorflow.passes.actions import Op, kind_of
from manyfit.training.engines.tensorflow.passes.scan import Carried, Loop


def sums_out_of(loop: Loop) -> list[Operation]:
    """Remove the loop's sums of products, and return the operations that make them after it."""
    makers = {value: each for each in loop.body.operations for value in each.outputs}
    uses = Counter(value for each in loop.body.operations for value in each.inputs)
    uses.update([*loop.targets, *(each.after for each in loop.carried)])

    def factors_of(total: Carried) -> Sequence[Value]:
        adding = makers.get(total.after)
        if not (adding and kind_of(adding.action) == "AddN" and total.before in adding.inputs):
            return ()
        terms = [makers.get(value) for value in adding.inputs if value is not total.before]
        is_only_summed = uses[total.before] == uses[total.after] == len(terms) == 1
        return terms[0].inputs if is_only_summed and terms[0] and _sums_rows(terms[0]) else ()

    sums = []
    for total in list(loop.carried):
        if factors := factors_of(total):
            loop.carried.remove(total)
            operands = [total.start, *map(loop.array_of, factors)]
            sums.append(Operation(_AddProducts(), operands, [total.end], None))
    return sums


def _sums_rows(operation: Operation) -> bool:
    action = operation.action
    if not isinstance(action, Op) or action.type != "MatMul":
        return False
    is_known = all(None not in value.shape for value in operation.inputs)
    return is_known and action.attributes["transpose_a"].b > action.attributes["transpose_b"].b


@dataclass(frozen=True)
class _AddProducts:
    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        left, right = (tf.reshape(each, (-1, each.shape[-1])) for each in operands[1:])
        # XLA's fast library refuses a product into which the transposition has been folded.
        (transposed,) = xla.optimization_barrier(tf.transpose(left))
        return [operands[0] + tf.matmul(transposed, right)]
