"""Runs the `fit` of a `HyperModel` in a worker.

Most choose some arguments and end in `return model.fit(...)`. An engine then takes over that call.
Any other runs as it is written, on Keras's own loop.
"""

from __future__ import annotations

import dis
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import keras_tuner
from keras_tuner.src.engine import tuner_utils
from keras_tuner.src.engine.objective import MultiObjective

from manyfit.runs.progress import ENDLESS
from manyfit.search.tuners import patches
from manyfit.training.compat.keras_api import BACKEND, keras, overrides, plain
from manyfit.training.spec.errors import SetupError
from manyfit.training.spec.kinds import Kind, kind_of
from manyfit.training.spec.plan import is_compiled
from manyfit.training.spec.script import FitCall, Trained
from manyfit.training.trainer import callback_setup
from manyfit.workers.context import current

#: The data sets that cannot travel, and so run in the caller.
_PIPED = Kind.TF_DATASET, Kind.GENERATOR
_ONLY_TO_PASS_ON = (
    "A `tf.data.Dataset` or a generator stays in your process, so the `fit` of a HyperModel can "
    "only pass it on, in `return model.fit(...)`. To do more, give `tune` the arrays or the files' "
    "names, and make the data set inside `fit`."
)


@dataclass(frozen=True)
class _Piped:
    """Holds the place of a data set that the run has as this argument."""

    name: str


@dataclass(frozen=True)
class OwnFit:
    """The arguments of `tuner.search`, for a hypermodel that has its own `fit`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    objective: Any
    is_hyperband: bool

    @classmethod
    def of(
        cls, tuner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[OwnFit, dict[str, Any]]:
        """Return it with the arguments of `fit`, which know nothing of the training."""
        for_the_run: dict[str, Any] = {"x": _unknown, "epochs": ENDLESS, "callbacks": []}
        for_the_run |= {n: kwargs.get(n) for n in ("steps_per_epoch", "validation_steps")}

        def placed(name: str | None, value: Any) -> Any:
            if name not in ("x", "validation_data") or kind_of(value) not in _PIPED:
                return value
            for_the_run[name] = value
            return _Piped(name)

        args = tuple(placed(None if n else "x", value) for n, value in enumerate(args))
        kwargs = {name: placed(name, value) for name, value in kwargs.items()}
        is_hyperband = isinstance(tuner, keras_tuner.Hyperband)
        return cls(args, kwargs, tuner.oracle.objective, is_hyperband), for_the_run

    def run(
        self,
        hypermodel: Any,
        hp: Any,
        model: Any,
        data: Mapping[str, Any],
        declare: Callable[[], None],
        log: Callable[[int, Mapping[str, Any]], None],
    ) -> FitCall | Trained:
        """Call the hypermodel's `fit`. `declare` is due once it has chosen its hyperparameters."""
        best = _BestEpoch(self.objective, declare, log)
        args, kwargs = self._arguments(hp, data)
        kwargs["callbacks"].append(best)
        here = sys._getframe()

        def watching(stock: Callable[..., Any]) -> Callable[..., Any]:
            can_take_over = not overrides(model, "fit")

            def fit(*args: Any, **kwargs: Any) -> Any:
                is_last = _only_returns(sys._getframe(1), up_to=here)
                if can_take_over and is_last and not best.logs and is_compiled(model):
                    return _call_of(model, stock, args, kwargs, without=best)
                declare()
                return stock(*args, **kwargs)

            return fit

        try:
            with patches.FIT.applied(watching, model):
                results = hypermodel.fit(hp, model, *args, **kwargs)
        except (AttributeError, TypeError, ValueError) as error:
            if "DatasetClient" in str(error):
                raise SetupError(_ONLY_TO_PASS_ON) from error
            raise
        if isinstance(results, FitCall):
            return results
        tuner_utils.validate_trial_results(results, self.objective, "HyperModel.fit()")
        if best.weights is not None:
            model.set_weights(best.weights)
        metrics = tuner_utils.convert_to_metrics_dict(results, self.objective)
        return Trained(model, metrics, best.first_epoch, best.logs)

    def _arguments(self, hp: Any, data: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        def real(value: Any) -> Any:
            return data[value.name] if isinstance(value, _Piped) else value

        kwargs = {name: real(value) for name, value in self.kwargs.items()}
        callbacks = callback_setup.copies_of(callback_setup.as_list(kwargs.get("callbacks")))
        folder = current().directory
        assert folder is not None
        callback_setup.give_own_files(callbacks, folder)
        kwargs["callbacks"] = [
            *callbacks,
            *_for_tensorboard(callbacks, hp),
            *objective_loggers(self.objective),
        ]
        if self.is_hyperband and "tuner/epochs" in hp.values:
            kwargs |= {name: hp.values[f"tuner/{name}"] for name in ("epochs", "initial_epoch")}
        return [*map(real, self.args)], kwargs


def objective_loggers(objective: Any) -> list[Any]:
    """Return the callbacks without which the logs would lack the objective."""
    return [_LogsTheSum(objective)] if isinstance(objective, MultiObjective) else []


def boards_among(callbacks: Any) -> list[Any]:
    """Return the `TensorBoard` callbacks beside which KerasTuner would log the hyperparameters."""
    boards = (
        c for c in callback_setup.as_list(callbacks) if isinstance(c, keras.callbacks.TensorBoard)
    )
    return list(boards) if BACKEND == "tensorflow" else []


def _for_tensorboard(callbacks: list[Any], hp: Any) -> Iterator[Any]:
    for board in boards_among(callbacks):
        api = importlib.import_module("tensorboard.plugins.hparams.api")
        values = tuner_utils.convert_hyperparams_to_hparams(hp, api)
        yield api.KerasCallback(str(board.log_dir), values, trial_id=current().name)


class _LogsTheSum(keras.callbacks.Callback):
    def __init__(self, objective: Any) -> None:
        super().__init__()
        self._objective = objective

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None and self._objective.has_value(logs):
            logs[self._objective.name] = self._objective.get_value(logs)


class _BestEpoch(keras.callbacks.Callback):
    """Does what KerasTuner's own callback does, and tells the caller of each epoch."""

    def __init__(
        self,
        objective: Any,
        declare: Callable[[], None],
        log: Callable[[int, Mapping[str, Any]], None],
    ) -> None:
        super().__init__()
        self._objective, self._declare, self._log = objective, declare, log
        self._value = float("-inf" if objective.direction == "max" else "inf")
        self.first_epoch = 0
        self.logs: list[dict[str, Any]] = []
        #: None while no epoch has logged the objective.
        self.weights: list[Any] | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self.logs:
            self.first_epoch = epoch
            self._declare()
        self.logs.append(logs := plain(dict(logs or {})))
        self._log(epoch + 1, logs)
        objective = self._objective
        if objective.has_value(logs) and objective.better_than(
            objective.get_value(logs), self._value
        ):
            self._value, self.weights = objective.get_value(logs), self.model.get_weights()


def _call_of(model: Any, fit: Any, args: Any, kwargs: Any, *, without: Any) -> FitCall:
    bound = inspect.signature(fit).bind(*args, **kwargs)
    bound.apply_defaults()
    callbacks = callback_setup.as_list(bound.arguments["callbacks"])
    return FitCall(
        model, {**bound.arguments, "callbacks": [c for c in callbacks if c is not without]}
    )


def _only_returns(frame: FrameType | None, *, up_to: FrameType) -> bool:
    """Tell whether each function below `up_to` will return what it now waits for."""
    while frame is not None and frame is not up_to:
        code = frame.f_code
        rest = [op for op in dis.get_instructions(code) if op.offset > frame.f_lasti]
        # As in `history = model.fit(...)` and then `return history`.
        is_kept = rest[0].opname == "STORE_FAST" and rest[1].opname.startswith("LOAD_FAST")
        if is_kept and rest[0].argval == rest[1].argval:
            rest = rest[2:]
        if rest[0].opname != "RETURN_VALUE" or getattr(code, "co_exceptiontable", None):
            return False
        frame = frame.f_back
    return frame is up_to


def _unknown() -> None:
    """Stands for the data, which only the hypermodel's `fit` knows."""
