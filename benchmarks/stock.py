"""A peer's trials, with stock `Model.fit`. A peer that is cut short has the rest reckoned."""

from __future__ import annotations

import importlib
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.races import hide_tensorflow
from benchmarks.workloads import OnTfData, Workload

#: The first epoch compiles, and the second is like all the others.
_LEAST_EPOCHS = 2


class Trained(NamedTuple):
    """A point, with all its folds."""

    accuracy: float
    worker: int
    began: float
    ended: float
    #: The seconds of all its epochs, and of those that were cut off, at the pace of the last.
    epochs: float
    cut_off: float


def import_keras(workload: Workload) -> Any:
    if not isinstance(workload, OnTfData):
        hide_tensorflow()
    return importlib.import_module("keras")


def train(
    workload: Workload,
    point: dict[str, Any],
    data: Any,
    deadline: float = math.inf,
    clock: Callable[[], float] = time.time,
) -> Trained:
    """Train a point. After the `deadline`, leave out epochs whose number is known."""
    keras = import_keras(workload)

    class Watch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            self.began = clock()

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            self.pace, self.done = clock() - self.began, epoch + 1
            if clock() > deadline and self.done >= _LEAST_EPOCHS and not workload.stops_early:
                self.model.stop_training = True

    began, accuracies, epochs, cut_off = clock(), [], 0.0, 0.0
    for fold in workload.folds_of(*data):
        arguments, watch = workload.arguments(*fold), Watch()
        arguments["callbacks"] = [*arguments.get("callbacks", ()), watch]
        history = workload.build(**point).fit(**arguments, epochs=workload.epochs, verbose=0)
        accuracies.append(workload.accuracy_in(history.history))
        length = watch.done if workload.stops_early else workload.epochs
        epochs += length * watch.pace
        cut_off += (length - watch.done) * watch.pace
    return Trained(statistics.mean(accuracies), os.getpid(), began, clock(), epochs, cut_off)


def seconds_left(trained: Sequence[Trained], points: int) -> float:
    """Reckon how much longer the workers would have taken for all points, in their favour.

    A point that has not started counts as the mean of those that were not their worker's first.
    If there is none, it counts as its epochs alone. The workers then end at the same moment.
    """
    if len(trained) == points and not any(each.cut_off for each in trained):
        return 0.0
    in_order = sorted(trained, key=lambda each: each.began)
    ends = {each.worker: each.ended for each in in_order}
    firsts = {each.worker: each for each in reversed(in_order)}.values()
    later = [each.ended - each.began + each.cut_off for each in trained if each not in firsts]
    a_point = statistics.mean(later or [each.epochs for each in trained])
    work = (points - len(trained)) * a_point + sum(each.cut_off for each in trained)
    return statistics.mean(ends.values()) + work / len(ends) - max(ends.values())
