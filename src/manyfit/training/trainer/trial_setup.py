"""Builds a `LiveTrial` from the coordinator's order: its data, its callbacks and its model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from manyfit.serialization import Payload
from manyfit.training import distribute
from manyfit.training.batches import from_data
from manyfit.training.batches.base import Batches
from manyfit.training.compat import keras_api
from manyfit.training.compat.global_state import GlobalState, set_seed
from manyfit.training.compat.keras_api import BACKEND
from manyfit.training.engines.base import Circumstances
from manyfit.training.inspection.fingerprints.steering import partition_callbacks
from manyfit.training.spec import inputs, nest
from manyfit.training.spec.columns import Columns, columns_in
from manyfit.training.spec.inputs import Part
from manyfit.training.spec.messages import Finished, Job, OpenTrial
from manyfit.training.spec.script import Script, Trained
from manyfit.training.spec.trial import Recipe
from manyfit.training.trainer import callback_setup, scripts
from manyfit.training.trainer.building import build_model
from manyfit.training.trainer.live_trial import LiveTrial
from manyfit.training.trainer.meter import Meter
from manyfit.training.trainer.model_checks import check_model
from manyfit.training.trainer.observer import DependencyObserver
from manyfit.training.trainer.own_globals import TrialGlobals
from manyfit.training.trainer.scorer import Scorer
from manyfit.training.trainer.shared_state import SharedState
from manyfit.training.trainer.snapshots import Snapshot, refuse_loss
from manyfit.training.trainer.turn_taking import can_take_turns
from manyfit.workers.context import current


class TrialSetup:
    """Builds one trial, inside the global state that the trial then keeps.

    Args:
        is_inline: Whether the trial runs in the caller's own process.
    """

    def __init__(self, order: OpenTrial, job: Job, *, is_inline: bool) -> None:
        self._order, self._spec, self._job, self._is_inline = order, order.spec, job, is_inline
        self._snapshot = Snapshot.deserialize(order.snapshot) if order.snapshot else None
        self._params: dict[str, Any] = {}
        facts: dict[str, Any] = {
            "name": order.spec.name,
            "directory": order.directory,
            "fold": order.spec.fold,
        }
        self._state = GlobalState(dataclasses.replace(current(), params=self._params, **facts))

    def build(
        self, data: inputs.Data, meter: Meter | None, send: Callable[[object], None]
    ) -> LiveTrial | Finished:
        """Return the trial or, if a `Script` has trained it already, its report."""
        if self._snapshot is not None:
            refuse_loss([*self._snapshot.lost, *self._snapshot.traced], "is rebuilt")
        with self._state.entered(), _building_quickly():
            return self._build(data, meter, send)

    def _build(
        self, data: inputs.Data, meter: Meter | None, send: Callable[[object], None]
    ) -> LiveTrial | Finished:
        spec, job, snapshot = self._spec, self._job, self._snapshot
        distribution = distribute.distribution_for(job.split)
        self._state.include(distribution.entered)
        # Only now, so that the layers inside reserve their names in this trial's counters.
        with distribution.building():
            self._params.update(spec.params.open())
            recipe: Recipe = spec.recipe.open()
        own_globals, observer = self._keep_globals_apart(recipe), self._observe()

        if isinstance(script := recipe.model, Script):
            set_seed(spec.seed)
            reporter = scripts.ToTheCoordinator(self._order, send)
            with distribution.building():
                params = spec.arguments_of("model", self._params)
                outcome = script.run(reporter, recipe.arguments, **params)
            if isinstance(outcome, Trained):
                if observed := observer.take_observed():
                    send(observed)
                return scripts.as_finished(outcome, self._order, job)
            spec, recipe, data = scripts.as_a_trial(outcome, spec, recipe, data)
            self._spec = spec

        if any(role not in ("model", "after") for role in spec.takes):
            set_seed(spec.seed)
        parts, columns = self._parts(recipe, data, observer)
        drawn = snapshot.validation_batches if snapshot else 0
        train, validation = from_data.batches_of_trial(*parts, spec, job.tuning, drawn)
        distribution.check_data(train, validation)

        given = recipe.arguments["callbacks"]
        callbacks = self._callbacks(given)
        callbacks_steer = bool(partition_callbacks(callbacks)[0])
        observer.note_callbacks(callbacks, steer=callbacks_steer)
        shared_state = SharedState(given if callable(given) else callbacks, job.shared_places)
        callbacks = distribution.callbacks_for_this_host(callbacks)

        set_seed(spec.seed)  # Last, so that the model is the one that a plain script gets.
        with distribution.building():
            model = build_model(spec, recipe, self._params)
        check_model(model)
        came_built = model.built and not isinstance(script, Script)  # That may have built it later.
        if own_globals:
            own_globals.on_built()
        distribution.adopt(model)
        with distribution.building():
            train = train.prepare(model, for_snapshot=snapshot is not None)
        _make_variables(model, train, for_snapshot=snapshot is not None)

        after = recipe.arguments["after"]
        return LiveTrial(
            order=dataclasses.replace(self._order, spec=spec),
            model=model,
            train=train,
            validation=validation,
            scorer=Scorer.for_job(job, has_after=after is not None, has_callbacks=bool(callbacks)),
            after=after,
            columns=columns,
            rows_of_x=None if parts[0].rows is None else len(nest.leaves(parts[0].x)[0]),
            came_built=came_built,
            global_state=self._state,
            distribution=distribution,
            observer=observer,
            own_globals=own_globals,
            shared_state=shared_state,
            meter=meter,
            pending_snapshot=snapshot,
            is_held=job.holds_trials,
            given_callbacks=callbacks,
            callbacks_steer=callbacks_steer,
            tuning=job.tuning,
        )

    def _keep_globals_apart(self, recipe: Recipe) -> TrialGlobals | None:
        alternates = self._job.holds_trials or self._job.engine == "fused"
        # The caller's own process keeps what a trial does to it, unless trials alternate there.
        if self._is_inline and not alternates:
            return None
        code = recipe.model, *recipe.arguments.values()
        own_globals = TrialGlobals(code, is_inline=self._is_inline, with_environment=alternates)
        self._state.include(own_globals.entered)
        return own_globals

    def _observe(self) -> DependencyObserver:
        observer = DependencyObserver(self._order.trial, self._order.attempt, self._job.received)
        observer.note_parameters(self._params)
        self._state.include(observer.files.listening)
        return observer

    def _parts(
        self, recipe: Recipe, shared: inputs.Data, observer: DependencyObserver
    ) -> tuple[tuple[Part, Part | None], Columns]:
        """Call the data functions, and return the trial's two parts and its columns."""
        spec, given = self._spec, {**shared.arrays, **recipe.arguments}
        data = {name: given[name] for name in inputs.DATA_ARGUMENTS if name not in spec.takes}
        columns = dict(shared.columns)
        if functions := [name for name in inputs.DATA_ARGUMENTS if name not in data]:
            self._tell_rows(data, *from_data.foreseen_parts(data, spec, shared.folds))
        arguments = {name: spec.arguments_of(name, self._params) for name in functions}
        for name in functions:
            function = functools.partial(given[name], **arguments[name])
            value = observer.receive(name, function, (arguments, spec.fold))
            data[name], columns[name] = inputs.normalize(name, value), columns_in(name, value)
        data, columns = inputs.with_columns_matched(data, columns)
        parts = from_data.parts_of(data, spec, shared.folds)
        self._tell_rows(data, *parts)
        return parts, inputs.trained_on(columns)

    def _tell_rows(
        self, data: Mapping[str, Any], train: Part | None, validation: Part | None
    ) -> None:
        """Have `manyfit.current()` give the rows of these parts."""
        held_out = inputs.rows_in(validation) if data.get("validation_data") is None else None
        self._state.update_context(rows=inputs.rows_in(train), validation_rows=held_out)

    def _callbacks(self, given: Any) -> list[Any]:
        if "callbacks" in self._spec.takes:
            return callback_setup.as_list(
                given(**self._spec.arguments_of("callbacks", self._params))
            )
        callbacks = callback_setup.as_list(given)
        if not isinstance(self._spec.recipe, Payload):
            callbacks = callback_setup.copies_of(callbacks)
        if self._job.has_many_trials:
            callback_setup.give_own_files(callbacks, self._order.directory)
        return callbacks


def circumstances_of(trial: LiveTrial, *, is_inline: bool) -> Circumstances:
    """Return what an engine should know of a trial. Call this inside the trial's scope."""
    spec = trial.spec
    # A function may give each trial other data, or give all of them the same callback.
    has_own_inputs = bool(spec.takes.keys() - {"model", "after", "rows"})
    has_own_data = spec.is_scripted or not spec.takes.keys().isdisjoint(inputs.DATA_ARGUMENTS)
    runs_users_code = trial.after is not None or trial.callbacks.has_users_code
    can_join_a_group = not has_own_inputs
    if can_join_a_group and runs_users_code:
        code, own_globals = (trial.callbacks.given, trial.after), trial.own_globals
        can_join_a_group = own_globals is not None and can_take_turns(code, own_globals.names)
    return Circumstances(
        needs_stock_loop=trial.distribution.reason,
        can_join_a_group=can_join_a_group,
        may_steer_its_data=is_inline or has_own_data,
        has_own_length="epochs" in (current().params or ()),
        similar_waiting=trial.order.similar_waiting,
        is_retry=trial.attempt > 1,
    )


def _building_quickly() -> contextlib.AbstractContextManager[None]:
    if BACKEND != "jax":
        return contextlib.nullcontext()
    from manyfit.training.engines.jax import initializers

    return initializers.without_compiling()


def _make_variables(model: Any, train: Batches, *, for_snapshot: bool) -> None:
    """Build a model early, so that its metrics are known and a snapshot has somewhere to go.

    On PyTorch only for a snapshot: `fit` does this in time, and draws a random number for it.
    """
    if (batch := train.sample()) is None:
        return
    if BACKEND == "jax" or (BACKEND == "tensorflow" and keras_api.can_build_early(model)):
        keras_api.build_like_fit(model, batch)
    elif BACKEND == "tensorflow" and for_snapshot:
        keras_api.train_one_step(model, batch)  # The snapshot will undo this step.
    elif for_snapshot:
        keras_api.build_like_fit(model, batch)
