"""How a worker makes the calls of a task, and serializes what they return."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from manyfit.devices.cuda_errors import cuda_is_broken, is_sticky
from manyfit.serialization import Payload, SharedArrays, serialize
from manyfit.serialization.definitions import withdraw_functions
from manyfit.serialization.inheritance import reset_after_task
from manyfit.serialization.registered import withdraw_modules
from manyfit.system.process import progress_counter
from manyfit.workers.messages import Map, MapMode


def call(payload: Payload) -> Payload:
    try:
        function, arguments, keywords = payload.open()
        return _serialize_results([function(*arguments, **keywords)])
    finally:
        clean_up()


def call_each(chunk: Map) -> Iterator[Payload]:
    """Make a chunk's calls, and yield their results.

    The progress counter holds how many have begun, so after a death the caller knows the rest.
    """
    function, *calls = chunk.payloads
    numbers = range(chunk.skipped, chunk.count)
    match chunk.mode:
        case MapMode.SEPARATE:
            for n in _while_cuda_works(numbers):
                yield _call_alone(n, function, calls[n], 0)
        case MapMode.COPIED:
            for n in _while_cuda_works(numbers):
                yield _call_alone(n, function, calls[0], n)
        case MapMode.SHARED:
            yield from _call_sharing(chunk.skipped, function, calls[0])


def _call_sharing(first: int, function: Payload, calls: Payload) -> Iterator[Payload]:
    """Make calls that share one copy of the function and of their arguments.

    After a write to an array in that copy, each further call gets its own. To put the array back
    would not do: a flag beside it may say that it has been filled.
    """
    finished: list[Payload] = []
    try:
        rest = _call_until_a_write(first, function, calls, finished)
    except BaseException:
        yield from finished
        raise
    yield from finished
    rest = range(0) if cuda_is_broken() else rest
    fresh = calls.open() if rest else []
    for n in _while_cuda_works(rest):
        yield _call_alone(n, function, serialize([fresh[n]], share_large=False), 0)


def _call_until_a_write(
    first: int, function_payload: Payload, calls_payload: Payload, finished: list[Payload]
) -> range:
    """Make calls until one writes to a common array, and return the calls that are left.

    The results are added to `finished`.
    """
    try:
        in_function: dict[int, Any] = {}
        in_calls: dict[int, Any] = {}
        function, calls = function_payload.open(made=in_function), calls_payload.open(made=in_calls)
        arrays = SharedArrays(in_function, calls, in_calls)
        results: list[Any] = []
        last, rest = [], range(0)
        for n in _while_cuda_works(range(first, len(calls))):
            progress_counter.set_to(n + 1)
            if results:
                reset_after_task()
            try:
                result = function(*calls[n])
            except Exception as error:
                if is_sticky(error) or cuda_is_broken():  # It costs this call alone.
                    finished.append(_serialize_results(results))
                raise
            if arrays and arrays.were_written_by(n):
                last, rest = [_serialize_results([result])], range(n + 1, len(calls))
                arrays.restore_after(n)  # Earlier results may hold them too.
                break
            results.append(result)
        finished += [_serialize_results(results), *last]
        return rest
    finally:
        clean_up()


def _while_cuda_works(calls: range) -> Iterator[int]:
    """End a chunk after a call that has broken CUDA. The caller sends the rest to a new worker."""
    for n in calls:
        yield n
        if cuda_is_broken():
            return


def clean_up() -> None:
    """Remove what a task has left in the worker."""
    withdraw_functions()
    withdraw_modules()
    reset_after_task()


def _call_alone(number: int, function_payload: Payload, calls: Payload, index: int) -> Payload:
    progress_counter.set_to(number + 1)
    try:
        function, arguments = function_payload.open(), calls.open()[index]
        return _serialize_results([function(*arguments)])
    finally:
        clean_up()


def _serialize_results(results: list[Any]) -> Payload:
    try:
        return serialize(results, share_large=False)
    except Exception as error:
        from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]

        raise MaybeEncodingError(error, results[0] if len(results) == 1 else results) from error
