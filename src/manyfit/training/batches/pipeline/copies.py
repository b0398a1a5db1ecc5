"""Copies of a data set as it was at first, without a copy of its large arrays for each."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from manyfit.data import Handle, handle_of, snapshot_of
from manyfit.training.spec import kinds


class Original:
    """Like `copy.deepcopy`, except that what cannot be copied, such as an open file, is shared.

    Large arrays are copy-on-write, since `on_epoch_end` may shuffle them in place.
    """

    def __init__(self, obj: object) -> None:
        stream = io.BytesIO()
        pickler = _Pickler(stream, obj)
        pickler.dump(obj)
        self._pickled, self._shared = stream.getvalue(), pickler.shared

    def copy(self) -> Any:
        shared = {
            key: stand_in.private_view() if isinstance(stand_in, Handle) else stand_in
            for key, (_, stand_in) in self._shared.items()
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
        if self._cells_of_root(obj):
            return None
        if id(obj) not in self.shared:
            if isinstance(obj, np.ndarray):
                stand_in = _stand_in(obj)
            else:
                stand_in = obj if _stays(obj) else None
            if stand_in is None:
                return None
            self.shared[id(obj)] = obj, stand_in
        return id(obj)

    def reducer_override(self, obj: Any) -> Any:
        """As in `self.pick = lambda i: self.order[i]`, which in a copy has to mean the copy."""
        if not (cells := self._cells_of_root(obj)):
            return NotImplemented
        # The lambda only carries the function across, unpickled.
        return _rebound, (lambda: obj, cells, self._root)

    def _cells_of_root(self, obj: Any) -> list[int]:
        cells = obj.__closure__ or () if isinstance(obj, FunctionType) else ()
        found = []
        for number, cell in enumerate(cells):
            with contextlib.suppress(ValueError):  # It is empty.
                found += [number] * (cell.cell_contents is self._root)
        return found


def _rebound(get: Callable[[], Any], cells: list[int], root: object) -> Any:
    old = get()
    closure = tuple(CellType(root) if n in cells else c for n, c in enumerate(old.__closure__))
    new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, closure)
    new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, old.__dict__
    return new


def _stand_in(array: np.ndarray[Any, Any]) -> Any:
    if not array.flags.writeable:
        return array
    return handle_of(array) or snapshot_of(array) if type(array) in _PLAIN else None


_PLAIN = (np.ndarray, np.memmap)


def _stays(obj: Any) -> bool:
    if isinstance(obj, type | FunctionType | BuiltinFunctionType | ModuleType):
        return True
    # Pickling would lose a layer's random state, and fail half-way through a `tf.data.Dataset`.
    if kinds.is_a(obj, "keras", "Layer") or kinds.is_a(obj, "tensorflow", "Trackable"):
        return True
    try:
        # A name, as `functools.cache` gives, need not lead back to it.
        return isinstance(obj.__reduce_ex__(4), str)
    except Exception:
        return True
