"""Measures a trial's GPU memory and its speed, by which the scheduler packs trials."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit.devices.placement import CONTEXT_BYTES
from manyfit.scheduler.events import Measured
from manyfit.system.memory import available_memory
from manyfit.system.process.usage import private_memory
from manyfit.training.compat.keras_api import BACKEND

#: The first measurement comes early, since the GPU waits for it; the later ones are steadier.
_FIRST_SECONDS = 0.5
_LATER_SECONDS = 3.0


class Reading(NamedTuple):
    """The bytes that the framework holds on the fullest of this process's GPUs."""

    #: The most that was in use since the last reset. JAX cannot reset, and tells the present use.
    used: int
    #: What the framework has taken from the driver.
    pool: int


class Meter:
    """Measures one trial. Its speed is the rate of `tick`, which is called between steps."""

    def __init__(self, trial: int, attempt: int, send: Callable[[Measured], None]) -> None:
        self._trial, self._attempt, self._send = trial, attempt, send
        self._pool_before = read_memory(reset=True).pool
        self._used = self._ticks = 0
        self._since = math.inf
        self._speed: float | None = None

    def tick(self) -> None:
        now = time.monotonic()
        self._ticks += 1
        if self._since == math.inf:
            if self._ticks == 2:  # The first step compiles.
                self._ticks, self._since = 0, now
        elif now - self._since >= (_FIRST_SECONDS if self._speed is None else _LATER_SECONDS):
            self._speed = self._ticks / (now - self._since)
            self.report()
            self._ticks, self._since = 0, time.monotonic()

    def report(self) -> None:
        """Send the trial's memory and its last speed to the coordinator."""
        used, pool = read_memory()
        self._used = max(self._used, used)
        # In a warm worker the pool may be an earlier trial's, and then says nothing of this one.
        peak = pool if pool > self._pool_before else self._used
        self._send(
            Measured(
                self._trial,
                self._attempt,
                peak=peak + CONTEXT_BYTES,
                held=pool + CONTEXT_BYTES,
                speed=self._speed,
                host_room=available_memory(with_swap=False)[0] // private_memory(),
            )
        )


def read_memory(*, reset: bool = False) -> Reading:
    readings = _READERS[BACKEND](sys.modules[BACKEND], reset) or [Reading(0, 0)]
    return Reading(max(r.used for r in readings), max(r.pool for r in readings))


def _read_jax(jax: Any, reset: bool) -> list[Reading]:
    all_stats = filter(None, (device.memory_stats() for device in jax.local_devices()))
    return [
        Reading(stats["bytes_in_use"], max(stats.get("pool_bytes", 0), stats["peak_bytes_in_use"]))
        for stats in all_stats
    ]


def _read_torch(torch: Any, reset: bool) -> list[Reading]:
    cuda = torch.cuda
    gpus = range(cuda.device_count() if cuda.is_initialized() else 0)
    if reset and gpus:
        cuda.empty_cache()
        for gpu in gpus:
            cuda.reset_peak_memory_stats(gpu)
    return [Reading(cuda.max_memory_allocated(gpu), cuda.max_memory_reserved(gpu)) for gpu in gpus]


_tensorflow_pools: dict[str, int] = {}


def _read_tensorflow(tf: Any, reset: bool) -> list[Reading]:
    """Read each GPU, and estimate TensorFlow's pool, which is not told but grows by doubling."""
    readings = []
    for gpu in (f"GPU:{n}" for n in range(len(tf.config.list_logical_devices("GPU")))):
        peak = tf.config.experimental.get_memory_info(gpu)["peak"]
        pool = _tensorflow_pools[gpu] = max(_tensorflow_pools.get(gpu, 0), 1 << peak.bit_length())
        readings.append(Reading(peak, pool))
        if reset:
            tf.config.experimental.reset_memory_stats(gpu)
    return readings


_READERS = {"jax": _read_jax, "tensorflow": _read_tensorflow, "torch": _read_torch}
