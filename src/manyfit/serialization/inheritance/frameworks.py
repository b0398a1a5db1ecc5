"""The settings of TensorFlow, JAX and PyTorch.

Which GPUs a worker sees, and how many threads it runs, are not among them: the pool decides that.
"""

from __future__ import annotations

import sys
from typing import Any

from manyfit.serialization.inheritance import keras_settings
from manyfit.serialization.inheritance.settings import (
    Library,
    Setting,
    Values,
    accessors,
    attribute,
)
from manyfit.serialization.inheritance.standard import plain_items
from manyfit.serialization.inheritance.torch_precision import FLOAT32_PRECISION

# TensorFlow


def _context() -> Any:
    return sys.modules["tensorflow.python.eager.context"].context()


def _switch(name: str, is_on: str, turn_on: str, turn_off: str) -> Setting:
    """Return a setting with one function for each direction, all given as `module:function`."""

    def call(path: str) -> Any:
        module, _, function = path.partition(":")
        return getattr(sys.modules[f"tensorflow.python.{module}"], function)()

    return Setting(name, lambda tf: call(is_on), lambda tf, on: call(turn_on if on else turn_off))


def _logical_devices(kind: str) -> list[Any]:
    layouts = _context()._virtual_device_map.items()
    return [[part.memory_limit for part in parts] for d, parts in layouts if d.device_type == kind]


def _split_cpu(tf: Any, layouts: list[Any]) -> None:
    for cpu, parts in zip(tf.config.list_physical_devices("CPU"), layouts, strict=False):
        layout = [tf.config.LogicalDeviceConfiguration() for _ in parts]
        tf.config.set_logical_device_configuration(cpu, layout)


def _set_eager(tf: Any, eager: bool) -> None:
    (tf.compat.v1.enable_eager_execution if eager else tf.compat.v1.disable_eager_execution)()


def _set_numpy_behavior(tf: Any, on: bool) -> None:
    if not on:
        raise RuntimeError("an earlier task turned it on, and TensorFlow cannot turn it off")
    tf.experimental.numpy.experimental_enable_numpy_behavior()


TENSORFLOW = Library(
    "tensorflow",
    Setting("logical CPUs", lambda tf: _logical_devices("CPU"), _split_cpu),
    Setting("current strategy", lambda tf: tf.distribute.has_strategy(), None),
    Setting("logical GPUs and their memory limits", lambda tf: _logical_devices("GPU"), None),
    Setting(
        "eager execution",
        lambda tf: bool(sys.modules["tensorflow.python.eager.context"].default_execution_mode),
        _set_eager,
    ),
    _switch(
        "enable_op_determinism",
        "framework.config:is_op_determinism_enabled",
        "framework.config:enable_op_determinism",
        "framework.config:disable_op_determinism",
    ),
    _switch(
        "v2 behavior",
        "tf2:enabled",
        "compat.v2_compat:enable_v2_behavior",
        "compat.v2_compat:disable_v2_behavior",
    ),
    accessors("config.functions_run_eagerly", "config.run_functions_eagerly"),
    accessors(
        "config.experimental.tensor_float_32_execution_enabled",
        "config.experimental.enable_tensor_float_32_execution",
    ),
    Setting(
        "config.optimizer.set_jit",
        lambda tf: _context()._optimizer_jit,
        lambda tf, on: tf.config.optimizer.set_jit(on),
    ),
    Setting(
        "config.optimizer.set_experimental_options",
        lambda tf: dict(_context()._optimizer_experimental_options),
        lambda tf, options: tf.config.optimizer.set_experimental_options(options),
    ),
    Setting(
        "config.set_soft_device_placement",
        lambda tf: _context()._soft_device_placement,
        lambda tf, on: tf.config.set_soft_device_placement(on is not False),
    ),
    Setting(
        "experimental_enable_numpy_behavior",
        lambda tf: hasattr(tf.Tensor, "astype"),
        _set_numpy_behavior,
    ),
    Setting(
        "random.set_seed",
        lambda tf: _context()._seed,
        lambda tf, seed: _context()._set_global_seed(seed),
    ),
)

# JAX

#: These options are the pool's to set, or JAX reads them before a setting could be written.
_JAX_PINNED = ("jax_platform", "jax_cuda_visible", "jax_rocm_visible", "jax_backend_target")


class _JaxConfig(Library):
    """The settings of JAX, one for each option of `jax.config`."""

    _latest: tuple[object, Values] = (None, {})

    def read(self, module: Any) -> Values:
        values = module.config.values
        if values != self._latest[0]:
            options = {
                k: v for k, v in plain_items(values).items() if not k.startswith(_JAX_PINNED)
            }
            self._latest = (dict(values), options)
        return self._latest[1]

    def write(self, module: Any, name: str, value: object) -> None:
        try:
            module.config.update(name, value)
        except RuntimeError:  # Such as `jax_num_cpu_devices`, which is fixed once JAX has started.
            # If the default is wanted, it is a task that has set it, and a fork would keep it too.
            if value != (self._defaults or {}).get(name):
                raise


# PyTorch

#: These choose the kernel that an operation gets.
TORCH_KERNELS = (
    Setting(
        "use_deterministic_algorithms",
        lambda torch: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda torch, value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    FLOAT32_PRECISION,
    attribute("backends.cuda.matmul.allow_fp16_reduced_precision_reduction"),
    attribute("backends.cuda.matmul.allow_bf16_reduced_precision_reduction"),
    attribute("backends.cuda.matmul.allow_fp16_accumulation"),
    attribute("backends.cudnn.benchmark"),
    attribute("backends.cudnn.deterministic"),
    attribute("backends.cudnn.enabled"),
)
TORCH = Library(
    "torch",
    Setting(
        "set_default_dtype",
        lambda torch: str(torch.get_default_dtype()),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name.removeprefix("torch."))),
    ),
    accessors("is_grad_enabled", "set_grad_enabled"),
    accessors("is_anomaly_enabled", "set_anomaly_enabled"),
    *TORCH_KERNELS,
)

#: The settings of these libraries are put back after each task.
LIBRARIES = (
    TENSORFLOW,
    _JaxConfig("jax"),
    TORCH,
    *keras_settings.LIBRARIES,
)
