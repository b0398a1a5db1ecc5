"""Keeps a worker to its devices and its memory when a task, written for a plain pool, chooses."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from manyfit.devices import limits
from manyfit.serialization.import_hooks import when_imported
from manyfit.system.memory import format_bytes
from manyfit.workers import patches
from manyfit.workers.gpu_check import watch_for_fallback
from manyfit.workers.memory_limits import enforce_limit

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_GPU = re.compile(r"gpu:(\d+)", re.IGNORECASE)


class Pin:
    """Guards the variables and `tf.device`, and notes each choice that it overrules."""

    def __init__(self, devices: tuple[str, ...], cpu_builds: frozenset[str]) -> None:
        self._devices = devices
        self._gpus = sum(device != "cpu" for device in devices)
        self._pinned = {_VARIABLE: os.environ[_VARIABLE]}
        self._warning: str | None = None
        self._limit = limits.limit_in(os.environ)
        if self._limit is not None:
            self._pinned |= {name: os.environ.get(name, "") for name in limits.JAX_FRACTIONS}
            enforce_limit(self._limit, limits.fraction_in(os.environ), self._overrule_memory)
        self._guard_variables()
        when_imported("tensorflow", self._guard_tensorflow)
        if self._gpus:
            watch_for_fallback(devices, cpu_builds)

    def after_task(self) -> str | None:
        """Put back the pinned variables, and return a warning if the task was overruled."""
        for name, value in self._pinned.items():
            if value:
                os.environ.setdefault(name, value)
        warning, self._warning = self._warning, None
        return warning

    def _overrule_device(self, choice: str) -> None:
        self._warning = (
            f"A task chose its own device with {choice}, but its worker is pinned to "
            f"{', '.join(self._devices)}, and the pin wins. To choose GPUs, pass `devices` to the "
            "pool; manyfit.current().devices tells a task where it runs."
        )

    def _overrule_memory(self, choice: str) -> None:
        self._warning = (
            f"A task chose its own share of a GPU with {choice}, but its worker is limited to "
            f"{format_bytes(self._limit or 0)}, and the limit wins. For more, lower `per_gpu`."
        )

    def _kept(self, name: Any, value: Any) -> Any:
        """Return the value that a variable gets when a task assigns this one."""
        name = os.fsdecode(name) if isinstance(name, bytes) else name
        if name not in self._pinned:
            return value
        value, pinned = os.fsdecode(value), self._pinned[name]
        if value != pinned and name != _VARIABLE:
            self._overrule_memory(f"{name}={value!r}")
        elif value != pinned and (self._gpus or value not in ("", "-1")):
            self._overrule_device(f"{name}={value!r}")
        return pinned

    def _guard_variables(self) -> None:
        pinned, kept = self._pinned, self._kept
        putenv = os.putenv
        environ: Any = type(os.environ)

        class PinnedEnviron(environ):
            def __setitem__(self, name: str, value: str) -> None:
                super().__setitem__(name, kept(name, value))

            def __delitem__(self, name: str) -> None:
                super().__delitem__(name)
                if name in pinned:
                    # Unset, it would show every GPU. Only CUDA's copy is put back now, since
                    # `os.environ.clear()` goes on until the mapping is empty.
                    putenv(name, pinned[name])

        def pinned_putenv(name: Any, value: Any, /) -> None:
            putenv(name, kept(name, value))

        patches.ENVIRON_CLASS.install(lambda _: PinnedEnviron)
        patches.PUTENV.install(lambda _: pinned_putenv)

    def _guard_tensorflow(self, tf: Any) -> None:
        patches.TF_DEVICE.install(self._redirected, tf)
        patches.TF_V1_DEVICE.install(self._redirected, tf.compat.v1)

    def _redirected(self, device: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(device)
        def pinned_device(*args: Any, **kwargs: Any) -> Any:
            (name,) = (*args, *kwargs.values())
            gpu = _GPU.search(name) if isinstance(name, str) else None
            # A worker's frameworks count its GPUs from 0, so a number below their count is its own.
            if gpu is None or int(gpu[1]) < self._gpus:
                return device(name)
            self._overrule_device(f"tf.device({name!r})")
            return device(_GPU.sub("GPU:0" if self._gpus else "CPU:0", name))

        return pinned_device
