"""Distributes a model on JAX, where XLA divides a step by the shardings of its arguments.

A step stays one program. So it computes what one device would, batch statistics and dropout
included.
"""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from keras.src.distribution import distribution_lib

from manyfit.training.compat.keras_api import keras, unbuilt_parts
from manyfit.training.compat.model_state import variables_of
from manyfit.training.distribute import patches
from manyfit.training.distribute.base import WrappingDistribution

#: The name of the mesh's axis along which a batch is split.
_ROWS = "batch"


def simulate(count: int) -> None:
    """Start JAX with a logical CPU for each of `count` GPUs, and one for the host.

    This avoids `jax.config`, which a worker would try to put back after the task.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_force_host_platform_device_count={count + 1}"
    try:
        jax.devices()
    finally:
        os.environ["XLA_FLAGS"] = flags


def devices(count: int, *, simulated: bool) -> list[Any]:
    """Return up to `count` GPUs, or the logical CPUs that stand for them."""
    return list(jax.devices("cpu")[:-1] if simulated else jax.devices())[:count]


@contextlib.contextmanager
def without_distributions() -> Iterator[None]:
    """Ignore any Keras distribution that the builder sets."""
    with (
        patches.SET_DISTRIBUTION_IN_SCOPE.applied(patches.skipped),
        patches.SET_DISTRIBUTION.applied(patches.skipped),
    ):
        yield
    keras.distribution.set_distribution(None)


class _Layouts(distribution_lib.Distribution):
    """Splits each batch along the mesh's axis `_ROWS` if it has one, and else each variable."""

    def __init__(self, devices: Sequence[Any], axes: dict[str, int]) -> None:
        shape = tuple(axes.values())
        mesh = keras.distribution.DeviceMesh(shape, list(axes), np.array(devices).reshape(shape))
        super().__init__(mesh, batch_dim_name=_ROWS if _ROWS in axes else None)
        self._replicas = axes.get(_ROWS, 1)
        self._factors = {name: size for name, size in axes.items() if name != _ROWS}

    @property
    def num_model_replicas(self) -> int:
        return self._replicas

    def sharding(self, *axes: Any) -> Any:
        return NamedSharding(self.device_mesh.backend_mesh, PartitionSpec(*axes))

    def get_data_layout(self, shape: Sequence[int]) -> Any:
        """Lay a batch out by rows, or whole if it does not divide, to be split inside the step."""
        axes = [None] * len(shape)
        if axes and shape[0] % self._replicas == 0:
            axes[0] = self.batch_dim_name
        return keras.distribution.TensorLayout(axes, self.device_mesh)

    def get_variable_layout(self, variable: Any) -> Any:
        return self.sharding(*_cuts(variable.shape, self._factors))

    def get_tensor_layout(self, path: str) -> None:
        return None


class _Sharded(WrappingDistribution):
    """A distribution by layouts, which Keras keeps in the trial's own global state."""

    def building(self) -> AbstractContextManager[Any]:
        return without_distributions()

    @contextlib.contextmanager
    def detached(self) -> Iterator[None]:
        layouts = [(variable, variable._layout) for variable in self._variables()]
        for variable, _ in layouts:
            variable._layout = None
        try:
            with super().detached():
                yield
        finally:
            for variable, layout in layouts:
                variable._layout = layout

    def _lay_out(self, layouts: _Layouts) -> None:
        keras.distribution.set_distribution(layouts)  # For the variables that are yet to be made.
        self.reset_step_functions()
        for variable in self._variables():
            variable._layout = layouts.get_variable_layout(variable)
            variable._direct_assign(variable.value)

    def _variables(self) -> list[Any]:
        return [*variables_of(self.model), *self.model.metrics_variables]


class SplitData(_Sharded):
    """Gives each device the whole weights and a share of each batch."""

    def __init__(self, devices: Sequence[Any]) -> None:
        super().__init__()
        self._layouts = _Layouts(devices, {_ROWS: len(devices)})
        self.reason = f"each batch is split over {len(devices)} GPUs"

    def adopt(self, model: Any) -> None:
        self.model = model
        self._lay_out(self._layouts)
        self.wrap_method(patches.TRAIN_STEP, self._step)
        self.wrap_method(patches.TEST_STEP, self._step)

    def _step(self, method: Callable[..., Any], state: Any, data: Any) -> Any:
        return method(state, jax.tree.map(self._by_rows, data))

    def _by_rows(self, array: Any) -> Any:
        """Split an array that does not divide evenly. Inside a program, XLA pads the shares."""
        if array.ndim == 0 or len(array) % self._layouts.num_model_replicas == 0:
            return array
        if not isinstance(array, jax.core.Tracer):
            warnings.warn(
                f"Each GPU computes the whole of a batch of {len(array)} rows, since JAX can split "
                "it unevenly only in a compiled step. Leave `run_eagerly` and `jit_compile` at "
                f"their defaults, or choose a multiple of {self._layouts.num_model_replicas}.",
                stacklevel=1,
            )
            return array
        return jax.lax.with_sharding_constraint(array, self._layouts.sharding(_ROWS))


class SplitModel(_Sharded):
    """Shards the weights. The model is built on the host, and its shapes decide the cuts.

    Every device gets the whole batch. With a share of it, each would need the whole weights.
    """

    def __init__(self, devices: Sequence[Any]) -> None:
        super().__init__()
        self._devices = devices
        self._is_laid_out = False
        self.reason = f"the weights are sharded over {len(devices)} GPUs"

    def entered(self) -> AbstractContextManager[Any]:
        """Put on the host each value that belongs nowhere yet, such as a restored weight."""
        try:
            host: AbstractContextManager[Any] = jax.default_device(jax.devices("cpu")[-1])
        except RuntimeError:
            raise ValueError(
                'split="model" builds the model on the CPU, which JAX has been told not to use. '
                "Add it to JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu."
            ) from None
        return host

    def adopt(self, model: Any) -> None:
        self.model = model
        self.wrap_method(patches.SYMBOLIC_BUILD, self._build)
        if not unbuilt_parts(model):  # Then Keras will not call `_symbolic_build`.
            self._shard()

    def _build(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Cut the weights before the optimizer makes its slots, which are cut like them."""
        if self._is_laid_out:
            method(*args, **kwargs)
            return
        optimizer = self.model.optimizer
        with (
            patches.OPTIMIZER_BUILD.applied(patches.skipped, type(optimizer))
            if optimizer
            else contextlib.nullcontext()
        ):
            method(*args, **kwargs)
        self._shard()
        method(*args, **kwargs)

    def _shard(self) -> None:
        """Shard the weights over the number of devices that leaves the least on each."""
        self._is_laid_out = True
        shapes = [tuple(weight.shape) for weight in self.model.weights]
        most = len(self._devices)
        count = min(range(most, 0, -1), key=lambda count: elements_per_device(shapes, count))
        if count < most:
            self.reason = f"the weights are sharded over {count} of {most} GPUs"
            warnings.warn(
                f"The weights of {self.model.name!r} use {count} of its {most} GPUs: JAX cuts an "
                f"array only into equal parts, and their sizes do not divide by {most}. Choose a "
                "`gpus_per_task` that divides the layers' widths.",
                stacklevel=1,
            )
        self._lay_out(_Layouts(self._devices[:count], _factors(count)))


def _factors(count: int) -> dict[str, int]:
    """Return the axes of a mesh, one for each prime factor of its `count` of devices.

    Thus on six devices a width of 64 is still halved.
    """
    primes, prime = [], 2
    while count > 1:
        if count % prime:
            prime += 1
        else:
            primes.append(prime)
            count //= prime
    return {f"model{index}": prime for index, prime in enumerate(primes or [1])}


def _cuts(shape: Sequence[int], factors: dict[str, int]) -> list[tuple[str, ...] | None]:
    """Return the mesh's axes that cut each axis of an array. Each cuts the longest that it can."""
    left = list(shape)
    cuts: list[tuple[str, ...]] = [()] * len(left)
    for name, factor in factors.items():
        # Not into single elements, which spares a convolution's window and a generator's state.
        axes = [axis for axis, size in enumerate(left) if size % factor == 0 and size > factor]
        if axes:
            axis = max(reversed(axes), key=lambda axis: shape[axis])
            left[axis] //= factor
            cuts[axis] += (name,)
    return [cut or None for cut in cuts]


def elements_per_device(shapes: Sequence[Sequence[int]], count: int) -> int:
    """Count the elements that each of `count` devices holds of arrays with these shapes."""
    factors = _factors(count)

    def pieces(shape: Sequence[int]) -> int:
        return math.prod(factors[name] for cut in _cuts(shape, factors) for name in cut or ())

    return sum(math.prod(shape) // pieces(shape) for shape in shapes)
