"""Finds the paths in a data set, which TensorFlow and image decoders open unseen by Python."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

from manyfit.training.inspection.file_use import LONGEST_PATH
from manyfit.training.inspection.fingerprints.values import texts_held_by
from manyfit.training.spec import nest
from manyfit.training.spec.kinds import is_a

#: A graph may join a path from a folder, a name and a suffix. So many constants are tried as those.
_MOST_AFFIXES = 16


def paths_in(dataset: Any) -> list[str]:
    """Return texts among which are the paths of a data set's files."""
    if is_a(dataset, "tensorflow", "DatasetV2"):
        return _in_graph(dataset)
    return texts_held_by(dataset)


def _in_graph(dataset: Any) -> list[str]:
    """Return the paths that the string tensors of a `tf.data.Dataset` form, alone or joined."""
    columns = [[*map(os.fsdecode, texts)] for texts in _texts_of(dataset, set()) if len(texts)]
    affixes = ["", *dict.fromkeys(texts[0] for texts in columns if len(texts) == 1)]
    affixes = affixes[:_MOST_AFFIXES]
    prefixes = [*affixes, *(f"{each}/" for each in affixes if each)]
    paths = []
    for texts in columns:
        for prefix, suffix in itertools.product(prefixes, affixes):
            if any(_is_file(prefix + text + suffix) for text in (texts[0], texts[-1])):
                paths += [prefix + text + suffix for text in texts]
                break
    return paths


def _texts_of(dataset: Any, seen: set[int]) -> Iterator[Any]:
    """Yield each string tensor of a `tf.data.Dataset` and of its functions, flattened."""
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    tf = sys.modules["tensorflow"]
    values = nest.leaves([*vars(dataset).values()])
    for function in (each.function for each in dataset._functions()):
        values += function.captured_inputs
        graph = function.graph.as_graph_def()
        nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
        yield from (node.attr["value"].tensor.string_val for node in nodes if node.op == "Const")
    if type(dataset).__name__ == "_LoadDataset":
        folder = os.fsdecode(dataset._path)
        yield [os.path.join(at, name) for at, _, names in os.walk(folder) for name in names]
    for value in values:
        if isinstance(value, tf.data.Dataset):
            yield from _texts_of(value, seen)
        elif isinstance(value, tf.Tensor) and value.dtype == tf.string and hasattr(value, "numpy"):
            yield tf.reshape(value, [-1]).numpy()
    for source in dataset._inputs():
        yield from _texts_of(source, seen)


def _is_file(path: str) -> bool:
    return len(path) < LONGEST_PATH and os.path.isfile(path)
