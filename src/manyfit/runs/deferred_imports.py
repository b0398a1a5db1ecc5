"""Puts off what Keras imports only in case it is needed.

Where they are installed, Keras imports Matplotlib for its galleries, SciPy for audio files, and
scikit-learn with pandas for its wrappers. That is up to half of the time.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from manyfit.runs import patches

_SPLASH = "jax.experimental.pallas.ops.tpu.splash_attention"
#: The modules that Keras gets only when it first uses them.
_DEFERRED = {
    "IPython",
    "keras.wrappers",
    "matplotlib.patches",
    "matplotlib.pyplot",
    "requests",
    "scipy.io.wavfile",
    "scipy.signal",
    f"{_SPLASH}.splash_attention_kernel",
    f"{_SPLASH}.splash_attention_mask",
}


@contextlib.contextmanager
def deferring_imports() -> Iterator[None]:
    """Give Keras's own import statements a `_LazyModule`, which `sys.modules` never holds."""

    def import_(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        package = name.partition(".")[0]
        if (
            not level
            and _DEFERRED.issuperset([f"{name}.{each}" for each in fromlist or ()] or [name])
            and str((globals or {}).get("__name__")).partition(".")[0] == "keras"
            and importlib.util.find_spec(package)
        ):
            return _LazyModule(name if fromlist else package)
        return stock(name, globals, locals, fromlist, level)

    stock = patches.IMPORT.install(lambda _: import_)
    try:
        yield
    finally:
        if builtins.__import__ is import_:  # Else a library has wrapped it, and still calls it.
            patches.IMPORT.install(lambda _: stock)


class _LazyModule(ModuleType):
    """A stand-in that imports the module of its name when one of its attributes is used."""

    def __getattr__(self, attribute: str) -> Any:
        if (inner := f"{self.__name__}.{attribute}") in _DEFERRED:
            return _LazyModule(inner)
        return getattr(importlib.import_module(self.__name__), attribute)
