"""Tells what kind of data a value is by the names of its classes, so nothing is imported."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any

import numpy as np

from manyfit.serialization.module_origin import package_of


class Kind(enum.Enum):
    """The kinds of data sets, which make their own batches and bring their own targets."""

    PY_DATASET = "a PyDataset"
    TF_DATASET = "a tf.data.Dataset"
    TORCH_LOADER = "a DataLoader"
    TORCH_STREAM = "an IterableDataset"
    TORCH_ROWS = "a torch Dataset"
    GENERATOR = "a generator"
    #: A data set that Keras gets as it is, since it needs no pipeline or has one already.
    OTHER = "a data set"


#: Each kind with the package and the names of its classes. The first row that matches counts.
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
    """Return the kind of a data set, or None for anything else, such as an array."""
    for kind, package, names in _KINDS:
        if is_a(value, package, *names):
            return kind
    return Kind.GENERATOR if isinstance(value, Iterator) and not hasattr(value, "read") else None


def is_a(value: object, package: str, *names: str) -> bool:
    """Tell whether a value's class, or a base of it, has one of these names in this package."""
    return any(
        base.__name__ in names and package_of(base).removeprefix("tf_") == package
        for base in type(value).__mro__
    )


def is_sparse_or_ragged(value: object) -> bool:
    is_sparse = str(type(value).__module__).startswith(("scipy.sparse", "jax.experimental.sparse"))
    return is_sparse or is_a(value, "tensorflow", "RaggedTensor", "SparseTensor")


def is_written_out(items: Any) -> bool:
    """Tell whether a list is itself the data, as `[0, 1, 1]` is, and no list of arrays."""
    while isinstance(items, tuple | list) and items:
        items = items[0]
    return isinstance(items, int | float | str | bytes | np.generic)
