"""How the tensors, variables and strategies of TensorFlow, JAX and PyTorch travel.

Values go as NumPy arrays, and land on the receiver's own device.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from manyfit.serialization.definitions import is_found_by_name
from manyfit.serialization.module_origin import ModuleOrigin, origin_of, package_of
from manyfit.serialization.reducing import PicklingContext, Reducer

#: One of each kind per process: a variable belongs to the very strategy that made it.
_strategies: dict[tuple[Any, ...], Any] = {}


def reducer_for(kind: type) -> Reducer | None:
    for base in kind.__mro__:
        reducer = _REDUCERS.get((package_of(base), base.__name__))
        if reducer is not None:
            return reducer
    return None


def _contents(pickler: PicklingContext, holder: Any, read: Callable[[], Any]) -> Any:
    """Return the holder's value, or None if it is to be left behind."""
    return None if id(holder) in (pickler.transfer.omitted or ()) else read()


# TensorFlow


def _reduce_tf_variable(pickler: PicklingContext, variable: Any) -> Any:
    if type(variable).__name__ == "AutoCastVariable":  # Keras 2's wrapper for mixed precision.
        return type(variable), (variable._variable,)
    pickler.variables[variable._unique_id] = variable
    options = {
        "name": variable.name.partition(":")[0],
        "dtype": variable.dtype,
        "shape": variable.shape,
        "trainable": variable.trainable,
        "constraint": variable.constraint,
        "aggregation": variable.aggregation,
        "synchronization": variable.synchronization,
    }
    strategy = (
        getattr(variable, "_distribute_strategy", None) if pickler.transfer.outbound else None
    )
    return _tf_variable, (_contents(pickler, variable, variable.numpy), options, strategy)


def _tf_variable(value: Any, options: dict[str, Any], strategy: Any) -> Any:
    import tensorflow as tf

    dtype = options["dtype"]
    value = tf.zeros(options["shape"], dtype) if value is None else tf.constant(value, dtype)
    with contextlib.nullcontext() if strategy is None else strategy.scope():
        variable = tf.Variable(value, **options)
        if strategy is not None and dtype.is_floating:
            variable.assign(value)  # A sum over replicas, such as a metric's, is shared out.
    return variable


def _reduce_strategy(pickler: PicklingContext, strategy: Any) -> Any:
    kind = type(strategy).__name__
    # A model comes back as a plain one: the devices were the worker's.
    if kind.startswith("_Default") or not pickler.transfer.outbound:
        return _default_strategy, ()
    extended = strategy.extended
    if getattr(extended, "_num_workers", 1) > 1 or "TPU" in kind or "ParameterServer" in kind:
        raise TypeError(f"a {kind} spans more than one worker's devices")
    devices = tuple(device.rpartition("device:")[2] for device in extended.worker_devices)
    operations = (
        getattr(extended, "_cross_device_ops", None) if kind == "MirroredStrategy" else None
    )
    key = (kind, devices, operations and type(operations))
    _strategies.setdefault(key, strategy)
    return _strategy, key


def _default_strategy() -> Any:
    from tensorflow.python.distribute import distribute_lib as module

    if not hasattr(module, "_get_default_strategy"):  # Before TensorFlow 2.13.
        from tensorflow.python.distribute import distribution_strategy_context as module
    return module._get_default_strategy()


def _strategy(kind: str, devices: tuple[str, ...], operations: Any) -> Any:
    import tensorflow as tf

    def here(device_type: str) -> list[str]:
        return [
            d.name.rpartition("device:")[2] for d in tf.config.list_logical_devices(device_type)
        ]

    key = (kind, devices, operations)
    if key not in _strategies:
        cpus = [device for device in devices if device in here("CPU")]
        if kind == "OneDeviceStrategy":
            made = tf.distribute.OneDeviceStrategy((cpus or here("GPU") or here("CPU"))[0])
        elif kind == "CentralStorageStrategy":
            made = tf.distribute.experimental.CentralStorageStrategy()
        else:
            gpus = here("GPU")
            reduction = operations() if operations and gpus else None
            made = tf.distribute.MirroredStrategy(gpus or cpus or here("CPU")[:1], reduction)
        _strategies[key] = made
    return _strategies[key]


def _reduce_tf_function(pickler: PicklingContext, function: Any) -> Any:
    """Pickle a `tf.function` without its traces, which hold this process's graphs."""
    origin = origin_of(getattr(function, "__module__", None))
    if (
        origin is not ModuleOrigin.SCRIPT
        and hasattr(function, "__qualname__")
        and is_found_by_name(function)
    ):
        pickler.touch(function.python_function, origin)
        return function.__qualname__
    options = {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }
    return _tf_function, (function.python_function, options)


def _tf_function(function: Any, options: dict[str, Any]) -> Any:
    import tensorflow as tf

    return tf.function(function, **options)


def _reduce_table(pickler: PicklingContext, table: Any) -> Any:
    """Pickle a lookup table, such as the vocabulary of a `TextVectorization`."""
    tf = sys.modules["tensorflow"]
    if isinstance(table, tf.lookup.experimental.MutableHashTable):
        return _mutable_table, (*table.export(), table._default_value)
    if type(table._initializer).__name__ == "NullInitializer":
        return _empty_table, (table._initializer, table._default_value)
    return _static_table, (*table.export(), table._default_value)


def _mutable_table(keys: Any, values: Any, default: Any) -> Any:
    import tensorflow as tf

    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


def _static_table(keys: Any, values: Any, default: Any) -> Any:
    import tensorflow as tf

    return _empty_table(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def _empty_table(initializer: Any, default: Any) -> Any:
    import tensorflow as tf

    return tf.lookup.StaticHashTable(initializer, default)


def _reduce_wrapper(pickler: PicklingContext, wrapper: Any) -> Any:
    """Pickle TensorFlow's wrapper of a dict or tuple as a wrapper, which checkpoints need.

    The wrapper poses as the container inside, and would otherwise arrive as that.
    """
    return type(wrapper), (wrapper.__wrapped__,)


def _refuse_dataset(pickler: PicklingContext, dataset: Any) -> Any:
    raise TypeError("a dataset is a graph in this process's runtime")


# JAX


def _reduce_jax_array(pickler: PicklingContext, array: Any) -> Any:
    if id(array) in (pickler.transfer.omitted or ()):
        return _jax_zeros, (array.shape, array.dtype)
    return NotImplemented


def _jax_zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    import jax.numpy as jnp

    return jnp.zeros(shape, dtype)


# PyTorch


def _reduce_torch_tensor(pickler: PicklingContext, tensor: Any) -> Any:
    torch = sys.modules["torch"]
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not ordinary or tensor.is_quantized or tensor.is_meta or tensor.numel() == 0:
        return NotImplemented

    def as_bytes() -> Any:  # NumPy has no bfloat16.
        plain = tensor.detach().cpu().resolve_conj().resolve_neg()
        return plain.contiguous().view(-1).view(torch.uint8).numpy()

    form = (type(tensor), tuple(tensor.shape), tensor.dtype, tensor.is_cuda, tensor.requires_grad)
    return (
        _torch_tensor,
        (_contents(pickler, tensor, as_bytes), *form),
        vars(tensor) or None,
        None,
        None,
        _set_attributes,
    )


def _torch_tensor(
    data: Any, kind: type, shape: tuple[int, ...], dtype: Any, on_gpu: bool, requires_grad: bool
) -> Any:
    import torch

    if data is None:
        tensor = torch.zeros(shape, dtype=dtype)
    else:
        own = data if data.flags.writeable and data.flags.aligned else data.copy()
        tensor = torch.from_numpy(own).view(dtype).reshape(shape)
    if on_gpu and torch.cuda.is_available():
        tensor = tensor.cuda()
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


#: By package and class.
_REDUCERS: dict[tuple[str, str], Reducer] = {
    ("tensorflow", "Variable"): _reduce_tf_variable,
    ("tensorflow", "StrategyBase"): _reduce_strategy,
    ("tensorflow", "Function"): _reduce_tf_function,
    ("tensorflow", "StaticHashTable"): _reduce_table,
    ("tensorflow", "MutableHashTable"): _reduce_table,
    ("tensorflow", "_DictWrapper"): _reduce_wrapper,
    ("tensorflow", "_TupleWrapper"): _reduce_wrapper,
    ("tensorflow", "DatasetV2"): _refuse_dataset,
    ("jaxlib", "ArrayImpl"): _reduce_jax_array,
    ("torch", "Tensor"): _reduce_torch_tensor,
}
