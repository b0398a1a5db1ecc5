"""The arguments of `fit`, checked as far as that needs neither the data nor a model."""

from __future__ import annotations

import difflib
import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, Literal

from manyfit.devices import Devices
from manyfit.pool import Pool
from manyfit.training.spec.folds import Folds
from manyfit.training.spec.options import checked_options, one_of, whole_number
from manyfit.training.spec.plan import is_model, named_models
from manyfit.training.spec.tuning import Tuning

#: The arguments that a parameter may set for its trial.
_OPTIONS = (
    "batch_size", "epochs", "validation_split", "shuffle", "class_weight", "initial_epoch",
    "steps_per_epoch", "validation_steps", "validation_batch_size", "validation_freq", "seed",
)  # fmt: skip
_KERAS_2_ARGUMENTS = ("workers", "use_multiprocessing", "max_queue_size")
#: The arguments that scikit-learn and other tuners have under other names.
_IN_OTHER_LIBRARIES = {
    "cv": "folds", "executions_per_trial": "repeats", "metric": "monitor", "n_jobs": "processes",
    "objective": "monitor", "param_grid": "params", "random_state": "seed", "scoring": "monitor",
}  # fmt: skip


@dataclass(kw_only=True, eq=False, repr=False)
class Arguments:
    """The arguments of one call of `fit`, which describes them and has their defaults.

    The data arguments are only held here. `inputs` checks and converts them.
    """

    models: Any
    x: Any
    y: Any
    params: Any
    batch_size: Any
    epochs: Any
    verbose: int | str
    callbacks: Any
    validation_split: Any
    validation_data: Any
    shuffle: Any
    class_weight: Any
    sample_weight: Any
    initial_epoch: Any
    steps_per_epoch: Any
    validation_steps: Any
    validation_batch_size: Any
    validation_freq: Any
    monitor: str | None
    mode: str
    restore_best_weights: bool
    seed: Any
    repeats: int
    #: `Folds` or None, once checked.
    folds: Any
    groups: Any
    pruner: Any
    rows: Any
    after: Callable[..., Any] | None
    directory: str | os.PathLike[str] | None
    overwrite: bool
    keep_best: int | None
    timeout: float | None
    time_budget: float | None
    engine: str
    pool: Pool | None
    processes: int | None
    devices: Devices
    per_gpu: int | Literal["auto"]
    gpus_per_task: int
    hosts_per_task: int
    split: str
    cluster: str | None
    keras_2_arguments: Mapping[str, Any]
    #: No argument of `fit` sets this.
    tuning: Tuning = field(default_factory=Tuning)
    #: The checked values of the arguments that a parameter may set. Read those from here.
    options: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        _ignore_keras_2(self.keras_2_arguments, self.models)
        one_of("overwrite", self.overwrite, (False, True))
        one_of("verbose", self.verbose, ("auto", 0, 1, 2))
        one_of("mode", self.mode, ("auto", "min", "max"))
        one_of("engine", self.engine, ("auto", "fused", "keras"))
        one_of("split", self.split, ("data", "model"))
        one_of("cluster", self.cluster, (None, "ray", "mpi"))
        for name in ("timeout", "time_budget"):
            seconds = getattr(self, name)
            if seconds is not None and not (isinstance(seconds, Real) and float(seconds) > 0):
                raise ValueError(f"`{name}` must be a number of seconds above 0, not {seconds!r}.")
        if self.after is not None and not callable(self.after):
            raise TypeError(f"`after` must be a function of the trained model, not {self.after!r}.")
        if self.monitor is not None and not isinstance(self.monitor, str):
            raise TypeError(
                f"`monitor` must be a metric's name, such as 'val_loss', not {self.monitor!r}."
            )
        self.repeats = whole_number("repeats", self.repeats, 1)
        self.hosts_per_task = whole_number("hosts_per_task", self.hosts_per_task, 1)
        if self.keep_best is not None:
            self.keep_best = whole_number("keep_best", self.keep_best, 1)
        self.options = checked_options({name: getattr(self, name) for name in _OPTIONS})
        self.folds = Folds.of(self.folds, self.groups, self.options["seed"])
        self._check_workers()

    def _check_workers(self) -> None:
        pool, processes = self.pool, self.processes
        chosen = self.devices is not None, self.per_gpu != "auto", self.gpus_per_task != 1
        chooses_devices = any(chosen) or self.cluster
        check_pool(pool)
        if pool is not None and (chooses_devices or processes is not None):
            raise ValueError(
                "Pass `processes`, `devices`, `per_gpu`, `gpus_per_task` and `cluster` to the "
                "`Pool`, not beside it."
            )
        if processes == 0 and chooses_devices and self.hosts_per_task == 1:
            raise ValueError(
                "processes=0 trains in this process, on whatever devices it sees. "
                "Leave out `devices`, `per_gpu`, `gpus_per_task` and `cluster`."
            )


def check_pool(pool: object) -> None:
    if pool is not None and not isinstance(pool, Pool):
        raise TypeError(f"`pool` must be a `manyfit.Pool`, not a {type(pool).__module__} one.")


def _ignore_keras_2(arguments: Mapping[str, Any], models: Any) -> None:
    for name in arguments:
        if name not in _KERAS_2_ARGUMENTS:
            advice = _advice_on(name, models)
            raise TypeError(f"fit() got an unexpected keyword argument {name!r}. {advice}")
    if arguments:
        warnings.warn(
            f"manyfit ignores Keras 2's {' and '.join(f'`{name}`' for name in arguments)}. "
            "To set the number of models that train at once, pass `processes`.",
            stacklevel=5,
        )


def _advice_on(keyword: str, models: Any) -> str:
    builders = (model for _, model in named_models(models) if not is_model(model))
    if any(keyword in inspect.signature(builder).parameters for builder in builders):
        return f"The builder takes it, so pass `params=manyfit.grid({keyword}=[...])`."
    known = [each.name for each in fields(Arguments)]
    close = difflib.get_close_matches(keyword, known, n=1, cutoff=0.8)
    if guess := _IN_OTHER_LIBRARIES.get(keyword) or next(iter(close), None):
        return f"Did you mean {guess!r}?"
    return "No builder names it either. `help(manyfit.fit)` lists the arguments."
