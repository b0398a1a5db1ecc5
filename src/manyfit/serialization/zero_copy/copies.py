"""Warns of a large copy of the caller's array, once for each cause, with the way to avoid it."""

from __future__ import annotations

import functools
import sys
from typing import Any

from numpy.typing import NDArray

from manyfit.serialization.notices import note
from manyfit.serialization.zero_copy.originals import is_from_caller, original_of
from manyfit.serialization.zero_copy.tensors import NUMPY_CAN_LEND, has_tensor_layout
from manyfit.system.memory import available_memory

_LARGE = 64 * 2**20

_COPY = "makes each worker its own copy of a large array that they could all share"
_OLD_NUMPY = (
    f"TensorFlow {_COPY}, because NumPy is older than 1.24. Install that version, which "
    "TensorFlow 2.12.1 takes, or train with `manyfit.fit`."
)
_CHANGED = (
    f"TensorFlow {_COPY}, because the task has written to it. Change the array in the caller "
    "(`x /= 255`), or in the model (`keras.layers.Rescaling`)."
)
_LAYOUT = (
    f"TensorFlow {_COPY}, because this view of it is not C-contiguous, or does not start at a "
    "multiple of 64 bytes. In the caller, give the view memory of its own: "
    "`part = manyfit.share(part.copy())`."
)
_CONVERTED = (
    f"TensorFlow {_COPY}, to make one tensor of it. Give the array itself to `model.fit`, "
    "`evaluate` or `predict`, or outside any graph to `tf.data.Dataset.from_tensor_slices`. Where "
    "that is what copies, convert a batch at a time: `for i in range(0, len(x), 32): "
    "model.train_on_batch(x[i:i + 32], y[i:i + 32])`."
)
_CAST = (
    f"Keras {_COPY}, to turn it into {{0}}. In the caller, share it as that type: "
    "`x = manyfit.share(x.astype('{0}'))`."
)

_given: set[str] = set()


def before_tensorflow_copies(value: object) -> None:
    if is_from_caller(value, at_least=_LARGE):
        array: Any = value
        if not NUMPY_CAN_LEND:
            _warn(_OLD_NUMPY, array)
        elif original_of(array) is None:
            _warn(_CHANGED, array)
        else:
            _warn(_CONVERTED if has_tensor_layout(array) else _LAYOUT, array)


def _warn(text: str, array: NDArray[Any]) -> None:
    if text in _given:
        return
    _given.add(text)
    note(text)
    # The pool gives its warnings when the task ends, and this copy may be the worker's end.
    if available_memory()[0] < 2 * array.nbytes:
        print(f"manyfit: {text}", file=sys.stderr, flush=True)


def _hook_constants(module: Any) -> None:
    """`tf.constant` and `tf.convert_to_tensor` end here, in a graph too."""
    stock: Any = getattr(module, "_constant_impl", None)
    if stock is None:
        return

    @functools.wraps(stock)
    def _constant_impl(value: Any, *args: Any, **kwargs: Any) -> Any:
        before_tensorflow_copies(value)
        return stock(value, *args, **kwargs)

    module._constant_impl = _constant_impl


def _hook_casts(module: Any) -> None:
    """On every backend, Keras 3 casts a whole array of floats to `floatx`."""
    sliceable: Any = getattr(module, "NumpySliceable", None)
    stock: Any = getattr(sliceable, "cast", None)
    if stock is None:
        return

    def cast(x: Any, dtype: Any) -> Any:
        if is_from_caller(x, at_least=_LARGE):
            _warn(_CAST.format(dtype), x)
        return stock(x, dtype)

    sliceable.cast = staticmethod(cast)


HOOKS = {
    "tensorflow.python.framework.constant_op": _hook_constants,
    "keras.src.trainers.data_adapters.array_slicing": _hook_casts,
}
