"""Translates the options of `manyfit run` to the arguments of `fit`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from manyfit.cli import references
from manyfit.cli.references import data_at, object_at
from manyfit.cli.values import mapping_of, points_of, value_of, values_of
from manyfit.training.run.fit import arguments_of


def translate(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `fit` for these options.

    What is quick to check comes first, then the user's code, and the data last.
    """
    given = {name: value for name, value in options.items() if value not in (None, [], ())}
    models, data, validation = (given.pop(n, []) for n in ("models", "data", "validation_data"))
    if not data:
        raise ValueError("There is nothing to train on. Pass --data FILE:X,Y.")
    points = points_of(given.pop("param", []), given.pop("sample", None), given.get("seed", 0))
    code = {name: given.pop(name) for name in _CODE if name in given}
    given |= {name: read(given[name]) for name, read in _PLAIN.items() if name in given}
    arguments_of(None, **given)

    builders = [object_at(model, "build") for model in models]
    given |= {name: _CODE[name](reference) for name, reference in code.items()}
    given |= zip(("x", "y", "sample_weight"), data_at(data, "--data"), strict=False)
    if parts := data_at(validation, "--validation-data"):
        given["validation_data"] = parts if len(parts) > 1 else parts[0]
    return {"models": _named(models, builders), "params": points, **given}


def _named(models: list[str], builders: list[Any]) -> Any:
    """Key the builders by their references if names clash, as in `a.py:build b.py:build`."""
    if len({getattr(builder, "__name__", None) for builder in builders}) == len(builders):
        return builders
    return dict(zip(models, builders, strict=True))


def _one_or_several(text: str) -> Any:
    values = values_of(text)
    return values[0] if len(values) == 1 and "," not in text else values


def _rows_at(reference: str) -> Any:
    if references.split(reference)[0].endswith(".py"):
        return object_at(reference, "rows")
    return _array_at(reference, "--rows", "the indices of the rows to use")


def _array_at(reference: str, option: str, content: str) -> Any:
    array, *others = data_at([reference], option)
    if others:
        raise ValueError(f"{option} takes one array, with {content}.")
    return array


_PLAIN: dict[str, Callable[[str], Any]] = {
    "class_weight": lambda text: mapping_of(text.strip().removeprefix("{").removesuffix("}")),
    "devices": _one_or_several,
    "per_gpu": value_of,
    "validation_freq": _one_or_several,
}
_CODE: dict[str, Callable[[str], Any]] = {
    "after": lambda reference: object_at(reference, "after"),
    "callbacks": lambda reference: object_at(reference, "callbacks"),
    "groups": lambda reference: _array_at(reference, "--groups", "the group of each row"),
    "pruner": lambda text: text if text.isidentifier() else object_at(text, "pruner"),
    "rows": _rows_at,
}
