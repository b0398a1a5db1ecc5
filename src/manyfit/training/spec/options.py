"""Checks the plain arguments of `fit`, before a worker starts."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

#: The lowest value of each argument that is a whole number, and whether it may be None.
_WHOLE_NUMBERS = {
    "batch_size": (1, True),
    "epochs": (0, False),
    "initial_epoch": (0, False),
    "seed": (0, False),
    "steps_per_epoch": (1, True),
    "validation_batch_size": (1, True),
    "validation_steps": (1, True),
}


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check one trial's options, and turn NumPy's integers into Python's, as Keras demands."""
    checked = dict(options)
    for name, (lowest, may_be_none) in _WHOLE_NUMBERS.items():
        if isinstance(values := options[name], list):
            raise ValueError(
                f"`{name}` takes one number. To try each, pass "
                f"`params=manyfit.grid({name}={values})`."
            )
        if not (may_be_none and options[name] is None):
            checked[name] = whole_number(name, options[name], lowest)
    if checked["seed"] >= 2**32:
        raise ValueError(f"`seed` must be below 2**32, not {checked['seed']}.")

    every = options["validation_freq"]
    if isinstance(every, Collection):
        checked["validation_freq"] = [whole_number("validation_freq", e, 0) for e in every]
    else:
        checked["validation_freq"] = whole_number("validation_freq", every, 1)

    fraction = options["validation_split"] or 0.0
    if not isinstance(fraction, Real) or not 0 <= float(fraction) < 1:
        raise ValueError(f"`validation_split` must be a fraction below 1, not {fraction!r}.")
    checked["class_weight"] = _class_weights(options["class_weight"])
    one_of("shuffle", options["shuffle"], (True, False, None, "batch"))
    return checked


def _class_weights(given: Any) -> Any:
    """Return a dict for whatever else Keras takes as one, such as a Series."""
    if given is None or isinstance(given, Mapping):
        return given
    if not (hasattr(given, "items") and hasattr(given, "get")):
        raise TypeError(
            f"`class_weight` must be a dict from class number to weight, not {given!r}. "
            "For an array of weights, pass `dict(enumerate(weights))`."
        )
    return dict(given.items())


def options_at(point: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a trial at this point. A parameter sets the option of its name."""
    return checked_options({name: point.get(name, value) for name, value in options.items()})


def validates_after(epochs_done: int, options: Mapping[str, Any]) -> bool:
    every = options["validation_freq"]
    return epochs_done in every if isinstance(every, list) else epochs_done % every == 0


def whole_number(name: str, value: Any, lowest: int) -> int:
    is_whole = hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0
    if not is_whole or value < lowest:
        shown = " ".join(reprlib.repr(value).split())
        raise ValueError(f"`{name}` must be a whole number from {lowest} up, not {shown}.")
    return operator.index(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")
