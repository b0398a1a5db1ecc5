"""The record of one trained model."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from manyfit.runs import attachments
from manyfit.runs.framework import import_keras, sparing_tensorflow
from manyfit.system.locks import lockable

Status = Literal["completed", "failed", "stopped"]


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
    #: The names of the run's attachments that hold its rows and its columns.
    _attached: Mapping[str, str] = field(default_factory=dict)

    @property
    def validation_rows(self) -> Any:
        """The positions in `x` of the rows that the trial validated on, as an array.

        With `validation_data`, this is None.
        """
        return self._attachment("validation_rows")

    def load_model(self, **keras_options: Any) -> Any:
        """Load the trained model. The options are those of `keras.models.load_model`."""
        if self.model_path is None:
            raise RuntimeError(self._why_no_model())
        if self.model_path.suffix == ".keras" and not zipfile.is_zipfile(self.model_path):
            state = "is damaged, or was cut short" if self.model_path.exists() else "is missing"
            raise ValueError(f"{self.model_path} {state}. Resume the run to have it made again.")
        keras = import_keras()
        if self._loader is not None:
            return sparing_tensorflow(partial(self._loader, self.model_path, **keras_options))
        if self.model_path.name.endswith(".weights.h5"):
            raise RuntimeError(
                f"Keras could save only the weights of trial {self.name}, since its model has no "
                f"usable `get_config`. Build the model, then call "
                f"`model.load_weights({str(self.model_path)!r})`."
            )
        with lockable(self.model_path) as path:
            return sparing_tensorflow(partial(keras.models.load_model, path, **keras_options))

    def _attachment(self, what: str) -> Any:
        name = self._attached.get(what)
        return name and attachments.read(self.directory.parents[1], name)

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


def history_of(epochs: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Convert the logs of each epoch to the form of `History.history`."""
    history: dict[str, list[Any]] = {}
    for logs in epochs:
        for name, value in logs.items():
            history.setdefault(name, []).append(value)
    return history
