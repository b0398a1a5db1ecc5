"""A model in consecutive chunks of layers, one on each device.

It is built on the host. When its sizes are known, each variable moves to its chunk's device.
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

from manyfit.training.compat.keras_api import IS_KERAS_2, is_keras_own, keras
from manyfit.training.compat.model_state import slots_of
from manyfit.training.compat.structure import optimizers_of
from manyfit.training.distribute.base import AroundMethods
from manyfit.training.distribute.chunks import balance
from manyfit.training.distribute.hooks import wrapping
from manyfit.training.distribute.tensorflow import base, graph
from manyfit.training.spec import nest


class SplitModel(AroundMethods):
    def __init__(self, devices: Sequence[str]) -> None:
        super().__init__()
        self._devices = devices
        self._host = tf.config.list_logical_devices("CPU")[-1].name
        #: The index of the device of each layer and each weight that has one, by id.
        self._homes: dict[int, int] = {}
        #: The thread that is in a step, outside of any layer.
        self._stepping: threading.Thread | None = None
        self.reason = f"the layers are split over {len(devices)} GPUs"

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Also for callbacks and `after`, whose `predict` would draw the weights to one device."""
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(wrapping(keras.layers.Layer, "__call__", self._call))
            if not IS_KERAS_2:
                optimizer = keras.optimizers.Optimizer
                hooks.enter_context(wrapping(optimizer, "add_variable_from_reference", _beside))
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
        self.forget_functions()
        self.surround("train_step", self._step)
        self.surround("test_step", self._step)
        self.surround("predict_step", self._step)
        if base.is_built(model):
            self._place(model)

    def _step(self, method: Callable[..., Any], data: Any) -> Any:
        before, self._stepping = self._stepping, threading.current_thread()
        try:
            with (
                wrapping(tf.distribute.ReplicaContext, "all_reduce", _unreduced),
                wrapping(tf, "cond", self._cond),
                wrapping(tf.__internal__.smart_cond, "smart_cond", self._cond),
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
                if any(id(part) not in self._homes for part in _parts(layer)):
                    self._build(original, layer, ((layer, *args), kwargs))
                return self._call(original, layer, *args, **kwargs)
            finally:
                self._stepping = threading.current_thread()
        home = self._homes.get(id(layer))
        if home is None:
            return original(layer, *args, **kwargs)
        with graph.on_device(self._devices, home):
            return original(layer, *args, **kwargs)

    def _build(self, original: Callable[..., Any], layer: Any, arguments: Any) -> None:
        """For a model that makes its weights only when it is first called."""
        if not base.is_built(layer):
            base.build_by_tracing(original, arguments, self._host)
        with tf.init_scope():
            self._place(layer)

    def _place(self, model: Any) -> None:
        parts = [part for part in _parts(model) if id(part) not in self._homes]
        seen = set(self._homes)  # A weight that layers share goes with the first.
        owned: list[list[Any]] = []
        for part in parts:
            owned.append([weight for weight in _weights_of(part) if id(weight) not in seen])
            seen.update(map(id, owned[-1]))
        homes = balance([sum(map(_bytes, weights)) for weights in owned], len(self._devices))
        for part, weights, home in zip(parts, owned, homes, strict=True):
            self._homes.update(dict.fromkeys(map(id, (part, *weights)), home))
            for weight in weights:
                _move(weight, self._devices[home])
        for slot, weight in _slots_with_weights(self.model, [*itertools.chain(*owned)]):
            _move(slot, base.plain(weight).device)
        used = len({home for home, weights in zip(homes, owned, strict=True) if weights})
        if model is self.model and used < len(self._devices):
            self.reason = f"the layers are split over {used} of {len(self._devices)} GPUs"
            warnings.warn(
                f"{model.name!r} uses {used} of its {len(self._devices)} GPUs, since it has no "
                "more layers with weights. TensorFlow does not divide a layer, but JAX does.",
                stacklevel=1,
            )


def _unreduced(_: Any, context: Any, reduce_op: Any, value: Any, options: Any = None) -> Any:
    """Even with one replica, this would pass all gradients through one operation, on one GPU."""
    return value


def _parts(layer: Any) -> list[Any]:
    """The layers inside, in the order of the model's graph or else of their making."""
    inner = [] if _is_indivisible(layer) else _children(layer)
    parts = [layer, *(part for child in inner for part in _parts(child))]
    return list({id(part): part for part in parts}.values())


def _is_indivisible(layer: Any) -> bool:
    """Keras's own layers may use the weights of those inside, as an LSTM does its cell's."""
    return is_keras_own(type(layer)) and not isinstance(layer, keras.Model)


def _children(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _weights_of(part: Any) -> list[Any]:
    if IS_KERAS_2 and isinstance(part, keras.Model) and not part.built:
        return []  # It refuses to tell, and has none.
    inner = [] if _is_indivisible(part) else _children(part)
    others = {id(weight) for child in inner for weight in _all_weights(child)}
    return [weight for weight in _all_weights(part) if id(weight) not in others]


def _all_weights(layer: Any) -> list[Any]:
    return [weight for weight in layer.weights if isinstance(base.plain(weight), tf.Variable)]


def _bytes(weight: Any) -> int:
    variable = base.plain(weight)
    return int(math.prod(variable.shape) * variable.dtype.size)


def _move(variable: Any, device: str) -> None:
    """In place, since layers, optimizers and the user's callbacks refer to the variable."""
    variable = base.plain(variable)
    if variable.dtype.is_floating:  # On a GPU, TensorFlow keeps few other types.
        with tf.device(variable.device):
            value = variable.read_value()
        with tf.device(device):
            variable._handle = tf.Variable(tf.identity(value)).handle


def _slots_with_weights(model: Any, weights: list[Any]) -> Iterator[tuple[Any, Any]]:
    """The slots of an optimizer that has trained before. Only their names tell whose they are."""

    def name(variable: Any) -> str:
        return str(variable._shared_name if IS_KERAS_2 else variable.path).replace("/", "_")

    for slot in nest.leaves([slots_of(optimizer) for optimizer in optimizers_of(model)]):
        owners = [w for w in weights if w.shape == slot.shape and name(w) in name(slot)]
        if owners:
            yield slot, max(owners, key=lambda weight: len(name(weight)))


def _beside(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras puts a slot beside its weight, but only if that happens outside of a graph."""
    with tf.init_scope():
        return original(optimizer, *args, **kwargs)
