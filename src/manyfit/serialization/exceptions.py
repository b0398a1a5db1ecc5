"""How exceptions travel: as their class, arguments and attributes."""

from __future__ import annotations

from typing import Any, TypeVar

from manyfit.serialization.reducing import PicklingContext

Error = TypeVar("Error", bound=BaseException)

_UNPRINTABLE = "<unprintable>"


def reduce_exception(pickler: PicklingContext, error: BaseException) -> Any:
    """Pickle an exception without its constructor, unless its class says how to pickle it.

    Pickle would call the class with the exception's `args`, which few constructors expect.
    """
    kind = type(error)
    definer = next(base for base in kind.__mro__ if "__reduce__" in vars(base))
    if definer.__module__ != "builtins" and _own_reduce_works(pickler, error):
        return NotImplemented
    base, arguments, state = _parts_of(error)
    if pickler.is_lossy:
        arguments = tuple(_or_description(pickler, value) for value in arguments)
        state = {name: _or_description(pickler, value) for name, value in state.items()}
    return _make_exception, (kind, base, arguments), state, None, None, _fill_exception


def _parts_of(error: BaseException) -> tuple[type, tuple[Any, ...], dict[str, Any]]:
    """Return an error's nearest built-in class, the arguments for that, and its attributes."""
    classes = type(error).__mro__
    base = next(base for base in classes if base.__module__ == "builtins")
    arguments: Any = base.__reduce__(error)[1]  # type: ignore[call-arg]
    state = dict(vars(error))
    slots = [name for cls in classes for name in vars(cls).get("__slots__", ())]
    for name in (*slots, *(("name", "path") if isinstance(error, ImportError) else ())):
        if not name.startswith("__") and hasattr(error, name):
            state[name] = getattr(error, name)
    return base, arguments, state


def _own_reduce_works(pickler: PicklingContext, error: BaseException) -> bool:
    """Return whether the `__reduce__` of the error's class gives back an error of that class."""
    try:
        recipe: Any = error.__reduce__()
        is_alike = type(recipe[0](*recipe[1])) is type(error)
        return is_alike and pickler.can_pickle(recipe[1:], is_lossy=True)
    except Exception:
        return False


def _make_exception(kind: Any, base: Any, arguments: tuple[Any, ...]) -> Any:
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def copy_as(kind: type[Error], error: BaseException) -> Error:
    """Copy an error's arguments and attributes into an instance of a subclass of its class."""
    base, arguments, state = _parts_of(error)
    copy: Error = _make_exception(kind, base, arguments)
    _fill_exception(copy, state)
    return copy


def _fill_exception(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        BaseException.__setattr__(error, name, value)


def _or_description(pickler: PicklingContext, value: object) -> object:
    """Return `value` if it can travel, and else its `repr`.

    Losing the lock that an error holds is better than losing the error.
    """
    if isinstance(value, BaseException) or pickler.can_pickle(value):
        return value
    is_printable = message_of(value) != _UNPRINTABLE
    return _Description(repr(value) if is_printable else object.__repr__(value))


class _Description(str):
    def __repr__(self) -> str:
        return str(self)


def message_of(error: object) -> str:
    try:
        return str(error)
    except Exception:
        return _UNPRINTABLE
