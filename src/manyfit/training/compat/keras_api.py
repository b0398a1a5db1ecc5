"""Imports Keras, and hides what differs between its backends and versions."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from manyfit.runs.framework import import_keras
from manyfit.training.compat import patches
from manyfit.training.spec import nest

keras: Any = import_keras()
IS_KERAS_2 = not hasattr(keras, "ops")
KERAS_VERSION = (2, 0) if IS_KERAS_2 else tuple(map(int, keras.__version__.split(".")[:2]))
BACKEND: str = keras.backend.backend()


def is_on_a_gpu() -> bool:
    """Tell whether the framework computes on an accelerator, and not only whether there is one."""
    framework = sys.modules[BACKEND]
    if BACKEND == "torch":
        return bool(keras.ops.zeros(()).device.type != "cpu")
    if BACKEND == "jax":
        return bool(framework.default_backend() != "cpu")
    return bool(framework.config.list_logical_devices("GPU"))


def to_numpy(value: Any) -> Any:
    """Return a copy, since a backend may reuse the memory of a variable."""
    if IS_KERAS_2:
        return np.array(value)
    tensor = value.value if isinstance(value, keras.Variable) else value
    array = keras.ops.convert_to_numpy(tensor)
    is_new = type(array) is np.ndarray and array is not tensor and array.base is None
    return array if is_new and array.flags.writeable else np.array(array)


def plain(value: Any) -> Any:
    """Return a metric's value without the framework, which the caller may not have imported."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        array = np.array(value) if isinstance(value, np.ndarray | np.generic) else to_numpy(value)
        if array.dtype.kind == "V" and array.dtype.names is None:  # Such as bfloat16.
            array = array.astype("float32")
        return array.item() if array.ndim == 0 else array
    return value


def pythonified(logs: Any) -> dict[str, Any]:
    """Return logs as Keras 3 gives them to callbacks."""
    return dict(sys.modules["keras.src.utils.python_utils"].pythonify_logs(logs))


def is_keras_own(obj: Any) -> bool:
    """Tell whether a class or function comes with Keras."""
    return str(getattr(obj, "__module__", "")).partition(".")[0] in ("keras", "tf_keras")


def overrides(model: Any, *methods: str) -> bool:
    return not all(is_keras_own(getattr(model, method)) for method in methods)


def has_call(model: Any) -> bool:
    """Return False for a model that only its `train_step` uses, as many GANs and VAEs are."""
    return type(model).call not in (keras.Model.call, keras.layers.Layer.call)


def can_evaluate(model: Any) -> bool:
    return has_call(model) or overrides(model, "test_step", "evaluate")


def has_own_loop(model: Any) -> bool:
    return overrides(model, "fit", "evaluate", "make_train_function", "make_test_function")


def build_like_fit(model: Any, batch: Any) -> None:
    """Make the variables of the model, its metrics and its optimizer, as JAX's `fit` does."""
    if BACKEND == "jax":  # There `fit` builds on the types that a device has made of the data.
        batch = nest.map_leaves(sys.modules["jax"].device_put, batch)
    model._symbolic_build(data_batch=batch)


def inputs_in(batch: Any) -> Any:
    return keras.utils.unpack_x_y_sample_weight(batch)[0]


def train_one_step(model: Any, batch: Any) -> None:
    """Take one step on TensorFlow, which makes the variables that only training makes."""
    if not IS_KERAS_2:  # `train_on_batch` would give the step three items, whatever the batch has.
        model.make_train_function()
        model.train_function(iter(sys.modules["tensorflow"].data.Dataset.from_tensors(batch)))
        return
    # Keras 2's `train_on_batch` would ask for `steps_per_execution` batches.
    model.make_train_function()
    steps = int(model._steps_per_execution)
    model._steps_per_execution.assign(1)
    try:
        model.train_on_batch(*keras.utils.unpack_x_y_sample_weight(batch))
    finally:
        model._steps_per_execution.assign(steps)


def torch_loader(batches: Iterator[Any], as_tensor: Callable[[Any], Any]) -> Any:
    """Return a `DataLoader` of these batches. Unlike Keras's, it keeps their tuples as tuples."""
    data = sys.modules["torch"].utils.data

    class Batches(data.IterableDataset):  # type: ignore[name-defined]
        def __iter__(self) -> Iterator[Any]:
            return batches

    convert = functools.partial(nest.map_leaves, as_tensor)
    return data.DataLoader(Batches(), batch_size=None, collate_fn=convert)


def unbuilt_parts(model: Any) -> set[str]:
    """Return those of "layers", "metrics", "loss" and "optimizer" that have yet to be built."""
    parts = {
        "layers": model._flatten_layers(),
        "metrics": [model._compile_metrics],
        "loss": [model._compile_loss],
        "optimizer": [model.optimizer],
    }
    return {name for name, all_ in parts.items() for p in all_ if p is not None and not p.built}


def can_build_early(model: Any) -> bool:
    """Tell whether `build_like_fit` changes nothing on TensorFlow, which builds as it traces."""
    has_unbuilt_layers = IS_KERAS_2 or "layers" in unbuilt_parts(model)
    return not (has_unbuilt_layers or overrides(model, "train_step") or model._distribute_strategy)


def finalize_weights(model: Any) -> None:
    """Put the optimizer's moving average in place of the weights, as `fit` does at its end."""
    if hasattr(model.optimizer, "finalize_variable_values"):
        model.optimizer.finalize_variable_values(model.trainable_weights)
    if BACKEND == "jax":
        # A weight and its average may now be one buffer, which `evaluate` would take from both.
        slots = {id(slot.value) for slot in getattr(model.optimizer, "variables", ())}
        for weight in model.trainable_weights:
            if id(weight.value) in slots:
                weight.assign(to_numpy(weight))


#: The models whose last `compile` left `jit_compile` on "auto", of which Keras keeps no note.
_left_open: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def left_xla_open(model: Any) -> bool:
    """Tell whether a model lacks XLA only since Keras chose so, inside `noting_xla_left_open`."""
    return id(model) in _left_open and not model.jit_compile


@contextlib.contextmanager
def noting_xla_left_open() -> Iterator[None]:
    if BACKEND == "torch" or IS_KERAS_2:
        yield
        return

    def noting(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def compile(model: Any, *args: Any, **kwargs: Any) -> None:
            stock(model, *args, **kwargs)
            given = inspect.signature(stock).bind(model, *args, **kwargs).arguments
            _left_open.pop(id(model), None)
            if given.get("jit_compile", "auto") == "auto":
                _left_open[id(model)] = model

        return compile

    with patches.COMPILE.applied(noting, keras.Model):
        yield
