"""One sweep in one way, as a process: `python -m benchmarks.ways [--help]`.

It prints the seconds that are reckoned for what was cut off, and the best validation accuracy.
Only manyfit also saves its models.
"""

from __future__ import annotations

import argparse
import functools
import math
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import offline
from benchmarks.races import one_thread_each
from benchmarks.stock import import_keras, seconds_left, train
from benchmarks.suite import SUITE
from benchmarks.workloads import Table, Workload

#: The variable that names the folder which KerasTuner's processes have in common.
TUNERS_FOLDER = "SWEEP_FOLDER"


def with_manyfit(workload: Workload) -> float:
    import manyfit

    arguments = workload.arguments(*workload.load())
    if isinstance(workload, Table):
        arguments |= {"validation_data": None, "folds": workload.splits()}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["MANYFIT_CACHE_DIR"] = cache  # It has measured nothing yet.
        results = manyfit.fit(
            workload.build,
            **arguments,
            params=workload.points,
            epochs=workload.epochs,
            engine=workload.engine,
            monitor="val_accuracy",
            directory=folder,
            verbose=0,
        )
    assert all(trial.status == "completed" for trial in results)
    scores = [t.metrics["val_accuracy"] for t in results if t.point == results.best.point]
    return statistics.mean(scores)


def in_a_loop(workload: Workload) -> float:
    data = workload.load()
    return max(train(workload, point, data).accuracy for point in workload.points)


def with_joblib(workload: Workload, deadline: float) -> tuple[float, float]:
    """Return the seconds that are reckoned for what the deadline cuts off, and the accuracy."""
    import joblib

    def in_time(point: dict[str, Any], data: Any, is_due: bool) -> Any:
        return (is_due or time.time() < deadline) and train(workload, point, data, deadline)

    one_thread_each()
    data, points, task = workload.load(), workload.points, joblib.delayed(in_time)
    if deadline < math.inf:  # Those that run have to stand for all.
        points = random.Random(0).sample(points, len(points))
    due = workload.least_points * _cores()
    tasks = (task(point, data, n < due) for n, point in enumerate(points))
    trained = [*filter(None, joblib.Parallel(n_jobs=-1, batch_size=1)(tasks))]
    return seconds_left(trained, len(points)), max(each.accuracy for each in trained)


def with_ray(workload: Workload) -> float:
    offline.require()
    one_thread_each()
    os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    import ray
    from ray import tune

    def objective(config: dict[str, Any], data: Any) -> dict[str, float]:
        return {"accuracy": train(workload, config["point"], data).accuracy}

    with tempfile.TemporaryDirectory() as folder:
        ray.init(
            num_cpus=_cores(),
            include_dashboard=False,
            object_store_memory=512 << 20,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            gpus = ray.cluster_resources().get("GPU", 0)
            share = {"cpu": 1, "gpu": max(gpus / _cores(), 1 / 8) if gpus < _cores() else 1}
            trainable = tune.with_parameters(objective, data=workload.load())
            results = tune.Tuner(
                tune.with_resources(trainable, share) if gpus else trainable,
                param_space={"point": tune.grid_search(workload.points)},
                tune_config=tune.TuneConfig(reuse_actors=True),
                run_config=tune.RunConfig(storage_path=folder, verbose=0),
            ).fit()
        finally:
            ray.shutdown()
    assert not results.errors, results.errors[0]
    return max(result.metrics["accuracy"] for result in results)


def with_optuna(workload: Workload) -> float:
    """A process for each core on one journal, since threads would share the GIL."""
    import joblib
    import optuna
    from optuna.storages.journal import JournalFileBackend

    def work(study: Any, data: Any) -> None:
        def objective(trial: Any) -> float:
            if trial.number >= len(workload.points):
                study.stop()
                raise optuna.TrialPruned
            return train(workload, workload.points[trial.number], data).accuracy

        study.optimize(objective)

    one_thread_each()
    with tempfile.TemporaryDirectory() as folder:
        storage = optuna.storages.JournalStorage(JournalFileBackend(f"{folder}/journal"))
        study, data = optuna.create_study(storage=storage, direction="maximize"), workload.load()
        joblib.Parallel(n_jobs=-1)(joblib.delayed(work)(study, data) for _ in range(_cores()))
        return study.best_value


def with_keras_tuner(workload: Workload) -> float:
    if TUNERS_FOLDER in os.environ:
        return _as_one_keras_tuner(workload)
    accuracies = as_keras_tuners("benchmarks.ways")
    assert len(accuracies) == len(workload.points)
    return max(accuracies)


def as_keras_tuners(module: str) -> list[float]:
    """Run this command again, as a chief and as a tuner for each core. Return what they noted."""
    offline.require()  # The chief's port has no secret.
    one_thread_each()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(KERASTUNER_ORACLE_IP="127.0.0.1", KERASTUNER_ORACLE_PORT=port)
        os.environ.update({TUNERS_FOLDER: folder, "OMP_NUM_THREADS": "1"})
        command = [sys.executable, "-m", module, *sys.argv[1:]]
        chief, *tuners = [
            subprocess.Popen(command, env={**os.environ, "KERASTUNER_TUNER_ID": name})
            for name in ("chief", *(f"tuner{n}" for n in range(_cores())))
        ]
        codes = [tuner.wait() for tuner in tuners]
        chief.kill()  # It would sleep for a while, which is no part of the sweep.
        chief.wait()
        accuracies = [float(file.read_text()) for file in Path(folder).glob("*.accuracy")]
    assert not any(codes)
    return accuracies


def is_the_chief() -> bool:
    return os.environ.get("KERASTUNER_TUNER_ID") == "chief"


def note_accuracy(name: object, accuracy: float) -> None:
    Path(os.environ[TUNERS_FOLDER], f"{name}.accuracy").write_text(str(accuracy))


def _as_one_keras_tuner(workload: Workload) -> float:
    import keras_tuner

    data = () if is_the_chief() else workload.load()

    class Search(keras_tuner.GridSearch):
        def run_trial(self, trial: Any) -> float:
            number = trial.hyperparameters.get("point")
            accuracy = train(workload, workload.points[number], data).accuracy
            note_accuracy(number, accuracy)
            return -accuracy

    space = keras_tuner.HyperParameters()
    space.Choice("point", list(range(len(workload.points))))
    Search(hyperparameters=space, directory=os.environ[TUNERS_FOLDER]).search()
    return 0.0


def start(workload: Workload) -> float:
    """All that joblib does before a worker builds its first model."""
    import joblib

    workload.load()
    task = joblib.delayed(lambda: import_keras(workload).version())
    joblib.Parallel(n_jobs=-1)(task() for _ in range(_cores()))
    return math.nan


def tuned(workload: Workload, cache: str) -> Workload:
    """What an expert adds: the best options of `compile`, and JAX's compile cache."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    options = workload.tuned.get(os.environ["KERAS_BACKEND"], {})
    return replace(workload, build=functools.partial(_tuned_build, workload.build, **options))


def _tuned_build(build: Callable[..., Any], **point: Any) -> Any:
    if os.environ["KERAS_BACKEND"] == "torch":
        import torch

        torch.set_flush_denormal(True)
    return build(**point)


def _cores() -> int:
    import joblib

    return int(joblib.cpu_count())


#: With stock `Model.fit`, as most people run it.
PLAIN = {"manyfit": with_manyfit, "joblib": with_joblib, "for loop": in_a_loop}
TUNED = {
    "tuned joblib": with_joblib,
    "tuned loop": in_a_loop,
    "Ray Tune": with_ray,
    "Optuna": with_optuna,
    "KerasTuner": with_keras_tuner,
}
PEERS = tuple(way for way in PLAIN | TUNED if way != "manyfit")


def main() -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=SUITE)
    parser.add_argument("way", choices=[*PLAIN, *TUNED, "start", "prepare"])
    parser.add_argument("--cut", type=float, default=math.inf)
    parser.add_argument("--toy", action="store_true")
    given = parser.parse_args()
    workload = SUITE[given.workload].toy() if given.toy else SUITE[given.workload]
    if given.way == "prepare":
        workload.prepare()
        return 0, math.nan
    way = (PLAIN | TUNED | {"start": start})[given.way]
    with tempfile.TemporaryDirectory() as cache:
        workload = tuned(workload, cache) if given.way in TUNED else workload
        if way is with_joblib:
            return with_joblib(workload, time.time() + given.cut)
        return 0, way(workload)


if __name__ == "__main__":
    print(*main())
