"""One of JAX's primitives as the action of a listing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from manyfit.training.engines.listings.axes import Shape

#: The parameter by which a primitive is told the shape of its result.
SHAPED_BY = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}


@dataclass(frozen=True)
class Bind:
    """One of JAX's primitives, with all its parameters but the shape."""

    primitive: Any
    context: Any
    settings: Hashable
    params: dict[str, Any] = field(compare=False, repr=False)

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> Sequence[Any]:
        name = SHAPED_BY.get(self.primitive.name)
        with self.context.manager:
            results = self.primitive.bind(
                *operands, **self.params, **{name: shapes[0]} if name else {}
            )
        return results if self.primitive.multiple_results else [results]

    def runs(self, primitive: Any) -> bool:
        """Tell whether this is a primitive, or has it in a body."""

        def holds(form: Any) -> bool:
            return any(map(holds, form)) if type(form) is tuple else form is primitive

        return holds((self.primitive, self.settings))
