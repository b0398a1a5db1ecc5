"""TensorFlow's operations and functions as the actions of a listing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from manyfit.training.engines.listings.axes import Shape


@dataclass(frozen=True)
class Op:
    """One of TensorFlow's operations, with its attributes."""

    type: str
    settings: tuple[tuple[str, bytes], ...]
    attributes: dict[str, Any] = field(compare=False, repr=False)

    @classmethod
    def of(cls, operation: Any) -> Op:
        attributes = {k: v for k, v in sorted(operation.node_def.attr.items()) if k[0] != "_"}
        settings = ((name, value.SerializeToString()) for name, value in attributes.items())
        return cls(operation.type, tuple(settings), attributes)

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> Sequence[Any]:
        graph, tensors = tf.compat.v1.get_default_graph(), [*map(tf.convert_to_tensor, operands)]
        outputs: Sequence[Any] = graph._create_op_internal(
            self.type, tensors, attrs=self.attributes
        ).outputs
        return outputs


@dataclass(frozen=True)
class Call:
    """A function of `tf` that takes the operands, and perhaps the shape of its result."""

    name: str
    takes_the_shape: bool = False

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        shape = [np.array(shapes[0], "int32")] * self.takes_the_shape
        return [getattr(tf, self.name)(*operands, *shape)]


def kind_of(action: Any) -> str:
    return action.type if isinstance(action, Op) else ""
