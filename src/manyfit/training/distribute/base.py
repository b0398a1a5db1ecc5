"""What a trial needs of the way that its model is spread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

Block = contextlib.AbstractContextManager[Any]


class Distribution:
    """As it is, this is the way of one device."""

    #: For `Trial.engine_reason`. None on one device.
    reason: str | None = None
    #: True on all of a model's hosts but the first, which alone scores and saves it.
    only_helps = False

    def see_data(self, train: Any, validation: Any) -> None:
        """Raise for data that cannot be divided."""

    def own_callbacks(self, callbacks: list[Any]) -> list[Any]:
        """What this process runs in place of each."""
        return callbacks

    def entered(self) -> Block:
        """Around all that touches the trial."""
        return contextlib.nullcontext()

    def building(self) -> Block:
        """Around all that can bring a model: unpacking the user's objects, and the builder."""
        return contextlib.nullcontext()

    def adopt(self, model: Any) -> None:
        """Spread a compiled model, wherever its variables were made. It may be unbuilt."""

    def lifted(self) -> Block:
        """Inside, nothing on the model refers to this process's devices, so it can be packed."""
        return contextlib.nullcontext()


class AroundMethods(Distribution):
    """A way to spread that stands between Keras and some methods of the one model."""

    model: Any

    def __init__(self) -> None:
        self._shadowed: dict[str, Any] = {}

    def surround(self, name: str, wrapper: Callable[..., Any]) -> None:
        """From now on, a call of the method is one of `wrapper(method, ...)`."""
        method = getattr(self.model, name)

        @functools.wraps(method)
        def surrounded(*args: Any, **kwargs: Any) -> Any:
            return wrapper(method, *args, **kwargs)

        vars(surrounded)["autograph_info__"] = None  # TensorFlow is to run it as it is written.
        self._shadowed[name] = vars(self.model).get(name)
        vars(self.model)[name] = surrounded

    def forget_functions(self) -> None:
        """Those that the builder may have had Keras compile for one device."""
        vars(self.model).update(train_function=None, test_function=None, predict_function=None)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        attributes = vars(self.model)
        ours = {name: attributes.pop(name) for name in self._shadowed}
        attributes.update({name: own for name, own in self._shadowed.items() if own is not None})
        try:
            yield
        finally:
            attributes.update(ours)
