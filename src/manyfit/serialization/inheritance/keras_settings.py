"""The settings of Keras 3 and of Keras 2, and the custom objects registered with them."""

from __future__ import annotations

import sys
from typing import Any

from manyfit.serialization.inheritance.pickled import Pickled, noting_failure
from manyfit.serialization.inheritance.settings import Library, Setting, accessors

_PER_THREAD = (
    "flash_attention",
    "global_random_seed",
    "interactive_logging",
    "safe_mode_saving",
    "traceback_filtering",
)


def _keras_3_state() -> Any:
    return sys.modules["keras.src.backend.common.global_state"]


def _keras_2_module(keras: Any, name: str) -> Any:
    found = sys.modules.get(f"{keras.__name__}.src.{name}")  # Keras 2.13 moved its sources.
    return found or sys.modules[f"{keras.__name__}.{name}"]


def is_keras_3(keras: Any) -> bool:
    return keras.__name__ == "keras" and "keras.src.backend.common.global_state" in sys.modules


def _per_thread(name: str) -> Setting:
    return Setting(
        name,
        lambda keras: _keras_3_state().get_global_attribute(name),
        lambda keras, value: _keras_3_state().set_global_attribute(name, value),
    )


def _read_policy(keras: Any) -> str | None:
    # Not by the public getter, which would fix the policy at today's `floatx`.
    if is_keras_3(keras):
        policy = _keras_3_state().get_global_attribute("dtype_policy")
    else:
        policy = _keras_2_module(keras, "mixed_precision.policy")._global_policy
    return None if policy is None else str(policy.name)


def _write_policy(keras: Any, name: str | None) -> None:
    if not is_keras_3(keras):
        _keras_2_module(keras, "mixed_precision.policy").set_global_policy(name)
    elif name is None:
        _keras_3_state().set_global_attribute("dtype_policy", None)
    else:
        keras.config.set_dtype_policy(name)


def _read_x64_mode(keras: Any) -> str:
    if keras.backend.backend() == "tensorflow":  # A task may choose another backend.
        raise AttributeError("TensorFlow has one mode, which is nobody's choice")
    return str(keras.config.x64_mode())


def _write_x64_mode(keras: Any, mode: str) -> None:
    keras.config.set_x64_mode(mode)


def _custom_objects(keras: Any) -> dict[str, Any]:
    module_name = f"{keras.__name__}.src.saving.object_registration"
    module = sys.modules.get(module_name) or sys.modules.get(module_name.replace(".src", ""))
    objects: dict[str, Any] = (module or keras.utils).get_custom_objects()
    return objects


def _write_custom_objects(keras: Any, objects: dict[str, Pickled]) -> None:
    registry = _custom_objects(keras)
    private = vars(sys.modules[keras.utils.get_custom_objects.__module__])
    names = private.get("GLOBAL_CUSTOM_NAMES", private.get("_GLOBAL_CUSTOM_NAMES", {}))
    for name, pickled in objects.items():
        with noting_failure(f"Keras object `{name}`"):
            registry[name] = pickled.open()
            if ">" in name:  # From `register_keras_serializable`, which also names it in files.
                names[registry[name]] = name


def _distribution(keras: Any) -> str | None:
    distribution = _keras_3_state().get_global_attribute("distribution")
    return None if distribution is None else type(distribution).__name__


def _keras(name: str) -> Library:
    return Library(
        name,
        accessors("backend.floatx", "backend.set_floatx"),
        accessors("backend.epsilon", "backend.set_epsilon"),
        accessors("backend.image_data_format", "backend.set_image_data_format"),
        accessors("config.max_epochs", "config.set_max_epochs"),
        accessors("config.max_steps_per_epoch", "config.set_max_steps_per_epoch"),
        Setting("config.set_x64_mode", _read_x64_mode, _write_x64_mode),
        Setting("set_dtype_policy", _read_policy, _write_policy),
        *map(_per_thread, _PER_THREAD),
        Setting("distribution.set_distribution", _distribution, None),
    )


def _registry(name: str) -> Library:
    def read(keras: Any) -> dict[str, Pickled]:
        # KerasTuner's one layer would cost every worker a second, for importing scikit-learn.
        objects = list(_custom_objects(keras).items())
        return {
            name: Pickled.of(obj) for name, obj in objects if not name.startswith("keras_tuner>")
        }

    return Library(name, Setting("custom objects", read, _write_custom_objects))


def holds_session_state() -> bool:
    """Return whether Keras 3 holds more for this thread than settings and counters for names."""
    expected = (*_PER_THREAD, "dtype_policy", "object_name_uids", "nnx_enabled")
    held = vars(_keras_3_state().GLOBAL_STATE_TRACKER)
    return any(value is not None and name not in expected for name, value in held.items())


PACKAGES = ("keras", "tf_keras")
LIBRARIES = tuple(map(_keras, PACKAGES))
#: Not put back after a task: a module that a task imported registers its layers only once.
REGISTRIES = tuple(map(_registry, PACKAGES))
