"""Environment variables, and the Keras backend that one of them chooses."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import sys
from collections.abc import Mapping

from manyfit.serialization.module_origin import GENERATION, GENERATION_VARIABLE

#: Variables that are read once, when a process or a framework starts. A change takes a new worker.
#: The pool's device pin and thread budget are among them, so nothing here can undo those.
_READ_ONCE = (
    *("CUDA", "NCCL_", "NVIDIA_", "HIP_", "ROCR_", "LD_", "DYLD_", "PYTHON", "MANYFIT_"),
    *("OMP_", "MKL_", "OPENBLAS_", "VECLIB_", "NUMEXPR_", "PJRT_"),
    *("KERAS_", "TF_", "JAX_", "XLA_", "TORCH", "PYTORCH_"),
)
#: Frameworks set these as they are imported, in a worker too. They are no reason to replace it.
_SET_BY_IMPORTS = ("TF_CPP_MIN_LOG_LEVEL", "TF_FORCE_GPU_ALLOW_GROWTH", "TORCHINDUCTOR_CACHE_DIR")
_DEFAULT_BACKEND = "tensorflow"
#: Forked workers agree on the order of `set(labels)`. So do ours, though not with their caller,
#: whose own seed cannot be asked for. It is fixed, so that a resumed trial keeps its order.
_HASH_SEED = "1"

_latest: tuple[object, str | None, dict[str, str]] = (None, None, {})


def keras_backend() -> str:
    """Return the backend that this process uses, or would, without importing a framework."""
    return (
        _imported_backend() or os.environ.get("KERAS_BACKEND") or _configured_backend(_keras_home())
    )


def capture() -> dict[str, str]:
    """Return the environment for a worker, as the same object while nothing changes."""
    global _latest
    raw = getattr(os.environ, "_data", None) or dict(os.environ)  # Decoding takes 100 times longer.
    backend = _imported_backend()
    if (raw, backend) != _latest[:2]:
        ours = {"KERAS_BACKEND": keras_backend(), GENERATION_VARIABLE: str(GENERATION + 1)}
        _latest = (dict(raw), backend, {"PYTHONHASHSEED": _HASH_SEED, **os.environ, **ours})
    return _latest[2]


def needs_restart(old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    changed = () if old is new else {name for name, _ in old.items() ^ new.items()}
    return any(name.startswith(_READ_ONCE) and name not in _SET_BY_IMPORTS for name in changed)


def apply(old: Mapping[str, str], new: Mapping[str, str]) -> None:
    """Make here the changes that the caller made, and leave those of the initializer."""
    for name in {name for name, _ in old.items() ^ new.items()}:
        if name.startswith(_READ_ONCE):
            continue
        if name in new:
            os.environ[name] = new[name]
        else:
            os.environ.pop(name, None)


def _imported_backend() -> str | None:
    config = sys.modules.get("keras.src.backend.config")
    if config is not None:
        backend: str | None = getattr(config, "_BACKEND", None)
        return backend
    return _DEFAULT_BACKEND if "keras.backend_config" in sys.modules else None  # Keras 2


def _keras_home() -> str:
    return os.environ.get("KERAS_HOME") or os.path.expanduser(os.path.join("~", ".keras"))


def _configured_backend(home: str) -> str:
    try:
        with open(os.path.join(home, "keras.json")) as file:
            backend = json.load(file)["backend"]
    except (OSError, ValueError, LookupError, TypeError):
        backend = _DEFAULT_BACKEND
    # Keras writes its default into that file, so the default there is nobody's choice.
    return _installed_backend() if backend == _DEFAULT_BACKEND else str(backend)


@functools.cache
def _installed_backend() -> str:
    for name in (_DEFAULT_BACKEND, "jax", "torch"):
        if sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None:
            return name
    return _DEFAULT_BACKEND
