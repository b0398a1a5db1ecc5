"""Walks arrays that are nested in tuples, lists and dicts, as Keras takes them. None is no leaf."""

from __future__ import annotations

from collections import OrderedDict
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
    if not isinstance(nest, Mapping | tuple | list):
        return function(nest)
    items = nest.values() if isinstance(nest, Mapping) else nest
    mapped = [map_leaves(function, item, lists_as=lists_as) for item in items]
    return lists_as(mapped) if isinstance(nest, list) else like(nest, mapped)


def like(container: Any, items: Iterable[Any]) -> Any:
    """Return a container of the same kind, and with the same keys, that holds `items`."""
    if isinstance(container, Mapping):
        kind = OrderedDict if isinstance(container, OrderedDict) else dict
        return kind(zip(container, items, strict=True))
    if hasattr(container, "_fields"):
        return type(container)(*items)
    return tuple(items) if isinstance(container, tuple) else list(items)


def with_leaves(nest: Any, new_leaves: Iterable[Any]) -> Any:
    """Return a nest of the same structure that holds `new_leaves`."""
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), nest)
