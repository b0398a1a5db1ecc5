"""`manyfit.fit`."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from manyfit.devices import Devices
from manyfit.pool import Pool
from manyfit.runs import Results
from manyfit.serialization.failure import without_our_frames
from manyfit.training.run.run import Run
from manyfit.training.spec.arguments import Arguments
from manyfit.training.spec.plan import points_of


def fit(
    models: Any,
    x: Any = None,
    y: Any = None,
    *,
    params: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | Literal["auto"] = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | Literal["batch"] = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Sequence[int] = 1,
    monitor: str | None = None,
    mode: Literal["auto", "min", "max"] = "auto",
    restore_best_weights: bool = False,
    seed: int = 0,
    repeats: int = 1,
    folds: Any = None,
    groups: Any = None,
    pruner: Any = None,
    rows: Any = None,
    after: Callable[..., Mapping[str, Any] | None] | None = None,
    directory: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    keep_best: int | None = None,
    timeout: float | None = None,
    time_budget: float | None = None,
    engine: Literal["auto", "fused", "keras"] = "auto",
    pool: Pool | None = None,
    processes: int | None = None,
    devices: Devices = None,
    per_gpu: int | Literal["auto"] = "auto",
    gpus_per_task: int = 1,
    hosts_per_task: int = 1,
    split: Literal["data", "model"] = "data",
    cluster: Literal["ray", "mpi"] | None = None,
    **keras_2_arguments: Any,
) -> Results:
    """Train every model at every point of `params`, in parallel, on one copy of the data.

    The arguments of `keras.Model.fit` mean what they mean there. A parameter goes to whoever names
    it: the builder; the argument of that name, such as `batch_size`; or a function that is given in
    place of `x`, `y`, `sample_weight`, `validation_data`, `rows` or `callbacks`.

    Args:
        models: A function that returns a compiled model, a compiled model (which is trained in
            place), or a list or dict of those.
        x: Arrays or what is like them, such as an open h5py data set or a DataFrame. Or a
            `PyDataset`, a `tf.data.Dataset`, a torch `Dataset` or `DataLoader`, or a generator,
            which runs once for all the models that train at a time.
        params: A dict for each point, such as `manyfit.grid(units=[64, 128])` makes; or one
            dict, for one point. A value may be a `Trial`, whose model a builder can load.
        monitor: The metric that ranks trials. By default `val_loss`, else `loss`.
        mode: Whether the lowest or the highest value wins, where the metric does not say.
        restore_best_weights: Keep each trial's best epoch, not its last.
        seed: With the repeat's number, it decides a trial's seed; with the epoch, the rows' order.
        repeats: The trials at each point, each with another seed.
        folds: Cross-validate: each point is trained once for each fold, and ranked by the mean. A
            number, a scikit-learn splitter, or pairs of training and validation rows.
        groups: A value for each row, for the splitter. With a number of `folds`, no group lands on
            both sides.
        pruner: "asha" or a `manyfit.ASHA`, which stops the trials that fall behind.
        rows: The indices of the rows to use. `validation_split` applies to them.
        after: Called in the worker with the trained model. Its dict joins `Trial.metrics`.
        directory: Where the run is kept. By default a new folder under `manyfit-runs/`. A run
            that is there already is resumed.
        overwrite: Start `directory` afresh. Only manyfit's own files are removed.
        keep_best: Keep the model files of only so many trials.
        timeout: The seconds after which a trial is stopped.
        time_budget: The seconds after which all are.
        engine: "keras" always runs `Model.fit`; "auto" compiles the loop where that is the same.
            "fused" always stacks the trials of one architecture into one program.
        pool: A `manyfit.Pool` whose warm workers do the training.
        processes: As for `Pool`. With 0, train in this process and raise the first error at once.
        devices: As for `Pool`.
        per_gpu: As for `Pool`. "auto" packs each GPU by what its trials are measured to need.
        gpus_per_task: The GPUs that each model trains on.
        hosts_per_task: The hosts that each model trains on, with `gpus_per_task` of each.
        split: What those GPUs divide: each batch, or the model.
        cluster: As for `Pool`.

    Returns:
        The trials in the order given, failed ones included. If all fail, the first error is raised.
    """
    try:
        arguments = Arguments(
            models=models,
            x=x,
            y=y,
            params=params,
            batch_size=batch_size,
            epochs=epochs,
            verbose=verbose,
            callbacks=callbacks,
            validation_split=validation_split,
            validation_data=validation_data,
            shuffle=shuffle,
            class_weight=class_weight,
            sample_weight=sample_weight,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_batch_size=validation_batch_size,
            validation_freq=validation_freq,
            monitor=monitor,
            mode=mode,
            restore_best_weights=restore_best_weights,
            seed=seed,
            repeats=repeats,
            folds=folds,
            groups=groups,
            pruner=pruner,
            rows=rows,
            after=after,
            directory=directory,
            overwrite=overwrite,
            keep_best=keep_best,
            timeout=timeout,
            time_budget=time_budget,
            engine=engine,
            pool=pool,
            processes=processes,
            devices=devices,
            per_gpu=per_gpu,
            gpus_per_task=gpus_per_task,
            hosts_per_task=hosts_per_task,
            split=split,
            cluster=cluster,
            keras_2_arguments=keras_2_arguments,
        )
        with Run(arguments, points_of(params)) as run:
            run.wait()
        results = run.results()
    except Exception as error:
        raise without_our_frames(error)  # noqa: B904  It is the same error.
    warn_of_failures(results)
    return results


def arguments_of(*given: Any, **named: Any) -> Arguments:
    """Return the `Arguments` of a call with the signature and the defaults of `fit`."""
    bound = inspect.signature(fit).bind(*given, **named)
    bound.apply_defaults()
    return Arguments(**bound.arguments)


def warn_of_failures(results: Results) -> None:
    """Warn the user's code, two calls up, of trials that failed or never trained."""
    if unfinished := [trial for trial in results if trial.error]:
        first = unfinished[0]
        failed = sum(trial.status == "failed" for trial in unfinished)
        verb = "failed" if failed == len(unfinished) else "failed or were stopped"
        warnings.warn(
            f"{len(unfinished)} of {len(results)} trials {verb}; each has the cause in "
            f"`trial.error`. The first was {first.name}:\n{first.error}",
            RuntimeWarning,
            stacklevel=3,
        )
    elif not any(trial.history or trial.status == "completed" for trial in results):
        first = results[0]
        warnings.warn(
            f"None of the {len(results)} trials has trained; each has the cause in "
            f"`trial.stop_reason`. That of {first.name} is {first.stop_reason!r}.",
            RuntimeWarning,
            stacklevel=3,
        )
