"""Resets a worker between two tasks, so that the second finds no trace of the first."""

from __future__ import annotations

import gc
import inspect
import sys
from typing import Any

from manyfit.serialization.import_hooks import imported
from manyfit.serialization.inheritance import frameworks, keras_settings, seeds
from manyfit.serialization.keras_objects import name_counters

_FRAMEWORKS = tuple(library.module for library in frameworks.LIBRARIES)
_SEEDS = {"global_random_seed", "random.set_seed"}
#: So many new modules mean that a framework was imported, whose objects are worth freezing.
_MODULES_OF_A_FRAMEWORK = 500

#: Per Keras package, how many layers of each name the initializer has made.
_initializers_names: dict[str, dict[Any, int]] = {}
_initializers_distribution: Any = None
_modules_when_frozen = 0


def reset_after_task() -> None:
    """Clear Keras's session, and put back the frameworks' settings and seeds."""
    if sys.modules.keys().isdisjoint(_FRAMEWORKS):
        return
    undone = _restore_settings()
    used = [keras for keras in _keras_packages() if _has_built_something(keras)]
    for keras in used:
        _clear_session(keras)
    if used:
        _restore_settings()
        gc.collect()  # A model is full of cycles, and may hold gigabytes.
    if used or undone & _SEEDS:
        seeds.forget_task(seeded=bool(undone & _SEEDS))


def _clear_session(keras: Any) -> None:
    clear = keras.backend.clear_session
    collects = "free_memory" in inspect.signature(clear).parameters
    clear(**({"free_memory": False} if collects else {}))
    # Else a task's first `Dense` would take the name of the one in the initializer's model.
    name_counters(keras.__name__).update(_initializers_names.get(keras.__name__, {}))
    if _initializers_distribution is not None and keras_settings.is_keras_3(keras):
        keras.distribution.set_distribution(_initializers_distribution)


def keep_changes() -> None:
    """Note what the initializer has left in Keras's session, to put it back after clearing."""
    global _initializers_distribution
    for keras in _keras_packages():
        if keras_settings.is_keras_3(keras):
            _initializers_distribution = keras.distribution.distribution()
        _initializers_names[keras.__name__] = dict(name_counters(keras.__name__))


def before_task() -> None:
    """Hide the frameworks' million objects from the collector, which makes collecting cheap."""
    global _modules_when_frozen
    if len(sys.modules) > _modules_when_frozen + _MODULES_OF_A_FRAMEWORK:
        _modules_when_frozen = len(sys.modules)
        gc.collect()
        gc.freeze()


def _restore_settings() -> set[str]:
    return {name for library in frameworks.LIBRARIES for name in library.restore()}


def _keras_packages() -> list[Any]:
    return [keras for keras in map(imported, keras_settings.PACKAGES) if keras is not None]


def _has_built_something(keras: Any) -> bool:
    if name_counters(keras.__name__) != _initializers_names.get(keras.__name__, {}):
        return True
    # Seeds, scopes and the like, and layers that were all given names.
    return keras_settings.is_keras_3(keras) and keras_settings.holds_session_state()
