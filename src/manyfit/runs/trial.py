"""The record of one trained model."""

from __future__ import annotations

import math
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from manyfit.runs import attachments
from manyfit.runs.details import Details
from manyfit.runs.framework import import_keras, sparing_tensorflow
from manyfit.runs.spool import PIECE_BYTES
from manyfit.system.locks import lockable

Status = Literal["completed", "failed", "stopped"]
#: The parts of a `.keras` file that differ each time that one model is saved.
_INCIDENTAL = ("metadata.json", "config.json")
#: When this process has last started each run directory afresh.
overwritten_at: dict[Path, float] = {}


class OnePoint(dict[str, Any]):
    """A trial's parameters where all are lists, so that `fit` can tell them from a grid."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trial:
    """The record of one model of a run: its parameters, its outcome and its files."""

    name: str
    params: dict[str, Any]
    status: Status
    seed: int
    repeat: int
    directory: Path
    #: The fold that the trial validated on, counted from 0. It is None without `folds`.
    fold: int | None = None
    #: The name that the trial has in common with its point's other repeats and folds.
    point: str | None = None
    #: The metrics of each epoch, as in `keras.callbacks.History.history`.
    history: dict[str, list[Any]] = field(default_factory=dict)
    #: The metrics of the saved weights, and what `after` returned.
    metrics: dict[str, Any] = field(default_factory=dict)
    #: The value of the monitored metric in `metrics`.
    score: float | None = None
    device: str | None = None
    #: The engine that trained the model: "compiled" is manyfit's loop, "fused" is that loop in a
    #: group, and "keras" is `Model.fit`.
    engine: str | None = None
    engine_reason: str | None = None
    #: This is true if the steps ran under XLA or `torch.compile`.
    jit_compile: bool | None = None
    #: The reason why the trial failed or was stopped, as a traceback where there is one.
    error: str | None = None
    #: The cause of the status "stopped": "timeout", "time_budget", "pruned", or "skipped: " and
    #: the reason.
    stop_reason: str | None = None
    #: After `evolve`, this lists each epoch at which the trial's ancestors got new parameters,
    #: with those parameters.
    schedule: list[tuple[int, dict[str, Any]]] | None = None
    model_path: Path | None = None
    #: The loader of a model that needs the code which made it. Only the training process has one.
    _loader: Callable[..., Any] | None = None
    #: The names of the run's attachments that it has, such as its rows and its builder's source.
    _attached: Mapping[str, str] = field(default_factory=dict)
    _details: Details = field(default_factory=Details)
    #: The metric that gives the `score`, and whether its "min" or its "max" is best.
    _monitor: str | None = None
    _mode: str | None = None
    _known_since: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        if looks_like_a_grid(self.params):
            object.__setattr__(self, "params", OnePoint(self.params))

    @property
    def best_epoch(self) -> int | None:
        """The number of epochs after which `monitor` was best, or None if no epoch has logged it.

        Those before `initial_epoch` count, as they do in `epochs`.
        """
        name, sign = self._monitor or "", -1 if self._mode == "max" else 1
        values = self.history.get(name, [])
        positions = self._details.logged_at.get(name, range(self._epochs_run))
        if self._mode is None or len(values) != len(positions):
            return None
        pairs = zip(values, positions, strict=True)
        scores = [(sign * v, n) for v, n in pairs if isinstance(v, Real) and not math.isnan(v)]
        return self._details.first_epoch + min(scores)[1] + 1 if scores else None

    @property
    def validation_rows(self) -> Any:
        """The positions in `x` of the rows that the trial validated on, as an array.

        With `validation_data`, this is None.
        """
        return self._attachment("validation_rows")

    def load_model(self, **keras_options: Any) -> Any:
        """Load the trained model. The options are those of `keras.models.load_model`."""
        self._check_is_still_there()
        if self.model_path is None:
            raise RuntimeError(self._why_no_model())
        if self.model_path.suffix == ".keras" and not zipfile.is_zipfile(self.model_path):
            state = "is damaged, or was cut short" if self.model_path.exists() else "is missing"
            raise ValueError(f"{self.model_path} {state}. Resume the run to have it made again.")
        keras = import_keras()
        if self._loader is not None:
            return sparing_tensorflow(partial(self._loader, self.model_path, **keras_options))
        if self.model_path.name.endswith(".weights.h5"):
            cause = "Keras could save only the weights, since it has no usable `get_config`."
            raise RuntimeError(self._how_to_rebuild(cause))
        try:
            with lockable(self.model_path) as path:
                return sparing_tensorflow(partial(keras.models.load_model, path, **keras_options))
        except (AttributeError, ImportError, NotImplementedError, TypeError, ValueError) as error:
            if self._details.call is None:
                raise
            cause = (
                f"Keras says: {_gist_of(error)} It takes your classes and functions as "
                "`custom_objects`, and runs a saved lambda with `safe_mode=False`."
            )
            raise ValueError(self._how_to_rebuild(cause)) from None

    @property
    def __name__(self) -> str:
        """What it is called as a parameter's value, as a function is."""
        return self.name

    @property
    def _run(self) -> Path:
        return self.directory.parent.parent

    @property
    def _epochs_run(self) -> int:
        return max(map(len, self.history.values()), default=0)

    def _check_is_still_there(self) -> None:
        """Raise if its folder may now hold the model of another trial with the same name."""
        if overwritten_at and overwritten_at.get(self._run.resolve(), 0) > self._known_since:
            raise RuntimeError(
                f"The model of trial {self.name} is gone, since a later call has overwritten "
                f"{self._run}. Use the results of that call."
            )

    def _checksums_of_weights(self) -> list[int] | None:
        """Return numbers that are the same wherever and whenever equal weights were saved."""
        if self.model_path is None or not self.model_path.exists():
            return None
        if self.model_path.suffix != ".keras":
            with self.model_path.open("rb") as file:
                return [*map(zlib.crc32, iter(partial(file.read, PIECE_BYTES), b""))]
        with zipfile.ZipFile(self.model_path) as archive:
            return [part.CRC for part in archive.infolist() if part.filename not in _INCIDENTAL]

    def _how_to_rebuild(self, cause: str) -> str:
        steps = [f"model = {self._details.call or 'build(**trial.params)'}"]
        if config := self._details.build_config:
            # Older versions of Keras do not mark it as built.
            steps += [f"model.build_from_config({config!r})", "model.built = True"]
        steps.append(f"model.load_weights({str(self.model_path)!r})")
        text = (
            f"The model of trial {self.name} cannot be loaded without the code that made it. "
            f"{cause} With its builder, this line gives the model:\n    {'; '.join(steps)}"
        )
        if name := self._attached.get("source"):
            text += f"\nThe builder's source is in {self._run / attachments.FOLDER / name}"
        return text

    def _attachment(self, what: str) -> Any:
        name = self._attached.get(what)
        return name and attachments.read(self._run, name)

    def _why_no_model(self) -> str:
        if self.metrics:
            return f"Trial {self.name} was not among the `keep_best`, so its model was removed."
        if self.error is None:
            return f"Trial {self.name} saved no model. It was stopped: {self.stop_reason}."
        return f"Trial {self.name} saved no model. Its error was:\n{self.error}"

    if not TYPE_CHECKING:  # A type checker would then allow any attribute.

        def __getattr__(self, name: str) -> Any:
            is_of_a_model = name in ("model", "predict", "evaluate", "save", "summary")
            advice = " Get its model with `load_model()`." * is_of_a_model
            raise AttributeError(f"A trial has no attribute {name!r}.{advice}", name=name, obj=self)

    def __repr__(self) -> str:
        return f"Trial({self.name!r}, status={self.status!r}, score={self.score!r})"


def looks_like_a_grid(params: Mapping[str, Any]) -> bool:
    return bool(params) and all(isinstance(value, list | range) for value in params.values())


def _gist_of(error: BaseException) -> str:
    """Return the first sentence of the innermost error. The rest may be a whole model's config."""
    while error.__context__ is not None and not error.__suppress_context__:
        error = error.__context__
    return str(error).partition("\n")[0].partition(". ")[0][:200].rstrip(".") + "."


def history_of(epochs: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Convert the logs of each epoch to the form of `History.history`."""
    history: dict[str, list[Any]] = {}
    for logs in epochs:
        for name, value in logs.items():
            history.setdefault(name, []).append(value)
    return history
