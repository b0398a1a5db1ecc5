"""The trials of a run, and their ranking."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from manyfit.runs.ranking import can_rank, ranked
from manyfit.runs.summary import Summary, summarise
from manyfit.runs.table import ROWS, TextTable, table_of_points, table_of_trials
from manyfit.runs.trial import Trial

if TYPE_CHECKING:
    from manyfit.devices import Devices


class Results(Sequence[Trial]):
    """The trials of a run, in the order in which they were given.

    Printing the results shows the trials ranked.
    """

    directory: Path
    """The directory in which the run is kept."""

    def __init__(
        self, trials: Iterable[Trial], directory: Path, monitor: str, mode: str | None
    ) -> None:
        self.directory = directory
        self._trials = tuple(trials)
        self._monitor, self._mode = monitor, mode

    @overload
    def __getitem__(self, index: int) -> Trial: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Trial]: ...
    def __getitem__(self, index: int | slice) -> Trial | Sequence[Trial]:
        return self._trials[index]

    def __len__(self) -> int:
        return len(self._trials)

    @property
    def best(self) -> Trial:
        """The trial with the best score.

        A completed trial is preferred, and a diverged one is never chosen. With `repeats` or
        `folds`, this is the best trial of the point with the best mean.
        """
        if in_order := self._ranked():
            return in_order[0]
        raise ValueError(
            f"No trial is best: none has a finite {self._monitor!r} and a loss that is not NaN.\n"
            f"{self}"
        )

    def top(self, n: int) -> Results:
        """Return the ranked trials of the best `n` points, best first."""
        if not hasattr(n, "__index__") or n < 1:
            raise ValueError(
                f"`n`, the number of points, must be a whole number from 1, not {n!r}."
            )
        in_order = self._ranked()
        points = set(list(dict.fromkeys(trial.point or trial for trial in in_order))[:n])
        trials = (trial for trial in in_order if (trial.point or trial) in points)
        return Results(trials, self.directory, self._monitor, self._mode)

    def summary(self) -> list[Summary]:
        """Return the mean score and the spread of each point's repeats and folds, best first."""
        return summarise(self, self._mode)

    def to_dataframe(self) -> Any:
        """Return a `pandas.DataFrame` with each trial's parameters, outcome and metrics."""
        try:
            import pandas
        except ImportError:
            raise ImportError("`to_dataframe` needs pandas: run `pip install pandas`.") from None
        return pandas.DataFrame(rows_of(self))

    def plot(self, metric: str | None = None, *, top: int = 5, ax: Any = None) -> Any:
        """Draw each trial's learning curve with matplotlib, and return the `Axes`.

        Args:
            metric: The name of a metric in the trials' histories. The default is the monitored
                metric, or else the loss.
            top: The number of best points that get a colour and a label. The rest are grey.
            ax: The `Axes` to draw on. By default, a new figure is made.
        """
        from manyfit.runs.plot import plot_curves

        return plot_curves(self.summary(), metric, self._monitor, top, ax)

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        verbose: int | str = 0,
        sample_weight: Any = None,
        steps: int | None = None,
        custom_objects: Mapping[str, Any] | None = None,
        safe_mode: bool | None = None,
        pool: Any = None,
        processes: int | None = None,
        devices: Devices = None,
        per_gpu: int = 1,
    ) -> list[dict[str, Any] | None]:
        """Evaluate the trials' models on this data, in parallel, and return each one's metrics.

        A trial without a model gives None. `batch_size`, `sample_weight` and `steps` mean what they
        mean in Keras, `custom_objects` and `safe_mode` what they mean in `load_model`, and the rest
        what they mean in `fit`. `verbose` has no effect.
        """
        arguments = dict(locals())
        from manyfit.training.run import inference

        return inference.evaluate(arguments.pop("self"), **arguments)

    def predict(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        verbose: int | str = 0,
        steps: int | None = None,
        custom_objects: Mapping[str, Any] | None = None,
        safe_mode: bool | None = None,
        pool: Any = None,
        processes: int | None = None,
        devices: Devices = None,
        per_gpu: int = 1,
    ) -> list[Any]:
        """Run `Model.predict` for the trials' models, in parallel, and return each one's output.

        The arguments mean what they mean in `evaluate`.
        """
        arguments = dict(locals())
        from manyfit.training.run import inference

        return inference.predict(arguments.pop("self"), **arguments)

    def predict_out_of_fold(self, x: Any, **options: Any) -> list[Any]:
        """Predict each row of `fit`'s `x` with the models that validated on it.

        The options are those of `predict`.

        Returns:
            An array for each point, in the order of `summary()`. A row holds the mean of those
            models' outputs, or NaN if there is none.
        """
        from manyfit.training.run import ensembles

        return ensembles.predict_out_of_fold(self, x, options)

    def ensemble(self, x: Any = None, y: Any = None, **options: Any) -> Any:
        """Return one Keras model that gives the mean of these trials' outputs.

        With data, its members and their weights are chosen greedily on those rows, by `monitor` or
        else by the loss. After `folds`, pass the `x` and `y` of `fit`: points are then judged by
        their out-of-fold predictions, and join with all their models. The options are those of
        `predict`.
        """
        from manyfit.training.run import ensembles

        return ensembles.ensemble(self, x, y, options)

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()

    def _table(self, most: int | None = ROWS, *, by_trial: bool = False) -> TextTable:
        if self._has_groups() and not by_trial:
            return table_of_points(self.summary(), self._monitor, most)
        return table_of_trials(self._in_order(), self._monitor, most)

    def _has_groups(self) -> bool:
        return len({trial.point or trial for trial in self}) < len(self)

    def _ranked(self) -> list[Trial]:
        if not self._has_groups():
            return ranked(self, self._mode)
        return [trial for point in self.summary() for trial in ranked(point.trials, self._mode)]

    def _in_order(self) -> list[Trial]:
        """Return all trials: the ranked ones, then the failed ones, then the rest."""
        others = (trial for trial in self if not can_rank(trial))
        return [*self._ranked(), *sorted(others, key=lambda trial: trial.error is None)]


def rows_of(trials: Sequence[Trial], *reserved: str) -> list[dict[str, Any]]:
    """Return a dict for each trial. A column whose name is taken gets a prefix in every row."""
    own = ("status", "score", "repeat", "fold", "stop_reason", "best_epoch")
    taken = {"name", *own, "epochs_run", *reserved}
    metrics = _columns((trial.metrics for trial in trials), "metric_", taken)
    params = _columns((trial.params for trial in trials), "param_", taken | {*metrics.values()})
    return [
        {
            "name": trial.name,
            **{column: _by_name(trial.params.get(name)) for name, column in params.items()},
            **{name: getattr(trial, name) for name in own},
            "epochs_run": trial._epochs_run,
            **{column: trial.metrics.get(name) for name, column in metrics.items()},
        }
        for trial in trials
    ]


def _by_name(value: Any) -> Any:
    return value.name if isinstance(value, Trial) else value


def _columns(each: Iterable[dict[str, Any]], prefix: str, taken: set[str]) -> dict[str, str]:
    columns = {name: name for names in each for name in names}
    for name in columns.keys() & taken:
        column = prefix + name
        while column in taken or column in columns:
            column = prefix + column
        columns[name] = column
    return columns
