"""One search, in one way, as a whole process: `python -m benchmarks.asha_ways WAY JOB`.

Every way trains the same points from the same seed on the same batches, so a point has the same
learning curve in all of them, and none wins by luck. Each writes its epochs to the job's `journal`.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import offline
from benchmarks.models import mlp
from benchmarks.races import ALLOCATOR, hide_tensorflow, one_thread_each
from benchmarks.workloads import Workload

#: The rungs are at epochs 1, 3, 9 and so on.
REDUCTION_FACTOR = 3
BATCH_SIZE = 32


@dataclass(frozen=True)
class Job:
    points: list[dict[str, Any]]
    seed: int
    rows: int
    epochs: int
    cores: int
    folder: str

    @property
    def journal(self) -> Path:
        """manyfit keeps it anyway. The peers write the same lines."""
        return Path(self.folder, "run", "manyfit-journal.jsonl")

    def load(self) -> tuple[Any, Any, tuple[Any, Any]]:
        return Workload("", mlp, [], self.rows).load()


def with_manyfit(job: Job) -> None:
    import manyfit

    x, y, validation = job.load()
    results = manyfit.fit(
        mlp,
        x,
        y,
        params=job.points,
        epochs=job.epochs,
        batch_size=BATCH_SIZE,
        shuffle=False,
        validation_data=validation,
        monitor="val_accuracy",
        pruner=manyfit.ASHA(reduction_factor=REDUCTION_FACTOR),
        seed=job.seed,
        processes=job.cores,
        directory=job.journal.parent,
        verbose=0,
    )
    assert all(trial.status != "failed" for trial in results)


def with_ray(job: Job, *, is_tuned: bool) -> None:
    offline.require()
    _set_up_workers(job, is_tuned)
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    import ray
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler

    def report(epoch: int, accuracy: float) -> None:
        tune.report({"accuracy": accuracy})  # Which ends a trial that is to stop.

    def train(config: dict[str, Any], data: Any) -> None:
        _train(job, config["point"], data, report, is_tuned)

    ray.init(
        num_cpus=job.cores,
        include_dashboard=False,
        object_store_memory=512 << 20,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(Path(job.folder, "ray")),
    )
    scheduler = ASHAScheduler(max_t=job.epochs, grace_period=1, reduction_factor=REDUCTION_FACTOR)
    results = tune.Tuner(
        tune.with_parameters(train, data=job.load()),
        param_space={"point": tune.grid_search(job.points)},
        tune_config=tune.TuneConfig(
            metric="accuracy", mode="max", scheduler=scheduler, reuse_actors=True
        ),
        run_config=tune.RunConfig(storage_path=job.folder, verbose=0),
    ).fit()
    assert not results.errors, results.errors[0]


def with_optuna(job: Job, *, is_tuned: bool) -> None:
    """A process for each core on one journal, as Optuna advises: threads would share the GIL."""
    _set_up_workers(job, is_tuned)
    _study(job)
    process = multiprocessing.get_context("spawn").Process
    workers = [process(target=_work_on_study, args=(job, is_tuned)) for _ in range(job.cores)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert not any(worker.exitcode for worker in workers)


def _study(job: Job) -> Any:
    import optuna
    from optuna.storages.journal import JournalFileBackend

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna.create_study(
        study_name="asha",
        storage=optuna.storages.JournalStorage(JournalFileBackend(f"{job.folder}/journal")),
        direction="maximize",
        sampler=optuna.samplers.RandomSampler(),
        pruner=optuna.pruners.SuccessiveHalvingPruner(1, REDUCTION_FACTOR),
        load_if_exists=True,
    )


def _work_on_study(job: Job, is_tuned: bool) -> None:
    import optuna

    data = job.load()

    def objective(trial: Any) -> float:
        def report(epoch: int, accuracy: float) -> None:
            trial.report(accuracy, epoch)
            if epoch < job.epochs and trial.should_prune():
                raise optuna.TrialPruned

        if trial.number >= len(job.points):
            trial.study.stop()
            raise optuna.TrialPruned
        return _train(job, job.points[trial.number], data, report, is_tuned)

    _study(job).optimize(objective)


def _set_up_workers(job: Job, is_tuned: bool) -> None:
    """A thread for each. An expert also sets the allocator and JAX's compile cache."""
    job.journal.parent.mkdir()
    one_thread_each()
    if is_tuned:
        os.environ.update(ALLOCATOR)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(job.folder, "cache"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def _train(job: Job, point: dict[str, Any], data: Any, report: Any, is_tuned: bool) -> float:
    if is_tuned:
        hide_tensorflow()
    import keras

    def on_epoch_end(epoch: int, logs: dict[str, Any]) -> None:
        accuracy = float(logs["val_accuracy"])
        event = {"event": "epoch", "trial": str(point), "logs": {"val_accuracy": accuracy}}
        with job.journal.open("a") as journal:
            journal.write(json.dumps(event) + "\n")
        report(epoch + 1, accuracy)

    x, y, validation = data
    keras.utils.set_random_seed(job.seed)
    history = mlp(**point, steps_per_execution=64 if is_tuned else 1).fit(
        x,
        y,
        epochs=job.epochs,
        batch_size=BATCH_SIZE,
        shuffle=False,
        validation_data=validation,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)],
        verbose=0,
    )
    return history.history["val_accuracy"][-1]


WAYS = {
    "manyfit": with_manyfit,
    "ray": partial(with_ray, is_tuned=False),
    "optuna": partial(with_optuna, is_tuned=False),
    "tuned ray": partial(with_ray, is_tuned=True),
    "tuned optuna": partial(with_optuna, is_tuned=True),
}

if __name__ == "__main__":
    WAYS[sys.argv[1]](Job(**json.loads(sys.argv[2])))
