"""`manyfit run`, which calls `fit` from a command line."""

# ruff: noqa: B008  Typer reads options from the defaults, and never changes them.

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any

import typer

from manyfit.cli.exits import ExitCode, fail, print_escaped

if TYPE_CHECKING:
    from manyfit.runs import Results
    from manyfit.training.run.run import Run

_DATA, _TRIALS, _KERAS, _RANKING, _STORAGE, _WHERE = (
    "Data", "Trials", "As in Keras", "Ranking", "Keeping and stopping", "Where to train",
)  # fmt: skip


def _option(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    """Declare an option whose default, None, stands for the default of `fit`."""
    return typer.Option(
        None, *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


def run(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="A function that returns a compiled model: model.py:build or package.model:build.",
            show_default=False,
        ),
    ],
    data: list[str] | None = _option(
        _DATA,
        "FILE:X,Y",
        "Arrays of a file (HDF5, MATLAB, npy, npz, IDX), or FILE.py:FUNCTION that returns the "
        "data. Repeat it where x and y are in two files.",
    ),
    validation_data: list[str] | None = _option(_DATA, "FILE:X,Y", "As --data."),
    validation_split: float | None = _option(_DATA, "FRACTION", "Validate on the last rows."),
    folds: int | None = _option(_DATA, "N", "Cross-validate."),
    groups: str | None = _option(_DATA, "FILE:NAME", "With --folds: an array of each row's group."),
    rows: str | None = _option(_DATA, "FILE:NAME", "The rows to use: an array, or a function."),
    param: list[str] | None = _option(
        _TRIALS,
        "NAME=A,B",
        "A parameter's values. Every combination is trained.",
        "--param",
        "-p",
    ),
    sample: int | None = _option(
        _TRIALS, "N", "Draw so many points instead, also from ranges: lr=log_uniform(1e-4,0.1)."
    ),
    repeats: int | None = _option(_TRIALS, "N", "Trials at each point, each with another seed."),
    seed: int | None = _option(_TRIALS, "N", "Default: 0."),
    pruner: str | None = _option(_TRIALS, "asha|FILE.py:NAME", "Stop trials that fall behind."),
    epochs: int | None = _option(_KERAS, "N", "Default: 1."),
    batch_size: int | None = _option(_KERAS, "N", "Default: 32."),
    shuffle: bool | None = _option(_KERAS, None, "Default: shuffle.", "--shuffle/--no-shuffle"),
    callbacks: str | None = _option(_KERAS, "FILE.py:NAME", "A list, or a function that makes it."),
    class_weight: str | None = _option(_KERAS, "CLASS:WEIGHT,...", "Such as 0:1,1:2.5."),
    initial_epoch: int | None = _option(_KERAS, "N", "Default: 0."),
    steps_per_epoch: int | None = _option(_KERAS, "N", "Default: all."),
    validation_steps: int | None = _option(_KERAS, "N", "Default: all."),
    validation_batch_size: int | None = _option(_KERAS, "N", "Default: --batch-size."),
    validation_freq: str | None = _option(_KERAS, "N|A,B", "Every N epochs, or after these."),
    verbose: int | None = _option(_KERAS, "0|1|2", "Nothing, a live table, or a line per epoch."),
    monitor: str | None = _option(_RANKING, "METRIC", "Default: val_loss, else loss."),
    mode: str | None = _option(_RANKING, "min|max", "Where the metric does not say which wins."),
    restore_best_weights: bool | None = _option(
        _RANKING, None, "Keep each trial's best epoch, not its last.", "--restore-best-weights"
    ),
    after: str | None = _option(
        _RANKING, "FILE.py:NAME", "A function of the trained model that returns more metrics."
    ),
    directory: str | None = _option(
        _STORAGE, "DIR", "Where the run is kept, and resumed from.", "--directory", "-d"
    ),
    overwrite: bool | None = _option(_STORAGE, None, "Start DIR afresh.", "--overwrite"),
    keep_best: int | None = _option(_STORAGE, "N", "Keep the model files of only so many trials."),
    timeout: float | None = _option(_STORAGE, "SECONDS", "For each trial."),
    time_budget: float | None = _option(_STORAGE, "SECONDS", "For the whole run."),
    devices: str | None = _option(_WHERE, "cpu|1,2", "Default: every GPU, else the CPU."),
    processes: int | None = _option(_WHERE, "N", "Workers. With 0, train in this process."),
    per_gpu: str | None = _option(_WHERE, "auto|N", "Workers that share a GPU."),
    gpus_per_task: int | None = _option(_WHERE, "N", "GPUs that each model trains on."),
    hosts_per_task: int | None = _option(_WHERE, "N", "Hosts that each model trains on."),
    split: str | None = _option(_WHERE, "data|model", "What those GPUs divide."),
    cluster: str | None = _option(_WHERE, "ray|mpi", "Train on a cluster."),
    engine: str | None = _option(
        _WHERE, "auto|fused|keras", "keras always runs Model.fit; fused stacks like trials."
    ),
) -> None:
    """Train a model at every combination of parameters, and print the ranking.

    Exits with 0; with 1 if a trial failed; 2 for bad usage; 3 if the run could not go on.
    """
    options = dict(locals())
    try:
        results = _train(options)
    except typer.Exit:  # A RuntimeError too.
        raise
    except KeyboardInterrupt:  # The run has said how to resume.
        raise typer.Exit(int(ExitCode.INTERRUPTED)) from None
    except (ValueError, TypeError, KeyError) as error:
        fail(ExitCode.BAD_USAGE, _with_option_names(str(error), options))
    except (OSError, RuntimeError, MemoryError, ImportError) as error:
        is_usage = isinstance(error, FileExistsError | NotADirectoryError)
        code = ExitCode.BAD_USAGE if is_usage else ExitCode.CANNOT_RUN
        fail(code, _with_option_names(str(error), options))
    print_escaped(f"\n{results}\n\nThe run is in {results.directory}")
    if failed := [trial for trial in results if trial.error]:
        count, first = f"{len(failed)} of {len(results)} trials", failed[0]
        fail(ExitCode.SOME_FAILED, f"{count} failed. The first was {first.name}:\n{first.error}")


def _train(options: dict[str, Any]) -> Results:
    """Train as `fit` does, but keep a mistake in the call apart from a failed trial."""
    from manyfit.cli.translation import translate
    from manyfit.runs import open_run
    from manyfit.training.run.fit import arguments_of
    from manyfit.training.run.run import Run
    from manyfit.training.spec.plan import points_of

    arguments = arguments_of(**translate(options))
    with Run(arguments, points_of(arguments.params)) as run:
        _wait(run, is_inline=arguments.processes == 0)
    try:
        return run.results()
    except Exception:
        if all(trial.status == "failed" for trial in run.trial_table.trials.values()):
            return open_run(run.directory.path)
        raise


def _wait(run: Run, is_inline: bool) -> None:
    try:
        run.wait()
    except Exception as error:
        if not is_inline:
            raise
        print_escaped("".join(traceback.format_exception(error)).rstrip(), sys.stderr)
        raise typer.Exit(int(ExitCode.SOME_FAILED)) from None


def _with_option_names(message: str, options: Collection[str]) -> str:
    """Rewrite the Python in an error message of `fit` as the command's options."""
    if "Traceback (most recent call last)" in message:
        return message

    def flag(match: re.Match[str]) -> str:
        name = match[1]
        return f"--{name.replace('_', '-')}" if name in options else match[0]

    message = re.sub(r"`params=manyfit\.grid\((\w+)=\[\.\.\.\]\)`", r"--param \1=A,B", message)
    message = re.sub(r"`manyfit\.load\(path, '(.*?)', '(.*?)'\)`", r"FILE:\1,\2", message)
    message = message.replace("call `manyfit.load(path)`", "leave out the colon")
    return re.sub(r"`(\w+)`", flag, message.replace("`params`", "--param"))
