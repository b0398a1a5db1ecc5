"""What kind of thing a data argument is, told by the names of its classes: nothing is imported."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any

import numpy as np

from manyfit.serialization.module_origin import package_of


class Kind(enum.Enum):
    """The data sets, which bring their own targets."""

    PY_DATASET = "a PyDataset"
    TF_DATASET = "a tf.data.Dataset"
    TORCH_LOADER = "a DataLoader"
    TORCH_STREAM = "an IterableDataset"
    TORCH_ROWS = "a torch Dataset"
    GENERATOR = "a generator"
    #: It gets no pipeline, or has one already.
    OTHER = "a data set"


_KINDS = (
    (Kind.PY_DATASET, "keras", ("PyDataset", "Sequence")),
    (Kind.TF_DATASET, "tensorflow", ("DatasetV2",)),
    (Kind.TORCH_LOADER, "torch", ("DataLoader",)),
    (Kind.TORCH_STREAM, "torch", ("IterableDataset",)),
    (Kind.TORCH_ROWS, "torch", ("Dataset",)),
    (Kind.OTHER, "manyfit", ("DatasetClient",)),
    (Kind.OTHER, "grain", ("MapDataset", "IterDataset", "DataLoader")),
    (Kind.OTHER, "keras", ("DataAdapter", "DatasetCreator")),
    (Kind.OTHER, "tensorflow", ("DistributedDataset", "DistributedDatasetsFromFunction")),
)


def kind_of(value: object) -> Kind | None:
    """None for what is no data set."""
    for kind, package, names in _KINDS:
        if is_a(value, package, *names):
            return kind
    return Kind.GENERATOR if isinstance(value, Iterator) and not hasattr(value, "read") else None


def is_a(value: object, package: str, *names: str) -> bool:
    return any(
        base.__name__ in names and package_of(base).removeprefix("tf_") == package
        for base in type(value).__mro__
    )


def is_sparse_or_ragged(value: object) -> bool:
    is_sparse = str(type(value).__module__).startswith(("scipy.sparse", "jax.experimental.sparse"))
    return is_sparse or is_a(value, "tensorflow", "RaggedTensor", "SparseTensor")


def is_written_out(items: Any) -> bool:
    """Whether a list is itself the data, as `[0, 1, 1]` is, and no list of arrays."""
    while isinstance(items, tuple | list) and items:
        items = items[0]
    return isinstance(items, int | float | str | bytes | np.generic)


def as_array(value: Any) -> np.ndarray[Any, Any]:
    """A tensor of any framework, on any device, without a copy where that can be."""
    if is_a(value, "torch", "Tensor"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # NumPy has none.
            value = value.float()
    return np.asarray(value)
