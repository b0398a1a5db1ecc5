"""Runs replicas that wait for each other at `BatchNormalization(synchronized=True)`.

A strategy traces them so, each on a thread of its own, and gives the layer its `all_reduce`. The
step's tape cannot see into those threads. So each has a tape of its own, and the step's is shown
all of them as one operation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from manyfit.training.distribute import patches
from manyfit.training.distribute.keras_versions import applied_on_keras_3
from manyfit.training.distribute.patches import around
from manyfit.training.distribute.replicas import Replica, Replicas, SplitCall
from manyfit.training.distribute.tensorflow.base import plain
from manyfit.training.spec import nest


def is_needed(model: Any) -> bool:
    """Tell whether a model has a layer that pools statistics over the replicas."""
    return any(
        getattr(layer, "synchronized", False) or type(layer).__name__ == "SyncBatchNormalization"
        for layer in model._flatten_layers()
    )


def run(distribution: Replicas, call: SplitCall) -> None:
    """Run a call's replicas in lockstep, and link their results to the step's tape."""
    devices, model, replicas = distribution.devices, call.called.model, call.replicas
    strategy = _strategy(tuple(devices))
    weights = [plain(weight) for weight in model.trainable_weights]
    inputs = [_floats(replica.arguments) for replica in replicas]
    tapes = [tf.GradientTape(persistent=True) for _ in replicas]

    def forward(index: int) -> None:
        with tapes[index] as tape:
            tape.watch(inputs[index])
            distribution.run_one(replicas[index], call)

    def wait_for_others(all_reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Let the other replicas run, without their seeing what this one has done so far."""
        recording, distribution.thread.recording = distribution.thread.recording, None
        resume = recording.pause() if recording is not None else lambda: None
        total = all_reduce(*args, **kwargs)
        resume()
        distribution.thread.recording = recording
        return total

    with (
        applied_on_keras_3(patches.SCALE_LOSS, around(lambda _, loss: loss)),
        patches.ALL_REDUCE.applied(around(wait_for_others)),
    ):
        _on_each(strategy, forward)
    results = [_floats(_results(replica)) for replica in replicas]

    def backward(*flat_upstream: Any) -> list[Any]:
        if _is_recorded(weights):
            raise ValueError(
                "A gradient of a gradient cannot pass through synchronized batch normalization on "
                "several GPUs. Leave out `synchronized=True`, or `gpus_per_task`."
            )
        upstream = nest.with_leaves(results, flat_upstream)
        found: list[Any] = [None] * len(replicas)

        def differentiate(index: int) -> None:
            sources = weights, inputs[index]
            found[index] = tapes[index].gradient(results[index], sources, upstream[index])

        with patches.ALL_REDUCE.applied(around(_in_this_run)):
            _on_each(strategy, differentiate)
        of_weights, of_inputs = zip(*found, strict=True)
        with tf.device(devices[0]):
            sums = [_sum(parts) for parts in zip(*of_weights, strict=True)]
        return [*sums, *(gradient for each in of_inputs for gradient in each)]

    def as_one(*_: Any) -> Any:
        return [tf.identity(result) for result in nest.leaves(results)], backward

    sources = [*map(tf.convert_to_tensor, weights), *nest.leaves(inputs)]
    linked = tf.custom_gradient(as_one)(*sources)
    linked_by_id = dict(zip(map(id, nest.leaves(results)), linked, strict=True))
    for replica in replicas:
        for effect in replica.recording.effects.values():
            effect.values = [_linked(linked_by_id, value) for value in effect.values]


@functools.cache
def _strategy(devices: tuple[str, ...]) -> Any:
    """Return a strategy over these devices. It only passes statistics, which need no NCCL."""
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def _on_each(strategy: Any, function: Callable[[int], None]) -> None:
    indices = strategy.experimental_distribute_values_from_function(
        lambda context: context.replica_id_in_sync_group
    )
    vars(function)["autograph_info__"] = None
    strategy.run(function, (indices,))


def _in_this_run(all_reduce: Callable[..., Any], _: Any, *args: Any, **kwargs: Any) -> Any:
    """Reduce in the present run. A gradient would ask the forward run, which is over."""
    return all_reduce(tf.distribute.get_replica_context(), *args, **kwargs)


def _results(replica: Replica) -> Any:
    effects = replica.recording.effects.values()
    return [effect.values for effect in effects if effect.kind != "variable"]


def _floats(structure: Any) -> list[Any]:
    tensors = (leaf for leaf in nest.leaves(structure) if isinstance(leaf, tf.Tensor))
    return list({id(tensor): tensor for tensor in tensors if tensor.dtype.is_floating}.values())


def _linked(linked_by_id: dict[int, Any], tensor: Any) -> Any:
    linked = linked_by_id.get(id(tensor), tensor)
    if (mask := getattr(tensor, "_keras_mask", None)) is not None:
        linked._keras_mask = mask
    return linked


def _sum(gradients: Sequence[Any]) -> Any:
    if gradients[0] is None:
        return None
    if not isinstance(gradients[0], tf.IndexedSlices):
        return tf.add_n(gradients)
    values, indices = zip(*((each.values, each.indices) for each in gradients), strict=True)
    return tf.IndexedSlices(tf.concat(values, 0), tf.concat(indices, 0), gradients[0].dense_shape)


def _is_recorded(weights: list[Any]) -> bool:
    """Tell whether a tape that watches these weights is running."""
    from tensorflow.python import pywrap_tfe

    return bool(pywrap_tfe.TFE_Py_TapeSetShouldRecordBackprop([w.handle for w in weights]))
