"""Picks out what counts in libraries' objects, whose pickles hold caches, addresses or nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from manyfit.serialization.module_origin import package_of
from manyfit.training.spec.conversion import as_array
from manyfit.training.spec.kinds import is_a

#: Stands in for an object that shows nothing of its state.
UNSEEN = object()

#: The objects of these packages lead out of the program: to a log, a lock, a folder or a process.
_OUTSIDE = {
    *("_thread", "threading", "multiprocessing", "multiprocess", "queue", "_queue", "concurrent"),
    *("logging", "loguru", "os", "socket", "tempfile", "filelock", "_pytest", "unittest"),
    *("mlflow", "wandb", "optuna"),
}
#: The prefixes of the attributes of a `tf.data.Dataset` that do not count. Its seeds depend on how
#: many operations the process has made.
_HANDLES = ("_variant_", "_graph", "_options", "_seed", "_self_", "_name", "_metadata", "_struct")
#: What Keras sets on a callback, and what only decides how much it says.
_ATTACHMENTS = ("model", "_model", "params", "verbose")


def is_outside(value: object) -> bool:
    """Tell whether a value leads out of the program, so that its state does not count."""
    return package_of(type(value)) in _OUTSIDE or is_a(value, "manyfit", "Pool")


def stand_in_for(value: Any) -> Any:
    """Return what to digest in place of a value: its contents, `UNSEEN`, or the value itself."""
    package = package_of(type(value))
    if is_a(value, "manyfit", "Trial"):
        return value._checksums_of_weights() or value.name
    if is_a(value, "keras", "Callback"):
        return {name: item for name, item in vars(value).items() if name not in _ATTACHMENTS}
    if is_a(value, "torch", "Tensor") or (package in ("jax", "jaxlib") and hasattr(value, "shape")):
        return as_array(value)
    if is_a(value, "pandas", "DataFrame"):
        return [(name, column.to_numpy()) for name, column in value.items()]
    if is_a(value, "pandas", "Series", "Index"):
        return value.to_numpy()
    if package == "scipy" and hasattr(value, "tocoo"):
        entries = value.tocoo()
        return value.shape, entries.row, entries.col, entries.data
    if package == "h5py":  # Reading it all could take longer than the run.
        return value.name, getattr(value, "shape", None), getattr(value, "filename", None)
    if is_a(value, "tensorflow", "DatasetV2"):
        return {name: item for name, item in vars(value).items() if not name.startswith(_HANDLES)}
    return _of_tensorflow(value) if package == "tensorflow" else value


def _of_tensorflow(value: Any) -> Any:
    if is_a(value, "tensorflow", "StructuredFunctionWrapper"):
        return value._func
    if is_a(value, "tensorflow", "SparseTensor"):
        return value.indices, value.values, value.dense_shape
    if is_a(value, "tensorflow", "RaggedTensor"):
        return value.values, value.row_splits
    if is_a(value, "tensorflow", "DType", "TensorShape", "TypeSpec"):
        return repr(value)
    return np.asarray(value.numpy()) if hasattr(value, "numpy") else UNSEEN
