"""The error for an object that cannot travel: which variable holds it, and what to do."""

from __future__ import annotations

import contextlib
import functools
import gc
import pickle
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from manyfit.serialization.definitions import is_filled, is_found_by_name, names_in
from manyfit.serialization.exceptions import copy_as
from manyfit.serialization.module_origin import ModuleOrigin, origin_of
from manyfit.serialization.reducing import ATOMS

_MANAGER = (
    "Only a fork can pass it on, and workers are fresh processes. Use a manager's instead: "
    "`manager = multiprocessing.Manager()`, then `manager.{}`."
)
#: By the start of a class's full name, with `multiprocess` spelled `multiprocessing`.
_REMEDIES = {
    "multiprocessing.synchronize.": _MANAGER.format("Lock()` or `manager.Event()"),
    "multiprocessing.queues.": _MANAGER.format("Queue()"),
    "multiprocessing.connection.": _MANAGER.format("Queue()"),
    "multiprocessing.sharedctypes.": _MANAGER.format("Value('i', 0)")
    + " For an array that tasks read, use `manyfit.share`.",
    "multiprocessing.heap.": _MANAGER.format("Value('i', 0)")
    + " For an array that tasks read, use `manyfit.share`.",
    "multiprocessing.managers.": "Pass what the manager made, such as its `Queue()`, not itself.",
    "queue.": "It connects threads only. Use `multiprocessing.Manager().Queue()`.",
    "_thread.": "It guards threads of one process. Create it in the task or, to guard something "
    "between tasks, use `multiprocessing.Manager().Lock()`.",
    "_io.": "Pass the file's path, and open it in the task.",
    "h5py.": "Pass the file's path and open it in the task, or pass `manyfit.share(dataset)`.",
    "tensorflow.python.data.": "Pass the arrays or file names, and build the dataset in the task. "
    "To `adapt` a layer to it, do that once, outside the builder or the task: the layer travels.",
    "builtins.generator": "Turn it into a list, or pass the function that makes it.",
}
_OUTBOUND_REMEDY = "Create it in the task, or in the pool's `initializer`."
_RESULT_REMEDY = "Return plain data in its place."
#: The search for the variable gives up after this many objects, so that the error comes soon.
_MOST_OBJECTS_SEARCHED = 200_000


class CannotTravel(pickle.PicklingError, TypeError):
    """An object cannot be sent to another process."""


def refusal(root: object, culprit: object, error: Exception, *, outbound: bool) -> CannotTravel:
    """Return the error for `culprit`, which failed to pickle somewhere inside `root`."""
    if isinstance(error.__cause__ or error, RecursionError):
        return _also_of_its_type(
            error.__cause__ or error,
            f"This {type(root).__name__} is nested too deeply to be sent between processes. "
            "Flatten it, or raise `sys.setrecursionlimit`.",
        )
    path = _path_to(root, culprit)
    # The first thing that we have advice for: a `Dataset`, not the tensor deep inside it.
    known = [i for i, (_, obj) in enumerate(path) if _remedy(obj)]
    path = path[: known[0] + 1] if known else path
    culprit = path[-1][1]
    reason = f"Pickling it raised {type(error).__name__}: {str(error).rstrip('.')}."
    remedy = _remedy(culprit) or f"{reason} {_OUTBOUND_REMEDY if outbound else _RESULT_REMEDY}"
    if not outbound and _full_name(type(culprit)) == "builtins.generator":
        remedy = "Return a list instead."
    direction = "to a worker" if outbound else "back from a worker"
    what = _full_name(type(culprit)).removeprefix("builtins.")
    message = f"{_subject(path, outbound)} a `{what}`, which cannot be sent {direction}. {remedy}"
    return _also_of_its_type(error, message)


def _also_of_its_type(error: BaseException, message: str) -> CannotTravel:
    """Return a `CannotTravel` that is also an instance of `error`'s class, with its attributes.

    `multiprocessing` raises what pickling raised, and programs catch that.
    """
    if not issubclass(CannotTravel, type(error)):
        members = {"__module__": __name__, "__str__": lambda _: message}
        with contextlib.suppress(Exception):  # The class may refuse subclasses.
            kind: Any = type("CannotTravel", (type(error), CannotTravel), members)
            both: CannotTravel = copy_as(kind, error)
            return both
    return CannotTravel(message)


def _subject(path: list[tuple[str, object]], outbound: bool) -> str:
    """Return the start of the message, which names the variable that a path leads through."""
    labels = [label for label, _ in path]
    starts = [i for i, label in enumerate(labels) if "{}" in label]
    if starts:
        name, _, template = labels[starts[-1]].partition(" ")
        return template.format(name + "".join(labels[starts[-1] + 1 :])) + " is"
    # The outermost containers are the pool's own wrapping of arguments and results.
    while labels and not labels[0].startswith((".", "['")):
        del labels[0]
    whole = "an argument" if outbound else "the result"
    return f"`{''.join(labels)}` of {whole} is" if labels else f"{whole.capitalize()} is or holds"


def _remedy(obj: object) -> str | None:
    for base in type(obj).__mro__:
        name = _full_name(base).replace("multiprocess.", "multiprocessing.")
        for start, remedy in _REMEDIES.items():
            if name.startswith(start) and "BaseProxy" not in map(_name, type(obj).__mro__):
                return remedy
    return None


def _name(cls: type) -> str:
    return cls.__name__


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _path_to(root: object, culprit: object) -> list[tuple[str, object]]:
    """Return the shortest path from `root` to `culprit`: each step's label and its object."""
    came_from: dict[int, tuple[str, object, object]] = {id(root): ("", root, None)}
    queue = deque([root])
    while queue and id(culprit) not in came_from and len(came_from) < _MOST_OBJECTS_SEARCHED:
        parent = queue.popleft()
        for label, child in _children(parent):
            if type(child) not in ATOMS and id(child) not in came_from:
                came_from[id(child)] = (label, child, parent)
                queue.append(child)
    if id(culprit) not in came_from:
        return [("", culprit)]
    path: list[tuple[str, object]] = []
    while culprit is not None:
        label, child, culprit = came_from[id(culprit)]
        path.insert(0, (label, child))
    return path


def _children(obj: Any) -> Iterator[tuple[str, object]]:
    """Yield the objects that are pickled along with `obj`, each with a label.

    A label is an accessor, or a variable's name followed by a phrase that introduces it.
    """
    if isinstance(obj, FunctionType | type):
        if origin_of(obj.__module__) is not ModuleOrigin.SCRIPT and is_found_by_name(obj):
            return
    elif isinstance(obj, ModuleType) and origin_of(obj.__name__) is not ModuleOrigin.SCRIPT:
        return
    if isinstance(obj, FunctionType):
        user = f"which `{obj.__name__}` uses,"
        for name in names_in(obj.__code__)[0]:
            yield f"{name} The global `{{}}`, {user}", obj.__globals__.get(name)
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            yield f"{name} The variable `{{}}`, {user}", is_filled(cell) and cell.cell_contents
        positional = obj.__code__.co_varnames[: obj.__code__.co_argcount]
        defaults = dict(zip(positional[::-1], (obj.__defaults__ or ())[::-1], strict=False))
        for name, value in {**defaults, **(obj.__kwdefaults__ or {})}.items():
            yield f"{name} The default of `{{}}`, {user}", value
    elif isinstance(obj, MethodType):
        yield f"self `{{}}`, of the object that `{obj.__name__}` belongs to,", obj.__self__
        yield "", obj.__func__
    elif isinstance(obj, functools.partial):
        yield from ((f"{k} The argument `{{}}`", v) for k, v in obj.keywords.items())
        yield from (("", part) for part in (obj.func, obj.args))
    elif isinstance(obj, dict):
        yield from ((f"[{key!r}]".replace("{}", "{ }"), value) for key, value in obj.items())
    elif isinstance(obj, list | tuple):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj))
    else:
        attributes = getattr(obj, "__dict__", {})
        yield from ((f".{name}", value) for name, value in list(attributes.items()))
        if not isinstance(obj, type):
            yield from (("", part) for part in gc.get_referents(obj) if part is not attributes)
