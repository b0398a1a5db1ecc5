"""Has TensorFlow and PyTorch keep to a worker's memory limit. JAX reads its own from a variable.

The limit is handed over as a framework starts its devices, not as it is imported. Until then a
task can configure them as it would anywhere, and a worker that needs no GPU starts no CUDA.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from manyfit.serialization.import_hooks import when_imported
from manyfit.workers import patches

#: Is called with a description of the call by which a task asked for more than the limit.
Overrule = Callable[[str], None]


def enforce_limit(limit: int, fraction: float | None, overrule: Overrule) -> None:
    """Limit each framework to `limit` bytes on each GPU, once it is imported.

    `fraction` is the same limit as a share of the GPU, if that is known.
    """
    when_imported("tensorflow", lambda tf: _limit_tensorflow(max(1, limit >> 20), overrule))
    if fraction is not None:
        when_imported("tensorflow", lambda tf: _limit_sessions(fraction))
    when_imported("torch", lambda torch: _limit_torch(torch.cuda, limit, overrule))


def _limit_tensorflow(megabytes: int, overrule: Overrule) -> None:
    """Limit the eager context's GPUs, as `set_logical_device_configuration` would."""
    context = sys.modules["tensorflow.python.eager.context"].Context
    compute = context._compute_gpu_options

    def limited_options(self: Any) -> Any:
        options = compute(self)
        layouts = options.experimental.virtual_devices
        for _ in range(len(layouts), len(self.get_visible_devices("GPU"))):
            layouts.add()
        for layout in layouts:
            parts = list(layout.memory_limit_mb) or [megabytes]
            if sum(parts) > megabytes:
                overrule("set_logical_device_configuration")
                parts = [part * megabytes // sum(parts) for part in parts]
            layout.memory_limit_mb[:] = parts
        return options

    patches.TF_GPU_OPTIONS.install(lambda _: limited_options, context)


def _limit_sessions(fraction: float) -> None:
    """Limit the sessions that have a config of their own."""
    session = sys.modules["tensorflow.python.client.session"].BaseSession
    start = session.__init__

    @functools.wraps(start)
    def limited_start(self: Any, target: str = "", graph: Any = None, config: Any = None) -> None:
        if hasattr(config, "gpu_options") and not config.gpu_options.experimental.virtual_devices:
            config = copy.deepcopy(config)
            own = config.gpu_options.per_process_gpu_memory_fraction
            config.gpu_options.per_process_gpu_memory_fraction = min(own or fraction, fraction)
        start(self, target, graph, config)

    patches.TF_SESSION.install(lambda _: limited_start, session)


def _limit_torch(cuda: Any, limit: int, overrule: Overrule) -> None:
    """Limit PyTorch's allocator when CUDA starts, and cap the fractions that a task sets."""
    set_fraction = cuda.set_per_process_memory_fraction

    def largest_fraction(device: Any) -> float:
        return float(min(1.0, limit / cuda.get_device_properties(device).total_memory))

    def limit_all() -> None:
        # Some versions make the device the current one, so the first comes last.
        for device in reversed(range(cuda.device_count())):
            set_fraction(largest_fraction(device), device)

    @functools.wraps(set_fraction)
    def set_limited_fraction(fraction: float, device: Any = None) -> None:
        most = largest_fraction(cuda.current_device() if device is None else device)
        if fraction > most:
            overrule(f"set_per_process_memory_fraction({fraction})")
        set_fraction(min(fraction, most), device)

    cuda._lazy_call(limit_all)
    patches.TORCH_MEMORY_FRACTION.install(lambda _: set_limited_fraction, cuda)
    patches.TORCH_MEMORY_FRACTION_AT_ITS_SOURCE.install(lambda _: set_limited_fraction, cuda.memory)
