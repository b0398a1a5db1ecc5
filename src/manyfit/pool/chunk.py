"""Consecutive calls of a map, which go to one worker and outlive its death."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from manyfit.pool.task import Ending, Task
from manyfit.serialization.inheritance import Inheritance
from manyfit.workers.death import WorkerDied
from manyfit.workers.messages import Map

OnLoss = Callable[[BaseException, list[Any]], None]

# When this many items in a row have each killed a worker, the others would too.
_MOST_DEATHS_IN_A_ROW = 3


class MapChunk(Task):
    """A task that outlives a worker which dies or loses CUDA: its later items go to the next.

    The error goes to `on_loss`, with the results before it that have arrived. The chunk then ends
    with the results of the later items alone.
    """

    def __init__(
        self,
        request: Map,
        inheritance: Inheritance,
        function: str,
        items: range,
        on_end: Callable[[Ending], None],
        on_loss: OnLoss,
    ) -> None:
        super().__init__(request, inheritance, _name(function, items), on_end)
        self._function = function
        self._items = items
        self._on_loss: OnLoss | None = on_loss
        #: The results from earlier workers, since the last error.
        self._results: list[Any] = []
        self._skipped = 0
        self._deaths_in_a_row = 0

    def name_at(self, begun: int) -> str:
        return _name(self._function, self._items[begun - 1 : begun]) if begun else self.name

    def survives(self, error: WorkerDied, begun: int) -> bool:
        rest = self._items[begun:]
        self._deaths_in_a_row = self._deaths_in_a_row + 1 if begun == self._skipped + 1 else 1
        if not begun or not rest or self.aborted:
            return False
        if self._deaths_in_a_row == _MOST_DEATHS_IN_A_ROW:
            dropped = f"{_name(self._function, rest)} did not run"
            error.args = (f"{error}\nAfter {self._deaths_in_a_row} deaths in a row, {dropped}.",)
            return False
        self._pass_on(error)
        return self._skip(begun)

    def on_cuda_lost(self, results: list[Any], error: BaseException | None, begun: int) -> bool:
        if not begun or self.aborted:
            return super().on_cuda_lost(results, error, begun)
        self._deaths_in_a_row = 0
        self._results += results
        if error is not None:
            self._pass_on(error)
        if self._skip(begun):
            return True
        self.end([])
        return False

    def end(self, ending: Ending) -> None:
        with self._lock:
            self._on_loss = None
            earlier, self._results = self._results, []
        super().end(earlier + ending if earlier and isinstance(ending, list) else ending)

    def _skip(self, begun: int) -> bool:
        """Drop the calls that have begun, and return whether any are left."""
        rest = self._items[begun:]
        with self._lock:
            if not rest or not isinstance(self.request, Map):
                return False
            self.request = replace(self.request, skipped=begun)
        self.name, self._skipped, self.refusals = _name(self._function, rest), begun, 0
        return True

    def _pass_on(self, error: BaseException) -> None:
        with self._lock:
            on_loss, results, self._results = self._on_loss, self._results, []
        if on_loss is not None:
            on_loss(error, results)


def _name(function: str, items: range) -> str:
    if len(items) == 1:
        return f"{function} of item {items[0]}"
    return f"{function} of items {items[0]} to {items[-1]}"
