"""How a worker makes the calls of a task, and packs what they return."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from manyfit.devices.cuda_errors import cuda_is_broken, is_sticky
from manyfit.serialization import Payload, SharedArrays, pack
from manyfit.serialization.definitions import withdraw_functions
from manyfit.serialization.inheritance import reset_after_task
from manyfit.serialization.registered import withdraw_modules
from manyfit.system.process import bookmark

#: Gives the results, in packed lists.
Action = Callable[[Sequence[Payload]], Iterable[Payload]]


def _apply(payloads: Sequence[Payload]) -> list[Payload]:
    with cleaning_up():
        function, arguments, keywords = payloads[0].open()
        return [_pack_results([function(*arguments, **keywords)])]


# The parcels of a chunk begin with the number of calls to skip, and the function. The bookmark
# counts the calls that have begun, so that after a death the caller knows which have not.


def _map(payloads: Sequence[Payload]) -> Iterator[Payload]:
    """Each call has a parcel, and gets its own copy of the function."""
    skipped, function, *calls = payloads
    for n in _while_cuda_works(range(skipped.open(), len(calls))):
        yield _call_alone(n, function, calls[n], 0)


def _map_apart(payloads: Sequence[Payload]) -> Iterator[Payload]:
    """One parcel has all calls, and the last their number. Each gets its own copy of all."""
    skipped, function, calls, count = payloads
    for n in _while_cuda_works(range(skipped.open(), count.open())):
        yield _call_alone(n, function, calls, n)


def _map_together(payloads: Sequence[Payload]) -> Iterator[Payload]:
    """One parcel has all calls, which share one copy of it and of the function.

    After a write to an array in that copy, each further call gets its own. To put the array back
    would not do: a flag beside it may say that it has been filled.
    """
    skipped, function, calls = payloads
    packed: list[Payload] = []
    try:
        rest = _call_until_a_write(skipped.open(), function, calls, packed)
    except BaseException:
        yield from packed
        raise
    yield from packed
    rest = range(0) if cuda_is_broken() else rest
    fresh = calls.open() if rest else []
    for n in _while_cuda_works(rest):
        yield _call_alone(n, function, pack([fresh[n]], share_large=False), 0)


def _call_until_a_write(
    first: int, packed_function: Payload, packed_calls: Payload, packed: list[Payload]
) -> range:
    """Add the results to `packed`, and return the calls that are left."""
    with cleaning_up():
        in_function: dict[int, Any] = {}
        in_calls: dict[int, Any] = {}
        function, calls = packed_function.open(made=in_function), packed_calls.open(made=in_calls)
        arrays = SharedArrays(in_function, calls, in_calls)
        results: list[Any] = []
        last, rest = [], range(0)
        for n in _while_cuda_works(range(first, len(calls))):
            bookmark.move_to(n + 1)
            if results:
                reset_after_task()
            try:
                result = function(*calls[n])
            except Exception as error:
                if is_sticky(error) or cuda_is_broken():  # It costs this call alone.
                    packed.append(_pack_results(results))
                raise
            if arrays and arrays.were_written_by(n):
                last, rest = [_pack_results([result])], range(n + 1, len(calls))
                arrays.restore_after(n)  # Earlier results may hold them too.
                break
            results.append(result)
        packed += [_pack_results(results), *last]
        return rest


def _while_cuda_works(calls: range) -> Iterator[int]:
    """End a chunk after a call that has broken CUDA. The caller sends the rest to a new worker."""
    for n in calls:
        yield n
        if cuda_is_broken():
            return


ACTIONS: dict[str, Action] = {
    "apply": _apply,
    "map": _map,
    "map_apart": _map_apart,
    "map_together": _map_together,
}


@contextmanager
def cleaning_up() -> Iterator[None]:
    """Remove what a task has left in the worker, once the block ends."""
    try:
        yield
    finally:
        withdraw_functions()
        withdraw_modules()
        reset_after_task()


def _call_alone(number: int, packed_function: Payload, calls: Payload, index: int) -> Payload:
    bookmark.move_to(number + 1)
    with cleaning_up():
        function, arguments = packed_function.open(), calls.open()[index]
        return _pack_results([function(*arguments)])


def _pack_results(results: list[Any]) -> Payload:
    try:
        return pack(results, share_large=False)
    except Exception as error:
        from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]

        raise MaybeEncodingError(error, results[0] if len(results) == 1 else results) from error
