"""Helpers that both ways of distributing a model on TensorFlow need."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from manyfit.training.compat.structure import optimizers_of
from manyfit.training.distribute import patches
from manyfit.training.distribute.keras_versions import USES_AUTOGRAPH
from manyfit.training.distribute.patches import around
from manyfit.training.spec import nest
from manyfit.training.spec.plan import weights_so_far


def without_strategies() -> AbstractContextManager[Any]:
    """Ignore the scope of any strategy: the builder's own, or that of a model which is sent."""
    return patches.STRATEGY_SCOPE.applied(around(lambda *_: contextlib.nullcontext()))


def leave_strategy(model: Any) -> None:
    """Have a model forget the strategy that it was made under. Its variables arrive plain."""
    for layer in model._flatten_layers():
        for name in vars(layer).keys() & {"_distribute_strategy", "_distribution_strategy"}:
            vars(layer)[name] = None
    for optimizer in all_optimizers(model):
        if vars(optimizer).get("_distribution_strategy"):
            vars(optimizer)["_distribution_strategy"] = tf.distribute.get_strategy()
    for weight in weights_so_far(model):
        if isinstance(plain(weight), tf.distribute.DistributedValues):
            raise ValueError(
                f"The weight {weight.name!r} was made under a `tf.distribute` strategy before this "
                "trial began. Make it in the builder, where `gpus_per_task` distributes the model."
            )


def all_optimizers(model: Any) -> list[Any]:
    """List a model's optimizers, with those inside a `LossScaleOptimizer`."""
    outer = optimizers_of(model)
    inner = (vars(each).get(name) for each in outer for name in ("inner_optimizer", "_optimizer"))
    return [*outer, *filter(None, inner)]


def plain(variable: Any) -> Any:
    """Return the `tf.Variable` inside a variable of Keras 3, or one of mixed precision."""
    return vars(variable).get("_value", vars(variable).get("_variable", variable))


def with_autograph(step: Callable[..., Any]) -> Any:
    """Convert a step's `if` and `for` where Keras would have, had it been handed the step."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(step, autograph.control_status_ctx()) if USES_AUTOGRAPH else step


def is_built(layer: Any) -> bool:
    return all(each.built for each in layer._flatten_layers())


def build_by_tracing(call: Callable[..., Any], arguments: Any, device: str) -> None:
    """Have a call make its variables on this device, in a graph of its own that is never run."""
    leaves = nest.leaves(arguments)
    specs = [tf.type_spec_from_value(leaf) for leaf in leaves if tf.is_tensor(leaf)]

    def trace(*tensors: Any) -> None:
        remaining = iter(tensors)
        filled = (next(remaining) if tf.is_tensor(leaf) else leaf for leaf in leaves)
        args, kwargs = nest.with_leaves(arguments, filled)
        with tf.device(device):
            call(*args, **kwargs)

    vars(trace)["autograph_info__"] = None
    with tf.init_scope():
        tf.function(trace, autograph=USES_AUTOGRAPH).get_concrete_function(*specs)


def rows_of(tensor: Any) -> Any:
    is_ragged = isinstance(tensor, tf.RaggedTensor)
    return tensor.nrows(tf.int32) if is_ragged else tf.shape(tensor)[0]


def slice_of(tensor: Any, start: Any, stop: Any) -> Any:
    if not isinstance(tensor, tf.SparseTensor):
        return tensor[start:stop]
    begin = [tf.cast(start, tf.int64), *[0] * (len(tensor.shape) - 1)]
    size = tf.concat([[tf.cast(stop - start, tf.int64)], tensor.dense_shape[1:]], 0)
    part = tf.sparse.slice(tensor, begin, size)
    part.set_shape([None, *tensor.shape[1:]])
    return part
