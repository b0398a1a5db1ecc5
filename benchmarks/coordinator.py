"""How many trials and epochs one coordinator handles in a second.

The coordinator and its run directory are real. One real trial is recorded, and every later one is
answered at once with the same messages: by a few workers through an engine, or by many simulated
ones in this process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

import manyfit
from benchmarks.models import mlp
from manyfit.devices import Placement
from manyfit.scheduler import decisions, events
from manyfit.serialization import serialize
from manyfit.training.run import executors, run
from manyfit.training.spec import messages

WORKERS = 4
EPOCHS = 101
_GPUS_OF_A_HOST = 8


def rates(engine: str, trials: int) -> tuple[float, float]:
    """Return how many trials, and how many epochs, the coordinator handles in a second.

    Each trial has a model of 0.6 MB to save.

    The coordinator's CPU time counts, since the workers and the engine use the same cores.
    """
    with (
        manyfit.Pool(WORKERS, cluster=engine) as pool,
        mock.patch.object(executors, "serve", _serve),
    ):
        _seconds(WORKERS, 1, pool)
        return _rates(lambda epochs: _seconds(trials, epochs, pool, time.process_time) / trials)


def rates_among(workers: int) -> tuple[float, float]:
    """Return the `rates` with so many trials under way, by the clock, so the disk counts too."""

    def seconds_of_a_trial(epochs: int) -> float:
        recording, receive = _Recording(), executors.PoolExecutor.receive

        def listen(executor: Any, deliver: executors.Deliver, timeout: float) -> None:
            receive(executor, lambda slot, message: deliver(slot, recording.note(message)), timeout)

        with mock.patch.object(executors.PoolExecutor, "receive", listen):
            _seconds(1, epochs, pool)
        executor = contextlib.nullcontext(_Simulated(workers, recording))
        with mock.patch.object(run, "start_executor", return_value=executor):
            return _seconds(workers, epochs, None) / workers

    with manyfit.Pool(1) as pool:
        return _rates(seconds_of_a_trial)


def _rates(seconds_of_a_trial: Callable[[int], float]) -> tuple[float, float]:
    short, long = map(seconds_of_a_trial, (1, EPOCHS))
    return 1 / short, (EPOCHS - 1) / (long - short)


def _seconds(
    trials: int, epochs: int, pool: manyfit.Pool | None, clock: Callable[[], float] = time.monotonic
) -> float:
    x, y = np.zeros((32, 784), "float32"), np.zeros(32, "int64")
    points = [{"lr": (1 + n) / 1e6} for n in range(trials)]
    with tempfile.TemporaryDirectory() as folder:
        began = clock()
        results = manyfit.fit(
            mlp, x, y, params=points, epochs=epochs, pool=pool, directory=folder, verbose=0
        )
        assert all(len(trial.history["loss"]) == epochs for trial in results)
        return clock() - began


class _Recording:
    """What a worker said of its first trial."""

    def __init__(self) -> None:
        self._reports: list[Any] = []
        self._attempts: dict[int, int] = {}

    @property
    def is_whole(self) -> bool:
        return bool(self._reports) and isinstance(self._reports[-1], events.Ended)

    def note(self, message: object) -> object:
        if isinstance(message, events.Opened):
            message = dataclasses.replace(message, group_size=1)  # It trains alone, as all will.
        if isinstance(message, events.Report):
            self._reports.append(message)
        return message

    def answer(self, command: object) -> list[Any]:
        opened = 1 + [isinstance(report, events.Opened) for report in self._reports].index(True)
        if isinstance(command, messages.OpenTrial):
            trial, due = command.trial, self._reports[:opened]
            self._attempts[trial] = command.attempt
        elif isinstance(command, decisions.Advance):
            (trial,), due = command.trials, self._reports[opened:]
        else:
            return []
        return [_as_from(trial, self._attempts[trial], report) for report in due]


def _as_from(trial: int, attempt: int, report: Any) -> Any:
    if isinstance(report, messages.Identified):  # Else the trials would be trained as one.
        report = dataclasses.replace(report, identity=str(trial))
    return dataclasses.replace(report, trial=trial, attempt=attempt)


def _serve(placement: Placement, connection: messages.Connection) -> None:
    from manyfit.training.run.executors import serve

    serve(placement, _Replaying(connection))


class _Replaying:
    """A real worker's connection, which answers all trials but the first from the recording."""

    def __init__(self, connection: messages.Connection) -> None:
        self._connection, self.poll, self._recording = connection, connection.poll, _Recording()

    def send(self, obj: object) -> None:
        self._connection.send(self._recording.note(obj))

    def receive(self) -> Any:
        while True:
            command = self._connection.receive()
            if not (reports := self._recording.is_whole and self._recording.answer(command)):
                return command
            for report in reports:
                self._connection.send(report)


class _Simulated:
    """An `Executor` whose workers say one thing each in rotation."""

    def __init__(self, workers: int, recording: _Recording) -> None:
        self.placements = [
            Placement((f"gpu:{n % _GPUS_OF_A_HOST}",), 1, host=f"node{n // _GPUS_OF_A_HOST}")
            for n in range(workers)
        ]
        self.is_packed, self.started_at = False, time.monotonic()
        self.serialize = self.serialize_data = serialize
        self._recording = recording
        self._pending: deque[tuple[int, Iterator[object]]] = deque(
            (slot, iter([messages.Ready()])) for slot in range(workers)
        )

    def send(self, slot: int, command: object) -> None:
        self._pending.append((slot, iter(self._recording.answer(command))))

    def receive(self, deliver: executors.Deliver, timeout: float) -> None:
        slot, reports = self._pending.popleft()
        if (message := next(reports, None)) is not None:
            self._pending.append((slot, reports))
            deliver(slot, message)
