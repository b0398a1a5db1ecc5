"""Supports an initializer that takes its GPU from a `Manager`'s queue, as many scripts do.

The queue holds one item for each worker, so a replacement would wait for ever. It gets the item
that its predecessor took.
"""

from __future__ import annotations

import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partialmethod
from typing import Any

from manyfit.workers import patches
from manyfit.workers.messages import Message, Notice, Took, TookTooMany

_PATCHES = {
    "multiprocessing.managers": patches.PROXY_CALL,
    "multiprocess.managers": patches.MULTIPROCESS_PROXY_CALL,
}
#: An initializer that takes more items than this is working through jobs, which must run once.
_MOST_ITEMS = 8
#: The caller may fill the queue just after it has opened the pool.
_SECONDS_BEFORE_WARNING = 2.0
#: A replacement waits only briefly for a new item, since there usually is none.
_SECONDS_BEFORE_REPLAY = 0.1
_REMEDY = "To learn a worker's GPU, use `manyfit.current().devices` instead."
_REPLAYED = Notice(
    "handover",
    "A worker was replaced, and its initializer found a Manager's queue empty. It was given the "
    f"item that its predecessor had taken. {_REMEDY}",
)
_WAITING = Notice(
    "empty queue",
    "A worker's initializer is waiting for a Manager's queue that is empty, and the worker takes "
    f"no task until that ends. Put an item there for each worker. {_REMEDY}",
)


@contextmanager
def replaying_queue_items(
    taken_before: Sequence[bytes], send: Callable[[Message], None]
) -> Iterator[None]:
    """Report the items that the initializer takes in the block, and replay them to a replacement.

    `taken_before` is what the earlier workers of this slot took.
    """
    count, ours = 0, (os.getpid(), threading.get_ident())

    def call(proxy: Any, original: Any, method: str, args: Any = (), kwds: Any = None) -> Any:
        nonlocal count
        kwds = kwds or {}
        # A thread or process that the initializer starts may outlast it, and must not `send`.
        is_ours = (os.getpid(), threading.get_ident()) == ours and hasattr(proxy, "qsize")
        if method != "get" or not is_ours or not _waits_for_ever(*args, **kwds):
            return original(proxy, method, args, kwds)
        index, count = count, count + 1
        if index >= _MOST_ITEMS:
            if index == _MOST_ITEMS:
                send(TookTooMany())
            return original(proxy, method, args, kwds)
        can_replay = index < len(taken_before)
        try:
            item = original(
                proxy,
                "get",
                (True, _SECONDS_BEFORE_REPLAY if can_replay else _SECONDS_BEFORE_WARNING),
            )
        except queue.Empty:
            send(_REPLAYED if can_replay else _WAITING)
            item = pickle.loads(taken_before[index]) if can_replay else original(proxy, "get")
        with suppress(pickle.PicklingError, TypeError):
            send(Took(index, pickle.dumps(item)))
        return item

    with ExitStack() as stack:
        for module, patch in _PATCHES.items():
            if module in sys.modules:
                stack.enter_context(patch.applied(lambda stock: partialmethod(call, stock)))
        yield


def _waits_for_ever(block: bool = True, timeout: float | None = None) -> bool:
    return block and timeout is None
