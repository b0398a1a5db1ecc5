"""Scores outputs as a compiled model would score its own, masks included."""

from __future__ import annotations

from typing import Any, NamedTuple

from manyfit.runs.averaging import compiled_like
from manyfit.runs.framework import import_keras, keras_tree


class Truth(NamedTuple):
    """All that Keras's loss needs beside the outputs, as nested arrays."""

    y: Any
    sample_weight: Any
    #: For each output in Keras's order, a list that has its mask or is empty.
    masks: list[list[Any]]


def with_masks(model: Any) -> Any:
    """Return a model that gives this one's outputs and their masks, which `predict` would drop."""
    keras = import_keras()

    class MaskOf(keras.layers.Layer):  # type: ignore[name-defined]
        def call(self, output: Any, mask: Any = None) -> list[Any]:
            return [] if mask is None else [mask]

        def compute_mask(self, output: Any, mask: Any = None) -> None:
            return None

    class WithMasks(keras.Model):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__(autocast=False)
            self.model, self.mask_of = model, MaskOf(autocast=False)
            self.built = self.mask_of.built = True  # Else JAX would run the model once eagerly.

        def call(self, x: Any) -> tuple[Any, list[list[Any]]]:
            outputs = self.model(x, training=False)
            return outputs, [self.mask_of(output) for output in keras_tree().flatten(outputs)]

    return WithMasks()


class Judge:
    """Has the loss and the metrics of a `compiled` model, for arrays that are like `outputs`."""

    def __init__(self, compiled: Any, outputs: Any, truth: Truth) -> None:
        keras, tree = import_keras(), keras_tree()

        def masked(output: Any, mask: list[Any]) -> Any:
            attach = keras.layers.Lambda(
                lambda pair: pair[0], mask=lambda pair, _: pair[1], dtype=output.dtype
            )
            return attach([output, *mask]) if mask else output

        given = [keras.Input(a.shape[1:], dtype=a.dtype.name) for a in tree.flatten(outputs)]
        masks = [[keras.Input(a.shape[1:], dtype="bool") for a in mask] for mask in truth.masks]
        scored = tree.pack_sequence_as(outputs, list(map(masked, given, masks)))
        self._model = compiled_like(compiled, given + tree.flatten(masks), scored, "judge")
        self._truth = truth
        self._masks = [mask.astype(bool) for mask in tree.flatten(truth.masks)]

    def logs_of(self, outputs: Any) -> dict[str, Any]:
        y, sample_weight, _ = self._truth
        self._model.reset_metrics()
        x = keras_tree().flatten(outputs) + self._masks
        return dict(self._model.test_on_batch(x, y, sample_weight, return_dict=True))
