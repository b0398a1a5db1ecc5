"""One evolution, in one way, as a whole process: `python -m benchmarks.evolution_ways WAY JOB`.

Every way begins with the same learning rates. It saves its winner's weights, and prints that
one's validation accuracy.
"""

from __future__ import annotations

import functools
import json
import os
import pickle
import random
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import manyfit
from benchmarks import offline
from benchmarks.models import mlp
from benchmarks.races import ALLOCATOR, one_thread_each
from benchmarks.workloads import Workload

BATCH_SIZE = 32
RATES = 1e-4, 1e-1


@dataclass(frozen=True)
class Job:
    members: int
    generations: int
    rows: int
    seed: int
    cores: int
    folder: str

    @property
    def points(self) -> Any:
        return manyfit.sample(self.members, seed=self.seed, lr=manyfit.log_uniform(*RATES))

    @property
    def directory(self) -> Path:
        return Path(self.folder, "run")

    @property
    def winner(self) -> Path:
        return Path(self.folder, "winner.npz")

    @property
    def remark(self) -> Path:
        return Path(self.folder, "remark")

    def load(self) -> tuple[Any, Any, tuple[Any, Any]]:
        return Workload("", mlp, [], self.rows).load()


def with_manyfit(job: Job, method: Any) -> float:
    """Without a `method`, it is random search: each member trains alone, for as many epochs."""

    def leave_weights(model: Any) -> None:
        np.savez(f"{manyfit.current().directory}/weights.npz", *model.get_weights())

    search: Any = functools.partial(manyfit.evolve, method=method, generations=job.generations)
    if method is None:
        search = functools.partial(manyfit.fit, epochs=job.generations, restore_best_weights=True)
    x, y, validation = job.load()
    results = search(
        mlp,
        x,
        y,
        params=job.points,
        batch_size=BATCH_SIZE,
        validation_data=validation,
        monitor="val_accuracy",
        after=leave_weights,
        seed=job.seed,
        processes=job.cores,
        directory=job.directory,
        verbose=0,
    )
    assert all(trial.status == "completed" for trial in results)
    shutil.copy(results.best.directory / "weights.npz", job.winner)
    return float(results.best.score)


def with_ray(job: Job, *, is_resident: bool) -> float:
    """The members take turns in an actor for each core, or each has an actor of its own."""
    offline.require()
    one_thread_each()
    os.environ.update(
        ALLOCATOR,
        JAX_COMPILATION_CACHE_DIR=str(Path(job.folder, "cache")),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
    )
    import ray
    from ray import tune
    from ray.tune.schedulers import PopulationBasedTraining

    ray.init(
        num_cpus=job.members if is_resident else job.cores,
        include_dashboard=False,
        object_store_memory=512 << 20,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(Path(job.folder, "ray")),
    )
    random.seed(job.seed)
    rule = manyfit.PBT()
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=1,
        hyperparam_mutations={"lr": tune.loguniform(*RATES)},
        quantile_fraction=rule.fraction,
        resample_probability=0.0,
        perturbation_factors=tuple(rule.factors),
        log_config=False,
        synch=not is_resident,  # Members that take turns are paused after each epoch anyway.
    )
    results = tune.Tuner(
        tune.with_parameters(_trainable(job.seed), data=job.load()),
        param_space={"lr": tune.grid_search([point["lr"] for point in job.points])},
        tune_config=tune.TuneConfig(
            metric="accuracy", mode="max", scheduler=scheduler, reuse_actors=True
        ),
        run_config=tune.RunConfig(
            storage_path=job.folder,
            stop={"training_iteration": job.generations},
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
            verbose=0,
        ),
    ).fit()
    assert not results.errors, results.errors[0]
    job.remark.write_text(scheduler.debug_string())  # How many members it has replaced.
    best = results.get_best_result()
    state = pickle.loads(Path(best.checkpoint.path, "state").read_bytes())
    np.savez(job.winner, *state["weights"])
    return float(best.metrics["accuracy"])


def _trainable(seed: int) -> Any:
    from ray import tune

    class Member(tune.Trainable):
        """An actor builds and compiles one model. A change of trials only assigns its variables."""

        def setup(self, config: dict[str, Any], data: Any) -> None:
            import keras

            keras.utils.set_random_seed(seed)
            self.data, self.rate = data, config["lr"]
            model = self.model = mlp(self.rate, steps_per_execution=64)
            model.optimizer.build(model.trainable_variables)
            self.variables = [*model.variables, *model.optimizer.variables]
            self.first = self.values()

        def values(self) -> list[Any]:
            return [variable.numpy() for variable in self.variables]

        def assign(self, values: list[Any]) -> None:
            for variable, value in zip(self.variables, values, strict=True):
                variable.assign(value)

        def reset_config(self, config: dict[str, Any]) -> bool:
            self.rate = config["lr"]
            self.assign(self.first)
            return True

        def step(self) -> dict[str, float]:
            x, y, validation = self.data
            self.model.optimizer.learning_rate = self.rate
            history = self.model.fit(
                x,
                y,
                batch_size=BATCH_SIZE,
                validation_data=validation,
                initial_epoch=self.iteration,
                epochs=self.iteration + 1,
                verbose=0,
            )
            return {"accuracy": history.history["val_accuracy"][-1]}

        def save_checkpoint(self, folder: str) -> None:
            state = {"variables": self.values(), "weights": self.model.get_weights()}
            Path(folder, "state").write_bytes(pickle.dumps(state))

        def load_checkpoint(self, folder: str) -> None:
            self.assign(pickle.loads(Path(folder, "state").read_bytes())["variables"])

    return Member


WAYS = {
    "pbt": functools.partial(with_manyfit, method="pbt"),
    "esgd": functools.partial(with_manyfit, method="esgd"),
    "random": functools.partial(with_manyfit, method=None),
    "ray": functools.partial(with_ray, is_resident=False),
    "ray-resident": functools.partial(with_ray, is_resident=True),
}

if __name__ == "__main__":
    print(WAYS[sys.argv[1]](Job(**json.loads(sys.argv[2]))))
