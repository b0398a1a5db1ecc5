"""Splits a model into consecutive stages of layers, one on each device.

The model is built on the host. When its sizes are known, each variable moves to the device of its
stage.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from manyfit.training.compat.keras_api import is_keras_own, keras
from manyfit.training.compat.model_state import slots_of
from manyfit.training.compat.structure import optimizers_of
from manyfit.training.distribute import keras_versions, patches
from manyfit.training.distribute.base import WrappingDistribution
from manyfit.training.distribute.patches import around
from manyfit.training.distribute.stages import balance
from manyfit.training.distribute.tensorflow import base, graph
from manyfit.training.spec import nest


class SplitModel(WrappingDistribution):
    def __init__(self, devices: Sequence[str]) -> None:
        super().__init__()
        self._devices = devices
        self._host = tf.config.list_logical_devices("CPU")[-1].name
        #: By id, the stage of each layer and weight that has one. It is the index of a device.
        self._stages: dict[int, int] = {}
        #: The thread that is in a step, outside of any layer.
        self._stepping: threading.Thread | None = None
        self.reason = f"the layers are split over {len(devices)} GPUs"

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Run each layer on its device, also in a callback's or `after`'s own calls.

        Their `predict` would otherwise draw all weights to one device.
        """
        with (
            patches.LAYER_CALL.applied(around(self._call), keras.layers.Layer),
            keras_versions.applied_on_keras_3(patches.ADD_SLOT, around(_outside_graph)),
        ):
            yield

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with base.without_strategies(), tf.device(self._host):
            yield

    def adopt(self, model: Any) -> None:
        self.model = model
        base.leave_strategy(model)
        vars(model)["_jit_compile"] = False  # A compiled program has one device.
        for optimizer in base.all_optimizers(model):
            if vars(optimizer).get("jit_compile"):  # Keras 2's default, but only with a GPU.
                vars(optimizer)["jit_compile"] = False
        self.reset_step_functions()
        self.wrap_method(patches.TRAIN_STEP, self._step)
        self.wrap_method(patches.TEST_STEP, self._step)
        self.wrap_method(patches.PREDICT_STEP, self._step)
        if base.is_built(model):
            self._place(model)

    def _step(self, method: Callable[..., Any], data: Any) -> Any:
        before, self._stepping = self._stepping, threading.current_thread()
        try:
            with (
                patches.ALL_REDUCE.applied(around(_unreduced)),
                patches.COND.applied(around(self._cond)),
                patches.SMART_COND.applied(around(self._cond)),
            ):
                result = base.with_autograph(method)(data)
        finally:
            self._stepping = before
        graph.place(self._devices)
        return result

    def _cond(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._stepping is threading.current_thread():
            return graph.cond(self._devices, original, *args, **kwargs)
        return original(*args, **kwargs)

    def _call(self, original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._stepping is threading.current_thread():
            self._stepping = None
            try:
                if any(id(part) not in self._stages for part in _parts(layer)):
                    self._build(original, layer, ((layer, *args), kwargs))
                return self._call(original, layer, *args, **kwargs)
            finally:
                self._stepping = threading.current_thread()
        stage = self._stages.get(id(layer))
        if stage is None:
            return original(layer, *args, **kwargs)
        with graph.on_device(self._devices, stage):
            return original(layer, *args, **kwargs)

    def _build(self, original: Callable[..., Any], layer: Any, arguments: Any) -> None:
        """Build and place a model that makes its weights only when it is first called."""
        if not base.is_built(layer):
            base.build_by_tracing(original, arguments, self._host)
        with tf.init_scope():
            self._place(layer)

    def _place(self, model: Any) -> None:
        """Give a stage to each layer that has none yet, and move its weights and slots there."""
        parts = [part for part in _parts(model) if id(part) not in self._stages]
        seen = set(self._stages)  # A weight that layers share goes with the first.
        owned: list[list[Any]] = []
        for part in parts:
            owned.append([weight for weight in _weights_of(part) if id(weight) not in seen])
            seen.update(map(id, owned[-1]))
        stages = balance([sum(map(_bytes, weights)) for weights in owned], len(self._devices))
        for part, weights, stage in zip(parts, owned, stages, strict=True):
            self._stages.update(dict.fromkeys(map(id, (part, *weights)), stage))
            for weight in weights:
                _move(weight, self._devices[stage])
        for slot, weight in _slots_with_weights(self.model, [*itertools.chain(*owned)]):
            _move(slot, base.plain(weight).device)
        used = len({stage for stage, weights in zip(stages, owned, strict=True) if weights})
        if model is self.model and used < len(self._devices):
            self.reason = f"the layers are split over {used} of {len(self._devices)} GPUs"
            warnings.warn(
                f"{model.name!r} uses {used} of its {len(self._devices)} GPUs, since it has no "
                "more layers with weights. TensorFlow does not divide a layer, but JAX does.",
                stacklevel=1,
            )


def _unreduced(_: Any, context: Any, reduce_op: Any, value: Any, options: Any = None) -> Any:
    """Skip `all_reduce`, which would pass all gradients through one GPU even with one replica."""
    return value


def _parts(layer: Any) -> list[Any]:
    """List a layer and the layers inside, in the order of its graph or else of their making."""
    inner = [] if _is_indivisible(layer) else _children(layer)
    parts = [layer, *(part for child in inner for part in _parts(child))]
    return list({id(part): part for part in parts}.values())


def _is_indivisible(layer: Any) -> bool:
    """Tell whether a layer may use the weights of those inside it, as Keras's LSTM does."""
    return is_keras_own(type(layer)) and not isinstance(layer, keras.Model)


def _children(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _weights_of(part: Any) -> list[Any]:
    if keras_versions.refuses_to_list_weights(part):
        return []
    inner = [] if _is_indivisible(part) else _children(part)
    others = {id(weight) for child in inner for weight in _all_weights(child)}
    return [weight for weight in _all_weights(part) if id(weight) not in others]


def _all_weights(layer: Any) -> list[Any]:
    return [weight for weight in layer.weights if isinstance(base.plain(weight), tf.Variable)]


def _bytes(weight: Any) -> int:
    variable = base.plain(weight)
    return int(math.prod(variable.shape) * variable.dtype.size)


def _move(variable: Any, device: str) -> None:
    """Move a variable to a device in place, since layers, optimizers and callbacks refer to it."""
    variable = base.plain(variable)
    if variable.dtype.is_floating:  # On a GPU, TensorFlow keeps few other types.
        with tf.device(variable.device):
            value = variable.read_value()
        with tf.device(device):
            variable._handle = tf.Variable(tf.identity(value)).handle


def _slots_with_weights(model: Any, weights: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair the slots of a trained optimizer with their weights. Only their names link them."""

    def name(variable: Any) -> str:
        return keras_versions.full_name(variable).replace("/", "_")

    for slot in nest.leaves([slots_of(optimizer) for optimizer in optimizers_of(model)]):
        owners = [w for w in weights if w.shape == slot.shape and name(w) in name(slot)]
        if owners:
            yield slot, max(owners, key=lambda weight: len(name(weight)))


def _outside_graph(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Make an optimizer's slot outside of the graph that is being traced."""
    with tf.init_scope():
        return original(optimizer, *args, **kwargs)
