"""A builder that decides in the worker how its model is trained, as a `HyperModel` does."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


class Reporter(Protocol):
    """Takes what a script has to tell the caller."""

    def declare(self, params: Mapping[str, Any], space: Any) -> None:
        """Give the trial the parameters that its code has turned out to have."""

    def log(self, epoch: int, logs: Mapping[str, Any]) -> None:
        """Tell of an epoch that the script has trained by itself. `epoch` counts from 1."""


@dataclass(frozen=True)
class FitCall:
    """All that is left to do is this call of `Model.fit`, which an engine takes over."""

    model: Any
    #: By name. None stands for those that the run has.
    arguments: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Trained:
    """The script has trained the model, and `metrics` describe it."""

    model: Any
    metrics: Mapping[str, Any]
    first_epoch: int
    logs: Sequence[Mapping[str, Any]]


class Script(abc.ABC):
    """Stands where a builder would. Calling it only builds the model, as for loading it."""

    @abc.abstractmethod
    def run(self, reporter: Reporter, data: Mapping[str, Any], **params: Any) -> FitCall | Trained:
        """Build the model, and go as far as no engine can. `data` has the run's data sets."""
