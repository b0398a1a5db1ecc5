"""Has TensorFlow read a worker's shared arrays in place, which it would copy twice over.

    originals  which arrays came from the caller, and where they lie
    tensors    tensors over that memory
    datasets   the hook in `tf.data.Dataset.from_tensor_slices` and `from_tensors`
    adapters   the hooks in Keras's `fit`, `evaluate` and `predict`
    patches    the attributes that those hooks replace

The arrays stay plain `ndarray`s, and no hook imports a framework. A hook that does not recognise
its library, or its input, leaves both alone.
"""

import functools

from manyfit.serialization.import_hooks import when_imported
from manyfit.serialization.zero_copy import adapters, datasets
from manyfit.serialization.zero_copy.originals import remember_snapshot

__all__ = ["install", "remember_snapshot"]


@functools.cache
def install() -> None:
    """Hook the libraries that are imported now, and the others when they are."""
    for hooks in (datasets.HOOKS, adapters.HOOKS):
        for module, hook in hooks.items():
            when_imported(module, hook)
