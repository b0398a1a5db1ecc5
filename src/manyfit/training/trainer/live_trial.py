"""One trial in a worker, from building its model to saving it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from manyfit.serialization import Payload
from manyfit.training import distribute
from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.batches.selection import (
    Source,
    batches_in,
    feeds_of,
    foreseen_parts,
    in_whole_executions,
    parts_of,
)
from manyfit.training.batches.stream import Stream
from manyfit.training.compat import keras_api
from manyfit.training.compat.global_state import GlobalState, set_seed
from manyfit.training.compat.keras_api import BACKEND
from manyfit.training.compat.model_state import Snapshot, WeightsUpdate
from manyfit.training.inspection.fingerprints.steering import sort_out
from manyfit.training.spec import inputs
from manyfit.training.spec.columns import columns_in
from manyfit.training.spec.errors import SetupError
from manyfit.training.spec.messages import (
    EpochLogged,
    Finished,
    Job,
    Observed,
    OpenTrial,
    SavedModel,
)
from manyfit.training.spec.options import validates_after
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot
from manyfit.training.spec.trial import Recipe
from manyfit.training.trainer import saving, trial_callbacks
from manyfit.training.trainer.after import call_after
from manyfit.training.trainer.building import build_model
from manyfit.training.trainer.callback_states import CallbackStates
from manyfit.training.trainer.model_checks import check_model, note_trained
from manyfit.training.trainer.observer import Observer
from manyfit.training.trainer.own_globals import OwnGlobals
from manyfit.training.trainer.scorer import Scorer
from manyfit.training.trainer.shared_state import SharedState
from manyfit.training.trainer.side_state import SideState
from manyfit.workers.context import current

#: A trial that cannot go on exactly starts over, unless that would cost more seconds than these.
_MOST_TO_REPEAT = 60.0
#: Keras 3 keeps so many of a generator's first batches, and begins every validation with them.
_KEPT_BY_KERAS = 2


class LiveTrial:
    """Engines train its `model` on its `train` data, and tell its `callbacks` as `Model.fit` does.

    All that touches it happens inside `ambient.entered()`.
    """

    def __init__(
        self,
        order: OpenTrial,
        report: Callable[[EpochLogged], None],
        look_for_stop: Callable[[], None],
    ) -> None:
        self.id, self.attempt, self.spec = order.trial, order.attempt, order.spec
        self.options, self.similar_waiting = self.spec.options, order.similar_waiting
        #: The epochs done.
        self.epoch: int = self.options["initial_epoch"]
        self.was_stopped = order.is_pruned
        #: What there is to keep if `after` fails.
        self.saved: SavedModel | None = None
        self.last_snapshot: SerializedSnapshot | None = None
        #: Warnings for the caller that have yet to be sent.
        self.notices: set[str] = set()
        self._directory, self._report, self._look_for_stop = order.directory, report, look_for_stop
        self._snapshot: Snapshot | None = Snapshot.thaw(order.snapshot) if order.snapshot else None
        self._rungs = order.rungs
        self._cheap_to_repeat_until = time.monotonic() + (0 if order.snapshot else _MOST_TO_REPEAT)
        self._side: SideState | None = None
        self._globals: OwnGlobals | None = None
        self._has_traced = False
        #: The epoch up to which this process has read the trial's data set.
        self.data_epoch = self.epoch
        self.train: Source
        self._params: dict[str, Any] = {}
        self.global_state = GlobalState(
            dataclasses.replace(
                current(),
                params=self._params,
                name=self.spec.name,
                directory=order.directory,
                fold=self.spec.fold,
            )
        )

    def build(self, job: Job, data: inputs.Data, *, is_inline: bool) -> None:
        if self._snapshot is not None:
            refuse_loss([*self._snapshot.lost, *self._snapshot.traced], "is rebuilt")
        self.distribution = distribute.distribution_for(job.split)
        self.global_state.include(self.distribution.entered)
        # Only now, so that the layers inside reserve their names in this trial's counters.
        with self.distribution.building():
            self._params.update(self.spec.params.open())
            recipe: Recipe = self.spec.recipe.open()
        self._after = recipe.arguments["after"]
        # The caller's own process keeps what a trial does to it, unless trials take turns there.
        if not is_inline or job.holds_trials or job.engine == "fused":
            self._globals = OwnGlobals(
                (recipe.model, *recipe.arguments.values()), is_inline=is_inline
            )
            self.global_state.include(self._globals.entered)
        self.observer = Observer(self.id, self.attempt, job.received)
        self.observer.see_parameters(self._params)
        self.global_state.include(self.observer.files.listening)
        if any(role not in ("model", "after") for role in self.spec.takes):
            set_seed(self.spec.seed)
        self._make_feeds(recipe, data)
        self.distribution.see_data(self.train, self.validation)
        callbacks = self._make_callbacks(recipe.arguments["callbacks"], job)
        self._callbacks_steer = bool(sort_out(callbacks)[0])
        self.observer.see_callbacks(callbacks, steer=self._callbacks_steer)
        given = recipe.arguments["callbacks"]
        self._shared = SharedState(given if callable(given) else callbacks, job.overlap)
        callbacks = self.distribution.own_callbacks(callbacks)

        set_seed(self.spec.seed)  # Last, so that the model is the one that a plain script gets.
        with self.distribution.building():
            model = build_model(self.spec, recipe, self._params)
        check_model(model)
        if self._globals:
            self._globals.on_built()
        self.model = model
        self.distribution.adopt(model)
        self.train = in_whole_executions(self.train, model)

        self.scorer = Scorer.for_job(
            job, has_after=self._after is not None, has_callbacks=bool(callbacks)
        )
        steps = self.options["steps_per_epoch"] or batches_in(self.train)
        self.callbacks = trial_callbacks.TrialCallbacks(
            callbacks, self.model, self, epochs=self.options["epochs"], steps=steps
        )
        self._is_held = job.holds_trials
        if isinstance(self.train, ArrayBatches):
            self._make_variables(self.train.sample())
        elif keras_api.IS_KERAS_2 and isinstance(self.train.x, Stream):
            with self.distribution.building():
                self.train.x.build_like_keras_2(model, for_snapshot=self._snapshot is not None)
        self.model.stop_training = self._snapshot is not None and self._snapshot.has_stopped
        if self._snapshot is not None:
            self.epoch = self._snapshot.epoch
        self._states = CallbackStates(self.callbacks.stateful, model)

    @property
    def is_over(self) -> bool:
        return self.was_stopped or self.model.stop_training or self.epoch >= self.options["epochs"]

    @property
    def epochs_ahead(self) -> int:
        """At most. A held trial has no end, and is taken to have come half of its way."""
        return self.epoch + 1 if self._is_held else self.options["epochs"] - self.epoch

    @property
    def has_a_place_in_its_data(self) -> bool:
        """Whether an epoch's batches may depend on how many the earlier epochs have read."""
        return bool(self.options["steps_per_epoch"]) or batches_in(self.train) is None

    @property
    def reads_every_batch_again(self) -> bool:
        """Whether, when rebuilt, it has to read the finished epochs of its data set in full."""
        return self.has_a_place_in_its_data and not self._is_held

    @property
    def _can_replay_data(self) -> bool:
        has_keras_3_loop = not (keras_api.IS_KERAS_2 or keras_api.overrides(self.model, "fit"))
        return (
            isinstance(self.train, ArrayBatches)
            or has_keras_3_loop
            or not self.has_a_place_in_its_data
        )

    @property
    def _sees_all_shapes_in_an_epoch(self) -> bool:
        parts = [part for part in (self.train, self.validation) if part is not None]
        is_whole = self.options["validation_freq"] == 1 and not self.options["steps_per_epoch"]
        return is_whole and all(isinstance(part, ArrayBatches) for part in parts)

    def validates_in(self, epoch: int) -> bool:
        return self.validation is not None and validates_after(epoch + 1, self.options)

    def stop(self) -> None:
        self.was_stopped = self.model.stop_training = True

    def let_go_of_data(self) -> None:
        """Keras's objects form cycles, so this one may stay in memory long after its end."""
        del self.train, self.validation

    def snapshot(self) -> SerializedSnapshot | None:
        """None where a rebuilt trial could not go on exactly, and so has to go further back.

        A held trial cannot, so it gets what there is, and is refused only if it is rebuilt.
        """
        if not self.scorer.logs or self._side is None or self._side.has_other_variables:
            return None
        lacks = None if self._is_held else _lacking_in_snapshots(self.train)
        if lacks and (time.monotonic() < self._cheap_to_repeat_until or not self._can_replay_data):
            return None
        changes = self._side.changes()
        states, left_out = self._states.take(only_plain=self._is_held)
        lost = [*changes.lost, *left_out]
        if not self._is_held and (lost or changes.traced):
            return None
        callbacks_act = self._callbacks_steer or changes.reach_the_model
        frozen = dataclasses.replace(
            Snapshot.take(self.epoch, self.model, states, self.scorer),
            side_state=changes.restorable,
            lost=lost if callbacks_act else [],
            traced=changes.traced,
            validation_batches=self._validation_batches,
        ).freeze()
        is_planned = callbacks_act and self.callbacks.has_read_epochs and not self._is_held
        planned_epochs = self.options["epochs"] if is_planned else None
        return frozen and dataclasses.replace(frozen, lacks=lacks, planned_epochs=planned_epochs)

    def restore(self, snapshot: Snapshot) -> None:
        """Take on its variables, its random state and that of its callbacks, once begun."""
        assert self._side is not None
        self._states.restore(snapshot.callbacks)
        snapshot.restore(self.model)
        self._side.restore(snapshot.side_state)
        if not self._has_traced:
            self._side.pin()

    def observed(self) -> Observed | None:
        """Return what the trial has been seen to depend on since the last call."""
        is_doubtful = self._side and self.callbacks.given and not self._callbacks_steer
        if is_doubtful and self._side and self._side.changes().reach_the_model:
            self.observer.note_that_callbacks_act()
        return self.observer.news()

    def undoing_globals(self) -> contextlib.AbstractContextManager[None]:
        """Around a call of the builder whose model is only looked at."""
        return self._globals.undoing() if self._globals else contextlib.nullcontext()

    def finish(self, engine: str, reason: str, evaluate: Callable[[bool], Any]) -> Finished:
        """End the training as `Model.fit` does, then score and save the model."""
        if self._snapshot is not None:  # It was stopped before it could go on.
            self.callbacks.on_train_begin()
        if self._side is not None:
            self._side.unpin()
        model, scorer = self.model, self.scorer
        # A trial that was stopped may be in the middle of an epoch.
        snapshot = None if self.was_stopped or self._is_held else self.snapshot()
        note_trained(model)  # Again, since it may have been built only by training.
        if scorer.logs:
            scorer.see_last_weights(model)
            keras_api.finalize_weights(model)
        if self.callbacks.has_begun:
            self.callbacks.finish(scorer.logs[-1] if scorer.logs else {})
        measure = evaluate if keras_api.can_evaluate(model) else lambda _: {}
        ask_callbacks = functools.partial(self.callbacks.log_again, scorer.monitor, self.epoch - 1)
        metrics = keras_api.plain(scorer.settle(model, measure, ask_callbacks))

        self.last_snapshot = snapshot
        saved, hand_back = self._save()  # Before `after`, which may change the model or fail.
        if self._after is not None:
            after = functools.partial(self._call, "after", self._after)
            outcome = call_after(after, model, scorer.monitor)
            if outcome.scores_new_weights:
                saved, hand_back = self._save()
                metrics = keras_api.plain(measure(False) | measure(True))
            metrics |= outcome.metrics
        score = scorer.final_score(model, metrics)
        facts = {
            "rows": current().rows if saved.skeleton else None,  # Loading may call the builder.
            "validation_rows": current().validation_rows,
            "columns": self._columns or None,
        }
        return Finished(
            self.id,
            self.attempt,
            was_stopped=self.was_stopped,
            history=scorer.history,
            metrics=metrics,
            score=score,
            mode=scorer.mode,
            engine=engine,
            engine_reason=self.distribution.reason or reason,  # Which building may have changed.
            jit_compile=bool(getattr(model, "jit_compile", False)),
            model=saved,
            hand_back=hand_back,
            snapshot=snapshot,
            attachments={name: value for name, value in facts.items() if value is not None},
        )

    def check_monitor(self) -> None:
        """Before the first epoch, as far as the metrics' names are known by then."""
        model = self.model
        if (
            keras_api.IS_KERAS_2
            or keras_api.unbuilt_parts(model) & {"metrics", "loss"}
            or keras_api.overrides(model, "train_step", "test_step", "compute_metrics")
            or keras_api.has_own_loop(model)
        ):
            return
        names = list(model.get_metrics_result()) if self.scorer.is_required else []
        names += [f"val_{name}" for name in names if self.validation is not None]
        may_add_logs = self.callbacks.runs_users_code("on_epoch_end")
        if self.scorer.monitor in names or not (
            may_add_logs or self.scorer.monitor.startswith("learning_rate")
        ):
            self.scorer.check(model, names)

    # As the `Listener` of its callbacks:

    def on_begun(self) -> None:
        self._side = SideState(self.model, self.callbacks.given, self._after)
        self._states.on_begun(self._side.objects)
        if self._snapshot is None:
            # Where `BackupAndRestore` says which epoch it has restored.
            self.epoch = getattr(self.model, "_initial_epoch", None) or self.epoch
        else:
            # The weights are about to be the snapshot's, whatever epoch a backup had.
            setattr(
                self.model, "_training_state" if keras_api.IS_KERAS_2 else "_initial_epoch", None
            )
            self.restore(self._snapshot)
            self.scorer, self._snapshot = self._snapshot.scorer, None
        self.check_monitor()

    def beginning_an_epoch(self) -> contextlib.AbstractContextManager[None]:
        assert self._side is not None
        return self._side.unpinned()

    def on_batch(self) -> None:
        self._look_for_stop()

    def on_measured(self) -> None:
        assert self._side is not None
        if not self._has_traced and self._sees_all_shapes_in_an_epoch:
            self._side.on_traced()
        self._has_traced = True
        self._side.unpin()
        self.scorer.see_weights(self.model)

    def on_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        self._shared.check()
        self.epoch = self.data_epoch = epoch + 1
        logs = keras_api.plain(logs)
        self.model._initial_epoch = None  # Else each later call of `fit` would begin there again.
        is_complete = self.validation is None or self.validates_in(epoch)
        self.scorer.see_logs(self.model, logs, is_complete=is_complete)
        if is_complete and self.scorer.monitor not in logs and not self.scorer.is_required:
            self.notices.add(
                f"The model logs no {self.scorer.monitor!r}, by which trials are ranked. For a "
                f"ranking, pass `mode` and as `monitor` one of: {', '.join(sorted(logs))}."
            )
        standing = self.scorer.score(logs), self.scorer.mode
        asks = self.epoch in self._rungs and not self.is_over
        self._report(EpochLogged(self.id, self.attempt, self.epoch, logs, *standing, asks))
        if self.epoch < self.options["epochs"]:
            self._look_for_stop()

    def _save(self) -> tuple[SavedModel, WeightsUpdate | None]:
        with self.distribution.lifted():
            self.saved = saving.save(self.model, self._directory)
        if not self.spec.is_in_place:
            return self.saved, None
        sample = (
            keras_api.inputs_in(self.train.sample(1))
            if isinstance(self.train, ArrayBatches)
            else None
        )
        return self.saved, WeightsUpdate.take(self.model, sample, self.scorer.history)

    def _call(self, role: str, function: Callable[..., Any], *leading: Any) -> Any:
        return function(*leading, **self.spec.arguments_of(role, self._params))

    def _make_feeds(self, recipe: Recipe, shared: inputs.Data) -> None:
        given = {**shared.arrays, **recipe.arguments}
        data = {name: given[name] for name in inputs.DATA_ARGUMENTS if name not in self.spec.takes}
        columns = dict(shared.columns)
        if functions := [name for name in inputs.DATA_ARGUMENTS if name not in data]:
            self._tell_rows(data, *foreseen_parts(data, self.spec, shared.folds))
        arguments = {name: self.spec.arguments_of(name, self._params) for name in functions}
        for name in functions:
            function = functools.partial(given[name], **arguments[name])
            value = self.observer.receive(name, function, (arguments, self.spec.fold))
            data[name], columns[name] = inputs.normalize(name, value), columns_in(name, value)
        data, columns = inputs.with_columns_matched(data, columns)
        self._columns = inputs.trained_on(columns)
        parts = parts_of(data, self.spec, shared.folds)
        self._tell_rows(data, *parts)
        self.train, self.validation = feeds_of(data, *parts, self.spec)
        self._validation_batches = 0
        if isinstance(part := self.validation, inputs.Part) and isinstance(part.x, Generator):
            self.validation = dataclasses.replace(part, x=self._going_on(part.x))

    def _going_on(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Return a generator for validation that goes on where the snapshot's was."""
        drawn = self._snapshot.validation_batches if self._snapshot else 0

        def rest() -> Iterator[Any]:
            for number, batch in enumerate(batches):
                self._validation_batches = max(number + 1, drawn)
                if number < _KEPT_BY_KERAS or number >= drawn:
                    yield batch

        self._validation_batches = drawn
        return rest()

    def _tell_rows(
        self, data: Mapping[str, Any], train: inputs.Part | None, validation: inputs.Part | None
    ) -> None:
        is_split = data.get("validation_data") is None
        held_out = inputs.rows_in(validation) if is_split else None
        self.global_state.update_context(rows=inputs.rows_in(train), validation_rows=held_out)

    def _make_callbacks(self, given: Any, job: Job) -> list[Any]:
        if "callbacks" in self.spec.takes:
            return trial_callbacks.as_list(self._call("callbacks", given))
        callbacks = trial_callbacks.as_list(given)
        if not isinstance(self.spec.recipe, Payload):
            callbacks = trial_callbacks.copies_of(callbacks)
        if job.has_many_trials:
            trial_callbacks.give_own_files(callbacks, self._directory)
        return callbacks

    def _make_variables(self, batch: Any) -> None:
        """So that the metrics' names are known, and a snapshot has somewhere to go.

        On PyTorch only for a snapshot: `fit` does this in time, and draws a random number for it.
        """
        if BACKEND == "jax" or (BACKEND == "tensorflow" and keras_api.can_build_early(self.model)):
            keras_api.build_like_fit(self.model, batch)
        elif BACKEND == "tensorflow" and self._snapshot is not None:
            keras_api.train_one_step(self.model, batch)  # The snapshot will undo this step.
        elif self._snapshot is not None:
            keras_api.build_like_fit(self.model, batch)


def refuse_loss(names: list[str], when: str) -> None:
    if names:
        raise SetupError(
            f"A callback has changed {', '.join(dict.fromkeys(names))} in a way that is lost when "
            f"a member {when}. Keep that value in a weight of the model that does not train, or "
            "make it a parameter and change it with `set`."
        )


def _lacking_in_snapshots(train: object) -> str | None:
    if not isinstance(train, ArrayBatches):
        return "the data set's random state"
    return "Keras 2's random state, such as that of dropout" if keras_api.IS_KERAS_2 else None
