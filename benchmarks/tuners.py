"""`manyfit.tune` against KerasTuner's own search: `python -m benchmarks.tuners [--help]`.

Each way is a whole process, which searches the same random points of differing widths.
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from benchmarks import models, ways
from benchmarks.races import ALLOCATOR, BACKENDS, hide_tensorflow, report, timed
from benchmarks.suite import MLPS

TARGETS = {"search": 4, "tuned parallel": 2}
WORKLOAD = replace(MLPS, train_rows=10_000, epochs=5)


def build(hp: Any, **compile_options: Any) -> Any:
    widths = (hp.Int("units_1", 16, 128), hp.Int("units_2", 16, 128))
    return models.mlp(hp.Float("lr", 1e-4, 1e-2, sampling="log"), widths, **compile_options)


def search(way: str, trials: int, is_toy: bool, folder: str) -> float:
    """Return the best validation accuracy."""
    hide_tensorflow()
    import keras_tuner

    workload = WORKLOAD.toy() if is_toy else WORKLOAD
    workload = replace(workload, build=build)
    if way == "tuned parallel":
        workload = ways.tuned(workload, os.path.join(folder, "cache"))
    builder = functools.partial(_with_hp, workload.build)
    tuner = keras_tuner.RandomSearch(builder, "val_accuracy", trials, seed=1, directory=folder)
    data = (None, None, None) if ways.is_the_chief() else workload.load()
    arguments = workload.arguments(*data) | {"epochs": workload.epochs, "verbose": 0}
    if way == "manyfit":
        import manyfit

        os.environ["MANYFIT_CACHE_DIR"] = os.path.join(folder, "cache")
        manyfit.tune(tuner, **arguments)
    else:
        tuner.search(**arguments)
    return float(tuner.oracle.get_best_trials()[0].score)


def _with_hp(builder: Any, hp: Any) -> Any:
    return builder(hp=hp)


def _one_way(way: str, trials: int, is_toy: bool) -> None:
    if folder := os.environ.get(ways.TUNERS_FOLDER):
        ways.note_accuracy(os.environ["KERASTUNER_TUNER_ID"], search(way, trials, is_toy, folder))
    elif way == "tuned parallel":
        print(max(ways.as_keras_tuners("benchmarks.tuners")))
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(search(way, trials, is_toy, folder))


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--way", choices=["manyfit", *TARGETS], help="run only this, untimed")
    given = parser.parse_args(arguments)
    if given.way:
        _one_way(given.way, given.trials, given.toy)
        return
    flags = ["--trials", str(given.trials), *["--toy"] * given.toy, "--way"]
    for backend in given.backends:
        print(f"{given.trials} random points on {backend}", flush=True)
        runs = {
            way: [timed("benchmarks.tuners", [*flags, way], backend)]
            for way in ("manyfit", "search")
        }
        offline = [sys.executable, "-m", "benchmarks.tuners", *flags, "tuned parallel"]
        runs["tuned parallel"] = [timed("benchmarks.offline", offline, backend, **ALLOCATOR)]
        report(runs, TARGETS)


if __name__ == "__main__":
    main(sys.argv[1:])
