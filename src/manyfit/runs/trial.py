"""The record of one trained model."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from manyfit.runs import attachments
from manyfit.runs.framework import import_keras
from manyfit.system.locks import lockable

Status = Literal["completed", "failed", "stopped"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trial:
    """One model of a run."""

    name: str
    params: dict[str, Any]
    status: Status
    seed: int
    repeat: int
    directory: Path
    #: With `folds`, the part of the rows that it validated on, from 0.
    fold: int | None = None
    #: The name that it has in common with its point's other repeats and folds.
    point: str | None = None
    #: As `keras.callbacks.History.history`.
    history: dict[str, list[Any]] = field(default_factory=dict)
    #: The metrics of the saved weights, and what `after` returned.
    metrics: dict[str, Any] = field(default_factory=dict)
    #: The monitored one of `metrics`.
    score: float | None = None
    device: str | None = None
    #: "compiled" for manyfit's loop, "fused" for that loop in a group, "keras" for `Model.fit`.
    engine: str | None = None
    engine_reason: str | None = None
    #: Whether the steps ran under XLA or `torch.compile`.
    jit_compile: bool | None = None
    #: Why the trial failed or was stopped: a traceback, where there is one.
    error: str | None = None
    #: Why it is "stopped": "timeout", "time_budget", "pruned", or "skipped: " and the reason.
    stop_reason: str | None = None
    #: From `evolve`: each epoch from which its ancestors had new parameters, and those.
    schedule: list[tuple[int, dict[str, Any]]] | None = None
    model_path: Path | None = None
    #: Loads a model that needs the code which made it. Only that process has one.
    _loader: Callable[..., Any] | None = None
    #: The names of the run's attachments that hold its rows and its columns.
    _attached: Mapping[str, str] = field(default_factory=dict)

    @property
    def validation_rows(self) -> Any:
        """The positions in `x` that it validated on, as an array. None with `validation_data`."""
        return self._attachment("validation_rows")

    def load_model(self, **keras_options: Any) -> Any:
        """The trained model. The options are those of `keras.models.load_model`."""
        if self.model_path is None:
            raise RuntimeError(self._why_no_model())
        if self.model_path.suffix == ".keras" and not zipfile.is_zipfile(self.model_path):
            state = "is damaged, or was cut short" if self.model_path.exists() else "is missing"
            raise ValueError(f"{self.model_path} {state}. Resume the run to have it made again.")
        keras = import_keras()
        if self._loader is not None:
            return self._loader(self.model_path, **keras_options)
        if self.model_path.name.endswith(".weights.h5"):
            raise RuntimeError(
                f"Keras could save only the weights of trial {self.name}, since its model has no "
                f"usable `get_config`. Build the model, then call "
                f"`model.load_weights({str(self.model_path)!r})`."
            )
        with lockable(self.model_path) as path:
            return keras.models.load_model(path, **keras_options)

    def _attachment(self, what: str) -> Any:
        name = self._attached.get(what)
        return name and attachments.read(self.directory.parents[1], name)

    def _why_no_model(self) -> str:
        if self.metrics:
            return f"Trial {self.name} was not among the `keep_best`, so its model was removed."
        if self.error is None:
            return f"Trial {self.name} saved no model. It was stopped: {self.stop_reason}."
        return f"Trial {self.name} saved no model. Its error was:\n{self.error}"

    if not TYPE_CHECKING:  # Which would then allow any attribute.

        def __getattr__(self, name: str) -> Any:
            is_of_a_model = name in ("model", "predict", "evaluate", "save", "summary")
            advice = " Get its model with `load_model()`." * is_of_a_model
            raise AttributeError(f"A trial has no attribute {name!r}.{advice}", name=name, obj=self)

    def __repr__(self) -> str:
        return f"Trial({self.name!r}, status={self.status!r}, score={self.score!r})"


def history_of(epochs: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The logs of each epoch as `History.history` has them."""
    history: dict[str, list[Any]] = {}
    for logs in epochs:
        for name, value in logs.items():
            history.setdefault(name, []).append(value)
    return history
