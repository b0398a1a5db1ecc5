"""Builds the model of a tuner's trial, as the tuner itself would."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras_tuner
from keras_tuner.src.engine.tuner import maybe_compute_model_size

from manyfit.runs import Trial
from manyfit.runs.framework import import_keras
from manyfit.runs.names import describe
from manyfit.runs.text import rounded
from manyfit.search.tuners.own_fit import OwnFit, boards_among, objective_loggers
from manyfit.training.spec import nest
from manyfit.training.spec.script import FitCall, Reporter, Script, Trained

#: All that the tuner's `_build_hypermodel` reads.
_FOR_BUILDING = ("hypermodel", "optimizer", "loss", "metrics", "distribution_strategy")


@dataclass(frozen=True)
class Choice:
    """One of the oracle's trials, as a parameter."""

    trial_id: str
    #: That of its `HyperParameters`.
    config: Mapping[str, Any]

    @property
    def __name__(self) -> str:
        """What stands for it in a trial's name."""
        values = self.config["values"].items()
        own = (f"{name}={_text_of(v)}" for name, v in values if not name.startswith("tuner/"))
        return ",".join([self.trial_id, *own])


class Builder(Script):
    """All that a worker needs of the tuner."""

    def __init__(self, tuner: Any, own_fit: OwnFit | None) -> None:
        self._tuner = object.__new__(keras_tuner.Tuner)
        vars(self._tuner).update({name: getattr(tuner, name) for name in _FOR_BUILDING})
        self._most_parameters, self._own_fit = tuner.max_model_size, own_fit
        self.has_own_fit = own_fit is not None

    @property
    def func(self) -> Any:
        """The user's function, which names the builder and is its source, as in a `partial`."""
        build = self._tuner.hypermodel.build
        is_wrapped = getattr(build, "__name__", None) == "_build_wrapper"
        return self._tuner.hypermodel._build if is_wrapped else build

    def __call__(self, trial: Choice, start: Trial | None = None) -> Any:
        return self._build(keras_tuner.HyperParameters.from_config(trial.config))

    def run(self, reporter: Reporter, data: Mapping[str, Any], **params: Any) -> FitCall | Trained:
        hp = keras_tuner.HyperParameters.from_config(params["trial"].config)

        def declare() -> None:
            reporter.declare(hp.values, hp.get_config())

        try:
            model = self._build(hp)
            if start := params.get("start"):  # Hyperband goes on from a trial of the round before.
                fill(model, start)
            if self._own_fit is None:
                return FitCall(model)
            return self._own_fit.run(self._tuner.hypermodel, hp, model, data, declare, reporter.log)
        finally:
            declare()

    def _build(self, hp: Any) -> Any:
        model = self._tuner._build_hypermodel(hp)
        if not isinstance(model, import_keras().Model):
            raise keras_tuner.errors.FatalTypeError(
                f"The hypermodel must build a Keras model, but returned {type(model).__name__}."
            )
        size = maybe_compute_model_size(model)
        if self._most_parameters and size > self._most_parameters:
            raise keras_tuner.errors.FailedTrialError(
                f"The model has {size} parameters, which is over the `max_model_size`."
            )
        return model


def builder_for(
    tuner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Builder, dict[str, Any]]:
    """Return the builder for these arguments of `tuner.search`, and the arguments of `fit`."""
    objective = tuner.oracle.objective
    is_stock = getattr(tuner.hypermodel.fit, "__func__", None) is keras_tuner.HyperModel.fit
    if not is_stock or boards_among(kwargs.get("callbacks")):  # Those differ from trial to trial.
        own_fit, for_the_run = OwnFit.of(tuner, args, kwargs)
        return Builder(tuner, own_fit), for_the_run
    try:
        named = inspect.signature(import_keras().Model.fit).bind(None, *args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"`tune` takes the arguments of `Model.fit`, but {error}.") from None
    del named["self"]
    if loggers := objective_loggers(objective):
        named["callbacks"] = [*nest.leaves(named.get("callbacks")), *loggers]
    return Builder(tuner, None), dict(named)


def fill(model: Any, trial: Trial) -> None:
    """Give a model a trial's weights."""
    if not model.built:
        model.build_from_config(trial._details.build_config)
        model.built = True  # Older versions of Keras do not mark it.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        model.load_weights(str(trial.model_path))


def _text_of(value: Any) -> str:
    return rounded(value) if isinstance(value, float) else describe(value)
