"""Makes it an error when a worker has a GPU and its framework falls back to the CPU.

A task is stopped at the first sign that it computes with such a framework, and no sooner: by
then it has configured its devices. Importing one is no such sign, and nor is reading data with it.

Where nobody has named the GPUs, a build without CUDA is not stopped, and the caller is told of it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from manyfit.devices.frameworks import (
    TITLES,
    diagnose,
    gpus_are_simulated,
    gpus_seen,
    has_cuda_build,
)
from manyfit.serialization.import_hooks import imported, when_imported
from manyfit.serialization.inheritance import keras_backend
from manyfit.workers import patches

#: The GPUs that this process was given, if it is a worker.
_given: tuple[str, ...] = ()
#: The frameworks that were used, and saw a GPU.
_seeing_a_gpu: set[str] = set()
#: The frameworks that may compute on the CPU, and those of them that have.
_cpu_builds: frozenset[str] = frozenset()
fell_back: set[str] = set()


class GpuNotSeen(RuntimeError):
    """A worker was given a GPU, and its framework sees only the CPU."""


def require_gpu() -> None:
    """Raise if this worker has GPUs that Keras's backend, or else every framework, cannot see.

    Only imported frameworks count. This starts their devices, so configure those first.
    """
    if not _given:
        return
    backend = _backend_in_use()
    names = [backend] if backend else [name for name in TITLES if imported(name)]
    if names and not any(map(gpus_seen, names)):
        _stop(names[0])


def watch_for_fallback(devices: tuple[str, ...], cpu_builds: frozenset[str]) -> None:
    global _given, _cpu_builds
    if not gpus_are_simulated():
        _given, _cpu_builds = devices, cpu_builds
        when_imported("tensorflow", _watch_tensorflow)
        when_imported("jax", _watch_jax)
        when_imported("torch", _watch_torch)


def _watch_tensorflow(tf: Any) -> None:
    """Check at a trainable variable; and at any operation, if no other framework could work."""
    variables = sys.modules["tensorflow.python.ops.resource_variable_ops"]
    variable = variables.BaseResourceVariable
    context = sys.modules["tensorflow.python.eager.context"].Context
    make, start = variable.__init__, context.ensure_initialized

    @functools.wraps(make)
    def checked_make(self: Any, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        # The result of an assignment calls itself trainable, whatever the variable is.
        if self.trainable and not isinstance(self, variables._UnreadVariable):
            _check("tensorflow")

    @functools.wraps(start)
    def checked_start(self: Any) -> None:
        if not self._initialized:
            _check("tensorflow")
        start(self)

    patches.TF_VARIABLE.install(lambda _: checked_make, variable)
    if keras_backend() == "tensorflow" and not any(map(has_cuda_build, ("jax", "torch"))):
        patches.TF_START.install(lambda _: checked_start, context)


def _watch_jax(jax: Any) -> None:
    """Check when JAX has started its devices, which its first operation does."""
    bridge: Any = sys.modules["jax._src.xla_bridge"]
    start = bridge.backends

    @functools.wraps(start)
    def checked_start() -> Any:
        backends = start()
        patches.JAX_BACKENDS.install(lambda _: start, bridge)  # The check asks for them too.
        try:
            # Past JAX's caches: this runs inside them, and the next task has to be stopped too.
            _check("jax", lambda _: bridge._get_backend_uncached().platform != "cpu")
        except GpuNotSeen:
            patches.JAX_BACKENDS.install(lambda _: checked_start, bridge)
            raise
        return backends

    patches.JAX_BACKENDS.install(lambda _: checked_start, bridge)


def _watch_torch(torch: Any) -> None:
    """Check at a parameter, which is what a module's or a Keras layer's weight is."""
    make = torch.nn.Parameter.__new__

    @functools.wraps(make)
    def checked_make(cls: type, *args: Any, **kwargs: Any) -> Any:
        _check("torch")
        if "torch" in _seeing_a_gpu:
            patches.TORCH_PARAMETER.install(lambda _: staticmethod(make), torch.nn.Parameter)
        return make(cls, *args, **kwargs)

    patches.TORCH_PARAMETER.install(lambda _: staticmethod(checked_make), torch.nn.Parameter)


def _check(name: str, sees_a_gpu: Callable[[str], object] = gpus_seen) -> None:
    if name in _seeing_a_gpu:
        return
    if sees_a_gpu(name):
        _seeing_a_gpu.add(name)
    elif name == _backend_in_use() or not any(_has_gpu(other) for other in TITLES if other != name):
        _stop(name)


def _stop(name: str) -> None:
    """Raise that a framework sees no GPU, or only note it if its CPU build is allowed."""
    if name not in _cpu_builds:
        raise _error(name)
    fell_back.add(name)


def _has_gpu(name: str) -> bool:
    """Return whether a framework can be doing the work. Asking JAX would start its devices."""
    return name in _seeing_a_gpu or bool(name != "jax" and imported(name) and gpus_seen(name))


def _backend_in_use() -> str | None:
    backend = keras_backend()
    return backend if "keras" in sys.modules and backend in TITLES and imported(backend) else None


def _error(name: str) -> GpuNotSeen:
    cause, remedy = diagnose(name)
    return GpuNotSeen(
        f"This worker was given {', '.join(_given)}, but {TITLES[name]} sees only the CPU: "
        f'{cause}.\n{remedy}\nTo run on the CPU, pass devices="cpu". `manyfit doctor` shows what '
        "each framework sees."
    )
