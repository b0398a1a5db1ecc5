"""Arrays nested in tuples, lists and dicts, as Keras takes them. None is no leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any


def leaves(nest: Any) -> list[Any]:
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    if isinstance(nest, tuple | list):
        return [leaf for item in nest for leaf in leaves(item)]
    return [] if nest is None else [nest]


def map_leaves(function: Callable[[Any], Any], nest: Any, *, lists_as: type = list) -> Any:
    if nest is None:
        return None
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, item, lists_as=lists_as) for key, item in nest.items()}
    if isinstance(nest, tuple | list):
        items = [map_leaves(function, item, lists_as=lists_as) for item in nest]
        if hasattr(nest, "_fields"):
            return type(nest)(*items)
        return tuple(items) if isinstance(nest, tuple) else lists_as(items)
    return function(nest)


def with_leaves(nest: Any, new_leaves: Iterable[Any]) -> Any:
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), nest)
