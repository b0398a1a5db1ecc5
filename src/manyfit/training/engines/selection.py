"""Gives each trial to the first engine that can train it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from manyfit.training.batches.base import Batches
from manyfit.training.engines.base import Circumstances, Control, Engine, Grouping, Logs, Trainable
from manyfit.training.engines.compiled import CompiledEngine
from manyfit.training.engines.self_check import SelfCheck
from manyfit.training.engines.stock import StockEngine
from manyfit.training.spec.tuning import Tuning


class Engines:
    """The engines that `fit(engine=wanted)` allows, the fastest first.

    The next one can take a trial over at the start of any epoch. The last can train any trial.
    """

    def __init__(self, wanted: str, tuning: Tuning) -> None:
        self._engines: list[Engine] = [StockEngine()]
        if wanted != "keras":
            fuses, check = wanted == "fused", SelfCheck(tuning)
            self._engines.insert(0, CompiledEngine(tuning, fuses=fuses, check=check))
        self._wanted = wanted

    def admit(self, trial: Trainable, circumstances: Circumstances) -> Grouping:
        groupings = {engine: engine.admit(trial, circumstances) for engine in self._engines}
        return groupings[self._engine_of(trial)]

    def train(self, trials: Sequence[Trainable], until: int, control: Control[Any]) -> None:
        for engine in self._engines:
            live = filter(control.is_live, trials)
            engine.train([t for t in live if self._engine_of(t) is engine], until, control)

    def evaluate(self, trial: Trainable, data: Batches) -> Logs:
        return self._engine_of(trial).evaluate(trial, data)

    def computation(self, trial: Trainable) -> str | None:
        return self._engine_of(trial).computation(trial)

    def describe(self, trial: Trainable) -> tuple[str, str]:
        """Return the engine's name, and why no faster one trains the trial or else how it does."""
        name, reason = self._engine_of(trial).describe(trial)
        if self._wanted == "keras":
            return name, 'engine="keras" was asked for'
        return name, self._engines[0].why_not(trial) or reason

    def release(self, trial: Trainable) -> None:
        for engine in self._engines:
            engine.release(trial)

    def _engine_of(self, trial: Trainable) -> Engine:
        return next(engine for engine in self._engines if engine.why_not(trial) is None)
