"""`manyfit.tune`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from manyfit.runs import Results
from manyfit.search.asking import keep_busy
from manyfit.serialization.failure import without_our_frames
from manyfit.training.run.fit import arguments_of, warn_of_failures
from manyfit.training.run.run import Run
from manyfit.training.spec.kinds import is_a

#: The arguments of `fit` that `tune` takes beside those of `tuner.search`.
_OURS = (
    "verbose", "directory", "seed", "engine", "pool", "processes", "devices", "per_gpu",
    "gpus_per_task", "cluster",
)  # fmt: skip
#: What a worker would have to call on the tuner, which stays in the caller.
_NOT_TO_OVERRIDE = (
    "search", "run_trial", "on_epoch_begin", "on_epoch_end", "on_batch_begin", "on_batch_end",
    "_build_and_fit_model", "_try_build", "_build_hypermodel",
)  # fmt: skip


def tune(tuner: Any, *args: Any, **kwargs: Any) -> Results:
    """Do what `tuner.search(*args, **kwargs)` does, with several trials at a time.

    Afterwards the tuner is as after its own search, so `get_best_models` and the rest work.

    Args:
        tuner: A `keras_tuner.Tuner`, such as `RandomSearch` or `Hyperband`.
        *args: Those of `tuner.search`.
        **kwargs: Those of `tuner.search`, and of `fit`: `verbose`, `directory`, `seed`, `engine`,
            `pool`, `processes`, `devices`, `per_gpu`, `gpus_per_task` and `cluster`.

    Returns:
        All the trials of the tuner's project. Their `best` is the tuner's.
    """
    try:
        _check(tuner)
        results = _search(tuner, args, kwargs)
    except Exception as error:
        raise without_our_frames(error)  # noqa: B904  It is the same error.
    warn_of_failures(results)
    return results


def _search(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Results:
    from manyfit.search.tuners import hypermodels, project
    from manyfit.search.tuners.oracle import OracleSearch

    ours = {name: kwargs[name] for name in _OURS if name in kwargs}
    ours.setdefault("directory", Path(tuner.project_dir, "manyfit"))
    theirs = {name: value for name, value in kwargs.items() if name not in _OURS}
    builder, for_the_run = hypermodels.builder_for(tuner, args, theirs)
    objective = tuner.oracle.objective
    given = arguments_of(
        builder,
        monitor=objective.name,
        mode=objective.direction,
        restore_best_weights=True,
        repeats=tuner.executions_per_trial,
        **for_the_run,
        **ours,
    )
    search = OracleSearch(tuner, given.options["seed"], has_own_fit=builder.has_own_fit)
    count, is_a_guess = search.expected
    with Run(given, [], expected=count, is_a_guess=is_a_guess) as run, search.running():
        keep_busy(run, search)
    return project.results_of(tuner, builder, run, search.trials)


def _check(tuner: Any) -> None:
    if not is_a(tuner, "keras_tuner", "Tuner"):
        raise TypeError(
            "`tune` takes a `keras_tuner.Tuner` first, such as `keras_tuner.RandomSearch(build, "
            f'"val_loss")`, not a {type(tuner).__name__}.'
        )
    from manyfit.training.compat.keras_api import IS_KERAS_2

    if IS_KERAS_2:
        raise ValueError(
            "`tune` needs Keras 3, since KerasTuner keeps other checkpoints on an earlier one. "
            "Upgrade Keras, or give `manyfit.fit` the points as `params`."
        )
    for name in _NOT_TO_OVERRIDE:
        if not getattr(getattr(tuner, name), "__module__", "").startswith("keras_tuner."):
            remedy = "a Keras callback" if name.startswith("on_") else "the `fit` of a `HyperModel`"
            raise TypeError(
                f"{type(tuner).__name__} overrides `{name}`, which `tune` cannot call, since it "
                f"runs the trials itself. Move that code into {remedy}."
            )
    if tuner.distribution_strategy is not None:
        raise ValueError(
            "A `distribution_strategy` cannot go to workers. Leave it out of the tuner: `tune` "
            "uses every GPU, and with `gpus_per_task` several for each model."
        )
    if "KERASTUNER_ORACLE_IP" in os.environ:
        raise ValueError(
            "KERASTUNER_ORACLE_IP asks for KerasTuner's own parallel mode, which `tune` replaces. "
            "Unset it, and run the script once."
        )
    if "://" in tuner.project_dir:
        raise ValueError(f"`tune` needs a local `directory` for the tuner, not {tuner.directory}.")
