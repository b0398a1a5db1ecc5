"""The kinds of place that hold Python's state. Each remembers its contents, to restore them."""

from __future__ import annotations

import functools
import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from manyfit.training.inspection.state_finder import ABSENT, is_scalar

GENERATORS = random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator


class Place:
    def __init__(self, owner: Any, name: str) -> None:
        #: The name is that of the attribute or the variable that led here.
        self.owner, self.name = owner, name
        self.before = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def changes(self) -> list[str]:
        """Return the names of what is no longer as it was."""
        return [] if self.read() == self.before else [self.name]

    def restore(self) -> None:
        raise NotImplementedError


class Holder(Place):
    """A place that holds objects. It is unchanged while it holds the very same ones."""

    def peek(self) -> Callable[[], Iterable[Any]] | None:
        """Return the fastest way to the objects that count, or None if there are none."""
        raise NotImplementedError


class Items(Holder):
    """A list, a set or a dict. Keras's subclasses of them would track what is put back."""

    def read(self) -> list[Any]:
        if isinstance(self.owner, dict):
            return [*self.owner, *self.owner.values()]
        return list(self.owner)

    def changes(self) -> list[str]:
        return [] if _are_same(self.before, self.read()) else [self.name]

    def restore(self) -> None:
        owner, half = self.owner, len(self.before) // 2
        kind: Any = next(
            k for k in type(owner).__mro__ if k.__module__ in ("builtins", "collections")
        )
        kind.clear(owner)
        if isinstance(owner, dict):
            for key, value in zip(self.before[:half], self.before[half:], strict=True):
                kind.__setitem__(owner, key, value)
        else:
            (kind.extend if isinstance(owner, list | deque) else kind.update)(owner, self.before)

    def peek(self) -> Callable[[], Iterable[Any]] | None:
        if not self.owner:
            return None
        return self.read if isinstance(self.owner, dict) else self.owner.__iter__


class Namespace(Holder):
    """The attributes of an object, a class or a module, of which only some count."""

    def __init__(self, owner: Any, counts: Callable[[str], bool], cls: type | None = None) -> None:
        super().__init__(owner, "")
        self.counts, self._cls = counts, cls
        #: The attributes to which the step assigns without reading them, with their values.
        self.outputs: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        return dict(self.owner)

    def changes(self) -> list[str]:
        before, now = self.before, self.owner
        return [
            key
            for key in {**before, **now}
            if (old := before.get(key, ABSENT)) is not (new := now.get(key, ABSENT))
            and self._is_input(key)
            and not _is_same(old, new)
        ]

    def restore(self) -> None:
        for key in (*self.changes(), *self.outputs):
            self.write(key, self.before.get(key, ABSENT))

    def write(self, key: str, value: Any) -> None:
        if self._cls:
            _set(self._cls, key, value)
        elif value is ABSENT:
            self.owner.pop(key, None)
        else:
            self.owner[key] = value

    def peek(self) -> Callable[[], Iterable[Any]] | None:
        keys = list(filter(self._is_input, self.owner))
        keys *= 2 if len(keys) == 1 else 1  # For `itemgetter` to return a tuple.
        return functools.partial(operator.itemgetter(*keys), self.owner) if keys else None

    def _is_input(self, key: object) -> bool:
        return isinstance(key, str) and key not in self.outputs and self.counts(key)


class Slot(Place):
    """A closure's cell, or an attribute that lies in no dict."""

    def __init__(self, owner: Any, name: str, attribute: str) -> None:
        self._attribute = attribute
        super().__init__(owner, name)

    def read(self) -> Any:
        try:
            return getattr(self.owner, self._attribute)
        except (AttributeError, ValueError):  # The latter for an empty cell.
            return ABSENT

    def changes(self) -> list[str]:
        return [] if _is_same(self.before, self.read()) else [self.name]

    def restore(self) -> None:
        _set(self.owner, self._attribute, self.before)


class Array(Place):
    def read(self) -> tuple[Any, ...]:
        return self.owner.shape, self.owner.tobytes()

    def restore(self) -> None:
        shape, content = self.before
        if self.owner.flags.writeable:
            self.owner[...] = np.frombuffer(content, self.owner.dtype).reshape(shape)


class Tensor(Place):
    """All of a tensor but its values, which a recording reads anew in each step."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner, name)
        with torch._C._DisableTorchDispatch():
            self._data = owner.data

    def read(self) -> tuple[Any, ...]:
        tensor = self.owner
        return tensor.requires_grad, tensor.data_ptr(), not tensor._backward_hooks

    def restore(self) -> None:
        with torch._C._DisableTorchDispatch():
            self.owner.data, self.owner.requires_grad = self._data, self.before[0]
        if self.before[2] and self.owner._backward_hooks:
            self.owner._backward_hooks.clear()


class Generator(Place):
    def read(self) -> bytes:
        if isinstance(self.owner, torch.Generator):
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                return bytes(self.owner.get_state().tolist())
        return pickle.dumps(self.owner.__getstate__())

    def restore(self) -> None:
        if isinstance(self.owner, torch.Generator):
            with torch._C._DisableTorchDispatch():
                self.owner.set_state(torch.frombuffer(bytearray(self.before), dtype=torch.uint8))
        else:
            self.owner.__setstate__(pickle.loads(self.before))


def is_plain(value: Any) -> bool:
    """Tell whether a value can never change, and holds no tensor."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return is_scalar(value) or isinstance(value, torch.dtype | torch.device | np.dtype)


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return _are_same(old, new)
    return is_plain(old) and bool(old == new) and repr(old) == repr(new)  # 0.0 equals -0.0.


def _are_same(old: Any, new: Any) -> bool:
    return len(old) == len(new) and all(map(_is_same, old, new))


def _set(owner: Any, attribute: str, value: Any) -> None:
    if value is ABSENT:
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, value)
