"""Cuts a trial's model in two for one phase, and notices when a callback has outdated that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.batches.base import ChunkSource
from manyfit.training.batches.chunks import form_of
from manyfit.training.compat import keras_api
from manyfit.training.compat.global_state import RandomState
from manyfit.training.compat.keras_api import BACKEND, inputs_in
from manyfit.training.engines.base import Circumstances, Trainable
from manyfit.training.engines.frozen.arrays import AugmentedFeatures, Inputs, RowFeatures
from manyfit.training.engines.frozen.division import Division, divide, has_frozen_kernel
from manyfit.training.engines.frozen.halves import COMPILED, HeadModel
from manyfit.training.engines.frozen.part import FrozenPart, is_exposed
from manyfit.training.engines.frozen.recording import is_plain_container, record_model
from manyfit.training.engines.frozen.rowwise import may_read_training
from manyfit.training.engines.frozen.sources import BatchFeatures, FeatureSource
from manyfit.training.engines.frozen.tables import FeatureTables
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import Phase, Tracer
from manyfit.training.spec.tuning import Tuning

#: A head takes Keras's own steps, so the model must not have other ones.
_METHODS_OF_A_STEP = (
    *("train_step", "test_step", "compute_loss", "compute_metrics", "get_metrics_result"),
    "reset_metrics",
)


class Cut:
    """A model's head for one phase, and the features that it reads."""

    def __init__(self, model: Any, phase: Phase, division: Division, source: FeatureSource) -> None:
        self._model, self._phase, self.source = model, phase, source
        self.head = HeadModel(model, division.head, division.part)
        self._settings = self._present_settings()

    def is_current(self) -> bool:
        """Tell whether Keras would still take the steps that the two halves take."""
        function, flags = self._present_settings()
        is_same = function is self._settings[0] and flags == self._settings[1]
        return is_same and self.source.part.is_current()

    def doubt(self) -> None:
        """Hear that code which is no callback, such as `after`, may have changed the model."""
        if self.source.part.is_watched:
            self.refresh(reads_weights=True)
        else:
            self._settings = None, []

    def refresh(self, *, reads_weights: bool) -> None:
        if reads_weights:
            self.source.part.refresh()
        self.source.refresh()

    def describe(self) -> str:
        count = self.source.part.layer_count
        return f"a frozen part of {count} layer{'s' * (count > 1)} computed {self.source.how}"

    def _present_settings(self) -> tuple[Any, list[Any]]:
        getattr(self._model, f"make_{self._phase}_function")()
        function = getattr(self._model, f"{self._phase}_function")
        if BACKEND == "tensorflow":  # Its graph follows nothing but a new `compile`.
            return function, []
        flags = [variable.trainable for variable in self._model.variables]
        flags += [getattr(self._model, name) for name in COMPILED]
        if BACKEND == "torch":  # There Keras reads the containers anew in every step.
            layers = filter(is_plain_container, self._model._flatten_layers())
            flags += [(id(layer), len(layer._layers)) for layer in layers]
        return function, flags


class Cutter:
    """Makes the cuts of one trial."""

    def __init__(
        self,
        trial: Trainable,
        circumstances: Circumstances,
        tuning: Tuning,
        tables: FeatureTables,
    ) -> None:
        self._trial, self._circumstances, self._tuning = trial, circumstances, tuning
        self._tables = tables
        #: The first part that was traced, until validation has taken it too.
        self._spare: dict[Hashable, FrozenPart] = {}
        self._has_cut = False
        self._head_layers: list[Any] = []

    def may_cut(self, steps: Steps) -> bool:
        """Tell whether it is worth a look, as far as that shows without running the model."""
        model = self._trial.model
        if not is_plain_container(model) or keras_api.overrides(model, *_METHODS_OF_A_STEP):
            return False
        if steps.hooks.are_loud or not has_frozen_kernel(model):
            return False
        forms = [form_of(sample) for sample in steps.source.samples()]
        return bool(forms) and all(form and not form.has_text for form in forms)

    def cut(self, steps: Steps, tracer: Tracer) -> Cut | None:
        """Return None where the whole model has to take these steps."""
        randomness = RandomState.capture()
        try:
            return self._cut(steps, tracer)
        except Exception:  # If the fault is the model's, its own steps will show it.
            return None
        finally:
            randomness.install()

    def _cut(self, steps: Steps, tracer: Tracer) -> Cut | None:
        model, source = self._trial.model, steps.source
        if keras_api.unbuilt_parts(model) or not _clears_all_gradients(model):
            return None
        record = functools.partial(record_model, model, training=steps.phase == "train")
        # Validation stops where training does, so that folds find each other's features.
        barred = self._head_layers if steps.phase == "test" else []
        if (division := divide(record(inputs_in(source.samples()[0])), barred)) is None:
            return None
        if steps.phase == "train":
            self._head_layers = division.head.layers
        features = self._features_for(source, division, tracer, record)
        features.refresh()
        return Cut(model, steps.phase, division, features)

    def _features_for(
        self, source: ChunkSource, division: Division, tracer: Tracer, check: Callable[[Any], Any]
    ) -> FeatureSource:
        trial, arrays = self._trial, None
        if isinstance(source, ArrayBatches):
            are_shared = not (self._circumstances.may_steer_its_data or trial.is_held)
            arrays = Inputs(source, may_change=is_exposed(trial), are_shared=are_shared)
        if arrays and not division.draws:
            part = self._part_for(division, tracer, arrays.block_of(arrays.batches.rows))
            return RowFeatures(arrays, part, self._tables)
        samples = [*map(inputs_in, source.samples())]
        part = self._part_for(division, tracer, samples[0])
        for x in samples if is_exposed(trial) else ():
            part.prepare(x)
        if arrays and AugmentedFeatures.suit(arrays.batches, part):
            return AugmentedFeatures(arrays, part, self._tables, check)
        return BatchFeatures(source, part, check)

    def _part_for(self, division: Division, tracer: Tracer, sample: Any) -> FrozenPart:
        """Trace a part, unless validation runs the very one that training does."""
        key = _outline_of(division), form_of(sample)
        if part := self._spare.pop(key, None):
            return part
        part = FrozenPart(self._trial, division, tracer, self._tuning, sample)
        if not (self._has_cut or is_exposed(self._trial)):
            self._spare[key] = part
        self._has_cut = True
        return part


def _outline_of(division: Division) -> str:
    """Return a text that tells apart the frozen parts of one model."""
    part, calls = division.part, []
    for call in part.calls:
        flag = call.kwargs["training"] if may_read_training(call) else None
        calls.append((type(call.operation), id(call.layer), flag))
    values = [*part.inputs, *(value for call in part.calls for value in call.outputs)]
    return repr((calls, [*map(values.index, part.outputs)]))


def _clears_all_gradients(model: Any) -> bool:
    """On PyTorch, Keras overlooks a weight that has the same path as another."""
    if BACKEND != "torch":
        return True
    cleared = set(map(id, model.parameters()))
    return all(id(weight.value) in cleared for weight in model.trainable_weights)
