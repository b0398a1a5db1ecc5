"""The interface between a trial and the way in which its model is distributed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from manyfit.system.patching import Patch
from manyfit.training.distribute.patches import around


class Distribution:
    """A way to put one trial's model on devices. This base class leaves it on one device."""

    #: How the model is distributed, for `Trial.engine_reason`. None on one device.
    reason: str | None = None
    #: True on all of a model's hosts but the first, which alone scores and saves it.
    is_later_member = False

    def check_data(self, train: Any, validation: Any) -> None:
        """Raise for data that cannot be divided among the devices."""

    def callbacks_for_this_host(self, callbacks: list[Any]) -> list[Any]:
        """Return the callbacks that this process runs, one in place of each of the user's."""
        return callbacks

    def entered(self) -> AbstractContextManager[Any]:
        """Return a context for all code that touches the trial."""
        return contextlib.nullcontext()

    def building(self) -> AbstractContextManager[Any]:
        """Return a context for all code that can make a model: the builder, and unpickling."""
        return contextlib.nullcontext()

    def adopt(self, model: Any) -> None:
        """Distribute a compiled model, wherever its variables were made. It may be unbuilt."""

    def detached(self) -> AbstractContextManager[Any]:
        """Return a context in which the model refers to no device, so that it can be pickled."""
        return contextlib.nullcontext()


class WrappingDistribution(Distribution):
    """A distribution that works by wrapping some methods of its model."""

    model: Any

    def __init__(self) -> None:
        #: For each wrapped method, what the model itself had under that name, if anything.
        self._shadowed: dict[str, Any] = {}

    def wrap_method(self, patch: Patch, wrapper: Callable[..., Any]) -> None:
        """Turn each later call of one of the model's methods into `wrapper(method, ...)`."""
        name = patch.target.rpartition(".")[2]
        self._shadowed[name] = vars(self.model).get(name)
        patch.install(around(wrapper), self.model)
        # TensorFlow is to run the wrapper as it is written.
        vars(getattr(self.model, name))["autograph_info__"] = None

    def reset_step_functions(self) -> None:
        """Drop the step functions that the builder may have had Keras compile for one device."""
        vars(self.model).update(train_function=None, test_function=None, predict_function=None)

    @contextlib.contextmanager
    def detached(self) -> Iterator[None]:
        attributes = vars(self.model)
        ours = {name: attributes.pop(name) for name in self._shadowed}
        attributes.update({name: own for name, own in self._shadowed.items() if own is not None})
        try:
            yield
        finally:
            attributes.update(ours)
