"""Has `tf.data.Dataset.from_tensor_slices` and `from_tensors` take the caller's arrays in place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from manyfit.data import Handle
from manyfit.serialization.zero_copy import patches
from manyfit.serialization.zero_copy.originals import original_of
from manyfit.serialization.zero_copy.tensors import can_read_in_place, tensor_over


def _hook_datasets(tf: Any) -> None:
    dataset = getattr(getattr(tf, "data", None), "Dataset", object)
    if isinstance(vars(dataset).get("from_tensor_slices"), staticmethod):
        for patch in (patches.FROM_TENSOR_SLICES, patches.FROM_TENSORS):
            patch.install(lambda make: staticmethod(_reading_in_place(make)), dataset)


def _reading_in_place(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_in_place(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        made: list[Any] = []
        dataset = make(_as_tensors(tensors, made), *args, **kwargs)
        return _inside_a_scalar(dataset) if made else dataset

    return make_in_place


def _inside_a_scalar(dataset: Any) -> Any:
    """Return a dataset of the same elements, whose tensors the optimizer cannot see.

    Turning the optimizer off instead would change what `shuffle` gives.
    """
    import tensorflow as tf

    unwrap = tf.autograph.experimental.do_not_convert(lambda inner: inner)
    elements = tf.data.Dataset.from_tensors(dataset).flat_map(unwrap)
    return elements.apply(tf.data.experimental.assert_cardinality(dataset.cardinality()))


def _as_tensors(value: Any, made: list[Any]) -> Any:
    """Replace the caller's arrays in a structure by tensors over them, and add those to `made`.

    Lists are left alone: to `tf.data` a list is no structure, but a tensor to be stacked.
    """
    if type(value) is dict:
        return {key: _as_tensors(item, made) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(_as_tensors(item, made) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_as_tensors(item, made) for item in value)
    handle = original_of(value) if can_read_in_place() else None
    tensor = None if handle is None else tensor_over(_private_view_if_free(handle))
    if tensor is None:
        return value
    made.append(tensor)
    return tensor


def _private_view_if_free(handle: Handle) -> NDArray[Any]:
    """Return a copy-on-write view where that costs nothing, and else a read-only one.

    These tensors reach the user's code, where `tf.raw_ops.InplaceAdd` and its like write to any
    memory, and would crash on a read-only page. But Windows, whose segments have no descriptor,
    reserves room for a whole copy of such a view, and Linux refuses one larger than its memory.
    """
    if handle.segment.descriptor is not None:
        with contextlib.suppress(MemoryError, OSError):
            return handle.private_view()
    return handle.view()


HOOKS = {"tensorflow": _hook_datasets}
