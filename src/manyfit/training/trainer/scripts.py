"""Turns what a `Script` gives into a trial for the engines, or into one that has ended."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from manyfit.runs.details import Details, positions_of_rare_metrics
from manyfit.runs.trial import history_of
from manyfit.training.compat.global_state import RandomState
from manyfit.training.compat.keras_api import plain
from manyfit.training.spec import inputs, messages
from manyfit.training.spec.options import options_at
from manyfit.training.spec.script import FitCall, Trained
from manyfit.training.spec.trial import Recipe, TrialSpec
from manyfit.training.trainer import saving


@dataclass(frozen=True)
class ToTheCoordinator:
    """The `Reporter` of one attempt."""

    order: messages.OpenTrial
    send: Callable[[object], None]

    def declare(self, params: Mapping[str, Any], space: Any) -> None:
        self.send(messages.Declared(self.order.trial, self.order.attempt, dict(params), space))

    def log(self, epoch: int, logs: Mapping[str, Any]) -> None:
        self.send(messages.EpochLogged(self.order.trial, self.order.attempt, epoch, plain(logs)))


def as_a_trial(
    call: FitCall, spec: TrialSpec, recipe: Recipe, data: inputs.Data
) -> tuple[TrialSpec, Recipe, inputs.Data]:
    """Return the same three for a trial whose builder gives the call's model, as it is now."""
    random_state = RandomState.capture()

    def build() -> Any:
        random_state.install()
        return call.model

    if (given := call.arguments) is None:
        return replace(spec, takes={"model": ()}), replace(recipe, model=build), data
    options = options_at(given, {**spec.options, "seed": spec.order_seed})
    data = inputs.prepare(
        options, None, **{name: given.get(name) for name in inputs.DATA_ARGUMENTS}
    )
    del options["seed"]
    spec = replace(spec, takes={"model": (), "callbacks": ()}, options=options, is_scripted=True)
    arguments = {**data.others, "callbacks": lambda: given["callbacks"], "after": None}
    return spec, Recipe(build, arguments), data


def as_finished(
    trained: Trained, order: messages.OpenTrial, job: messages.Job
) -> messages.Finished:
    model, metrics, logs = trained.model, plain(dict(trained.metrics)), plain(list(trained.logs))
    return messages.Finished(
        order.trial,
        order.attempt,
        was_stopped=False,
        history=history_of(logs),
        metrics=metrics,
        score=float(metrics[job.monitor]),
        mode=job.mode,
        engine="keras",
        engine_reason="the `fit` of the HyperModel does more than to end in `model.fit`",
        jit_compile=bool(getattr(model, "jit_compile", False)),
        model=saving.save(model, order.directory),
        update_model=None,
        details=Details(
            first_epoch=trained.first_epoch,
            logged_at=positions_of_rare_metrics(logs),
            build_config=saving.build_config_of(model),
        ),
    )
