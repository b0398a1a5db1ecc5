"""Importing Keras in a worker, without what Keras imports only in case it is needed.

Where they are installed, it imports Matplotlib for its galleries, SciPy for audio files, and
scikit-learn with pandas for its wrappers. That is up to half of the time, in every worker.
"""

from __future__ import annotations

import builtins
import contextlib
import gc
import importlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from manyfit.runs.framework import import_keras

_SPLASH = "jax.experimental.pallas.ops.tpu.splash_attention"
_CAN_WAIT = {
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


def import_keras_quickly() -> None:
    """A framework is a million objects that stay. Scanning them for garbage costs seconds."""
    gc.disable()
    try:
        with _putting_off():
            import_keras()
        gc.freeze()
    finally:
        gc.enable()


@contextlib.contextmanager
def _putting_off() -> Iterator[None]:
    """Only Keras's own import statements get a stand-in, and `sys.modules` never holds one."""
    stock: Any = builtins.__import__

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
            and _CAN_WAIT.issuperset([f"{name}.{each}" for each in fromlist or ()] or [name])
            and str((globals or {}).get("__name__")).partition(".")[0] == "keras"
            and importlib.util.find_spec(package)
        ):
            return _StandIn(name if fromlist else package)
        return stock(name, globals, locals, fromlist, level)

    builtins.__import__ = import_
    try:
        yield
    finally:
        if builtins.__import__ is import_:  # Else a library has wrapped it, and still calls it.
            builtins.__import__ = stock


class _StandIn(ModuleType):
    """Imports the module of its name when something of that is used."""

    def __getattr__(self, attribute: str) -> Any:
        if (inner := f"{self.__name__}.{attribute}") in _CAN_WAIT:
            return _StandIn(inner)
        return getattr(importlib.import_module(self.__name__), attribute)
