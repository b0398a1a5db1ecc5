"""Replicas that wait for each other at `BatchNormalization(synchronized=True)`.

A strategy traces them so, each on a thread of its own, and gives the layer its `all_reduce`. The
step's tape cannot see into those threads. So each has a tape of its own, and the step's is shown
all of them as one operation.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from manyfit.training.compat.keras_api import IS_KERAS_2
from manyfit.training.distribute.hooks import wrapping
from manyfit.training.distribute.replicas import Call, Replica, Replicas
from manyfit.training.distribute.tensorflow.base import plain
from manyfit.training.spec import nest


def needs(model: Any) -> bool:
    return any(
        getattr(layer, "synchronized", False) or type(layer).__name__ == "SyncBatchNormalization"
        for layer in model._flatten_layers()
    )


def run(distribution: Replicas, call: Call) -> None:
    devices, model, replicas = distribution.devices, call.scene.model, call.replicas
    strategy = _strategy(tuple(devices))
    weights = [plain(weight) for weight in model.trainable_weights]
    inputs = [_floats(replica.arguments) for replica in replicas]
    tapes = [tf.GradientTape(persistent=True) for _ in replicas]

    def forward(index: int) -> None:
        with tapes[index] as tape:
            tape.watch(inputs[index])
            distribution.run_one(replicas[index], call)

    def meet(all_reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Let the other replicas run, without their seeing what this one has done so far."""
        recording, distribution.thread.recording = distribution.thread.recording, None
        resume = recording.pause() if recording is not None else lambda: None
        total = all_reduce(*args, **kwargs)
        resume()
        distribution.thread.recording = recording
        return total

    with _whole_losses(), wrapping(tf.distribute.ReplicaContext, "all_reduce", meet):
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

        with wrapping(tf.distribute.ReplicaContext, "all_reduce", _in_this_run):
            _on_each(strategy, differentiate)
        of_weights, of_inputs = zip(*found, strict=True)
        with tf.device(devices[0]):
            sums = [_sum(parts) for parts in zip(*of_weights, strict=True)]
        return [*sums, *(gradient for each in of_inputs for gradient in each)]

    def as_one(*_: Any) -> Any:
        return [tf.identity(result) for result in nest.leaves(results)], backward

    sources = [*map(tf.convert_to_tensor, weights), *nest.leaves(inputs)]
    linked = tf.custom_gradient(as_one)(*sources)
    twins = dict(zip(map(id, nest.leaves(results)), linked, strict=True))
    for replica in replicas:
        for effect in replica.recording.effects.values():
            effect.values = [_twin(twins, value) for value in effect.values]


@functools.cache
def _strategy(devices: tuple[str, ...]) -> Any:
    """Only statistics pass through it, and they need no NCCL."""
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def _on_each(strategy: Any, function: Callable[[int], None]) -> None:
    indices = strategy.experimental_distribute_values_from_function(
        lambda context: context.replica_id_in_sync_group
    )
    vars(function)["autograph_info__"] = None
    strategy.run(function, (indices,))


def _in_this_run(all_reduce: Callable[..., Any], _: Any, *args: Any, **kwargs: Any) -> Any:
    """The gradient of an `all_reduce` is another, which it asks of the run that is over."""
    return all_reduce(tf.distribute.get_replica_context(), *args, **kwargs)


def _whole_losses() -> contextlib.AbstractContextManager[None]:
    """A `Loss` that a layer calls would divide itself by the replicas, which are averaged later."""
    if IS_KERAS_2:
        return contextlib.nullcontext()
    from keras.src.losses import loss

    return wrapping(loss, "scale_loss_for_distribution", lambda _, value: value)


def _results(replica: Replica) -> Any:
    effects = replica.recording.effects.values()
    return [effect.values for effect in effects if effect.kind != "variable"]


def _floats(structure: Any) -> list[Any]:
    tensors = (leaf for leaf in nest.leaves(structure) if isinstance(leaf, tf.Tensor))
    return list({id(tensor): tensor for tensor in tensors if tensor.dtype.is_floating}.values())


def _twin(twins: dict[int, Any], tensor: Any) -> Any:
    twin = twins.get(id(tensor), tensor)
    if (mask := getattr(tensor, "_keras_mask", None)) is not None:
        twin._keras_mask = mask
    return twin


def _sum(gradients: Sequence[Any]) -> Any:
    if gradients[0] is None:
        return None
    if not isinstance(gradients[0], tf.IndexedSlices):
        return tf.add_n(gradients)
    values, indices = zip(*((each.values, each.indices) for each in gradients), strict=True)
    return tf.IndexedSlices(tf.concat(values, 0), tf.concat(indices, 0), gradients[0].dense_shape)


def _is_recorded(weights: list[Any]) -> bool:
    """Whether a tape that watches them is running."""
    from tensorflow.python import pywrap_tfe

    return bool(pywrap_tfe.TFE_Py_TapeSetShouldRecordBackprop([w.handle for w in weights]))
