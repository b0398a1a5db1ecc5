"""Copies a data set as it was at first, without duplicating its large arrays for each copy."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from manyfit.data import Handle, handle_of, shared_copy_of
from manyfit.training.spec import kinds


class DatasetTemplate:
    """Makes deep copies of an object, which share what cannot be copied, such as an open file.

    Large arrays are copy-on-write, since `on_epoch_end` may shuffle them in place.
    """

    def __init__(self, obj: object) -> None:
        stream = io.BytesIO()
        pickler = _Pickler(stream, obj)
        pickler.dump(obj)
        self._pickled, self._shared = stream.getvalue(), pickler.shared

    def copy(self) -> Any:
        shared = {
            key: substitute.private_view() if isinstance(substitute, Handle) else substitute
            for key, (_, substitute) in self._shared.items()
        }

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: int) -> Any:
                return shared[key]

        return Unpickler(io.BytesIO(self._pickled)).load()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, root: object) -> None:
        super().__init__(stream, protocol=4)
        self._root = root
        #: By id: the object, and what a copy gets for it.
        self.shared: dict[int, tuple[object, Any]] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if obj is None or type(obj) in (bool, int, float, str, bytes, tuple, list, dict, set):
            return None
        if self._cells_holding_root(obj):
            return None
        if id(obj) not in self.shared:
            if isinstance(obj, np.ndarray):
                substitute = _substitute_for(obj)
            else:
                substitute = obj if _is_shared(obj) else None
            if substitute is None:
                return None
            self.shared[id(obj)] = obj, substitute
        return id(obj)

    def reducer_override(self, obj: Any) -> Any:
        """Rebind a closure over the root, such as `lambda i: self.order[i]`, to the copy."""
        if not (cells := self._cells_holding_root(obj)):
            return NotImplemented
        # The lambda only carries the function across, unpickled.
        return _rebound, (lambda: obj, cells, self._root)

    def _cells_holding_root(self, obj: Any) -> list[int]:
        cells = obj.__closure__ or () if isinstance(obj, FunctionType) else ()
        found = []
        for number, cell in enumerate(cells):
            with contextlib.suppress(ValueError):  # The cell is empty.
                found += [number] * (cell.cell_contents is self._root)
        return found


def _rebound(get: Callable[[], Any], cells: list[int], root: object) -> Any:
    old = get()
    closure = tuple(CellType(root) if n in cells else c for n, c in enumerate(old.__closure__))
    new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, closure)
    new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, old.__dict__
    return new


def _substitute_for(array: np.ndarray[Any, Any]) -> Any:
    if not array.flags.writeable:
        return array
    return handle_of(array) or shared_copy_of(array) if type(array) in _PLAIN else None


_PLAIN = (np.ndarray, np.memmap)


def _is_shared(obj: Any) -> bool:
    if isinstance(obj, type | FunctionType | BuiltinFunctionType | ModuleType):
        return True
    # Pickling would lose a layer's random state, and fail half-way through a `tf.data.Dataset`.
    if kinds.is_a(obj, "keras", "Layer") or kinds.is_a(obj, "tensorflow", "Trackable"):
        return True
    try:
        # An object that pickles as a name, as under `functools.cache`, may not be found by it.
        return isinstance(obj.__reduce_ex__(4), str)
    except Exception:
        return True
