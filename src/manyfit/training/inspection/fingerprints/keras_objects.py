"""Picks out what decides how a Keras object behaves, without importing Keras."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

from manyfit.serialization.module_origin import package_of
from manyfit.training.spec.kinds import is_a

_CONFIGURED = (
    *("Layer", "Loss", "Metric", "Initializer", "Regularizer", "Constraint", "DTypePolicy"),
    *("BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "LearningRateSchedule", "SeedGenerator"),
)
#: Entries of a config that tell of the process, or of how far building has come.
_INCIDENTAL = ("name", "shared_object_id", "build_config", "build_input_shape", "compile_config")
#: What Keras keeps on every layer or model, also on one of the user's classes.
KERAS_ATTRIBUTES = {
    *("name", "built", "build", "call", "quantize", "input_spec", "history", "compiled"),
    *("stop_training", "stop_evaluating", "stop_predicting", "compiled_loss", "compiled_metrics"),
    *("train_function", "test_function", "predict_function", "train_tf_function", "optimizer"),
    *("inputs", "outputs", "input_names", "output_names", "torch_params", "training"),
}


def is_configured(value: object) -> bool:
    """Tell whether a value is a layer, an optimizer or another object that has a config."""
    return is_a(value, "keras", *_CONFIGURED)


def is_variable(value: object) -> bool:
    return is_a(value, "keras", "Variable", "KerasVariable")


def settings_of(obj: Any) -> dict[str, Any]:
    """Return what a `Fingerprinter` follows in an object: all but the values of its variables."""
    layers = list(obj._flatten_layers()) if is_a(obj, "keras", "Layer") else [obj]
    settings = {"config": _config_of(obj, layers), "layers": layers[1:], **_attributes_of(obj)}
    if is_a(obj, "keras", "Model"):
        compiled = getattr(getattr(obj, "_compile_config", None), "config", None)
        compiled = compiled or {"loss": getattr(obj, "loss", None)}
        settings["compiled"] = {**compiled, "optimizer": getattr(obj, "optimizer", None)}
    return settings


def variables_of(obj: Any, *, with_transient: bool) -> list[Any]:
    """List an object's weights, and if asked the variables of metrics, optimizers and seeds."""
    if is_a(obj, "keras", "SeedGenerator"):
        return [obj.state] * with_transient
    with contextlib.suppress(AttributeError, ValueError):  # Keras 2's, of an unbuilt model.
        if with_transient:
            return list(obj.variables() if callable(obj.variables) else obj.variables)
        if is_a(obj, "keras", "Layer") and not is_a(obj, "keras", "Metric"):
            return list(obj.weights)
    return []


def _config_of(obj: Any, layers: list[Any]) -> Any:
    if is_a(obj, "keras", "SeedGenerator"):  # Its seed may have been drawn.
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = obj.get_config()
    except Exception:  # Training never calls it, so it may raise anything.
        return None
    parts = [*layers, *getattr(obj, "_operations", ())]
    names = dict.fromkeys(getattr(part, "name", None) for part in parts)
    return _renamed(config, {name: f"#{number}" for number, name in enumerate(names)})


def _renamed(config: Any, names: Mapping[Any, str], is_link: bool = False) -> Any:
    """Return a config without its incidental entries, and with numbers for the layers' names.

    The names matter only in the links between layers.
    """
    if isinstance(config, Mapping):
        if config.get("class_name") == "__lambda__":  # With its file's name and line numbers.
            return None
        if config.get("function_type") == "lambda":
            config = {**config, "function": None}
        links = ("inbound_nodes", "input_layers", "output_layers")
        return {
            key: _renamed(value, names, is_link or key in links)
            for key, value in config.items()
            if key not in (*_INCIDENTAL, "module")
        }
    if isinstance(config, list | tuple):
        return [_renamed(item, names, is_link) for item in config]
    return names.get(config, config) if is_link and isinstance(config, str) else config


def _attributes_of(obj: Any) -> dict[str, Any]:
    """Return the attributes that a config may lack: functions, and all of a user's class."""
    is_keras_own = package_of(type(obj)) in ("keras", "tf_keras")
    return {
        f".{name}": value
        for name, value in vars(obj).items()
        if name not in KERAS_ATTRIBUTES
        and (name in ("_fn", "_function", "_learning_rate") or not name.startswith("_"))
        and not (name == "_learning_rate" and not callable(value))
        and (not is_keras_own or isinstance(value, FunctionType | MethodType | functools.partial))
    }
