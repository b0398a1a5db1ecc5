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
from manyfit.serialization.zero_copy.tensors import can_lend, tensor_over


def _hook_datasets(tf: Any) -> None:
    dataset = getattr(getattr(tf, "data", None), "Dataset", object)
    if isinstance(vars(dataset).get("from_tensor_slices"), staticmethod):
        for patch in (patches.FROM_TENSOR_SLICES, patches.FROM_TENSORS):
            patch.install(lambda make: staticmethod(_lending(make)), dataset)


def _lending(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_in_place(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        lent: list[Any] = []
        dataset = make(_lend(tensors, lent), *args, **kwargs)
        return _inside_a_scalar(dataset) if lent else dataset

    return make_in_place


def _inside_a_scalar(dataset: Any) -> Any:
    """The same elements. Turning the optimizer off instead would change what `shuffle` gives."""
    import tensorflow as tf

    unwrap = tf.autograph.experimental.do_not_convert(lambda inner: inner)
    elements = tf.data.Dataset.from_tensors(dataset).flat_map(unwrap)
    return elements.apply(tf.data.experimental.assert_cardinality(dataset.cardinality()))


def _lend(value: Any, lent: list[Any]) -> Any:
    """Lists are left alone: to `tf.data` a list is no structure, but a tensor to be stacked."""
    if type(value) is dict:
        return {key: _lend(item, lent) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(_lend(item, lent) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_lend(item, lent) for item in value)
    handle = original_of(value) if can_lend() else None
    tensor = None if handle is None else tensor_over(_expendable_view(handle))
    if tensor is None:
        return value
    lent.append(tensor)
    return tensor


def _expendable_view(handle: Handle) -> NDArray[Any]:
    """Copy-on-write where that is free.

    These tensors reach the user's code, where `tf.raw_ops.InplaceAdd` and its like write to any
    memory, and would crash on a read-only page. But Windows, whose segments have no descriptor,
    reserves room for a whole copy of such a view, and Linux refuses one larger than its memory.
    """
    if handle.segment.descriptor is not None:
        with contextlib.suppress(MemoryError, OSError):
            return handle.private_view()
    return handle.view()


HOOKS = {"tensorflow": _hook_datasets}
