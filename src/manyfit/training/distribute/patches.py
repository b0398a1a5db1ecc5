"""The functions of Keras and its backends that a distribution replaces.

A patch of a class or a module holds on every thread, so its replacement checks who is calling.
"""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from manyfit.system.patching import Patch, Replace


def around(wrapper: Callable[..., Any]) -> Replace:
    """Return a replacement that turns each call into `wrapper(stock, ...)`."""

    def replace(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        return wrapped

    return replace


#: Replaces a function with one that does nothing.
skipped = around(lambda *_: None)

# Methods that are patched on one model, or on one list of callbacks.

TRAIN_STEP = Patch("keras:Model.train_step", "Divide the step among the devices.")
TEST_STEP = Patch("keras:Model.test_step", "Divide the step among the devices.")
PREDICT_STEP = Patch("keras:Model.predict_step", "Keep each layer on its device in `predict`.")
SYMBOLIC_BUILD = Patch(
    "keras:Model._symbolic_build", "Shard the weights as soon as they exist.", ("keras3",)
)
FIT = Patch("keras:Model.fit", "Keep the hosts in step during the trial's own `fit`.")
MAKE_TRAIN_FUNCTION = Patch(
    "keras:Model.make_train_function", "Run the step on all hosts in `fit`, and else on one."
)
MAKE_TEST_FUNCTION = Patch(
    "keras:Model.make_test_function", "Run the step on all hosts in `fit`, and else on one."
)
EPOCH_HOOK = Patch(
    "keras:callbacks.CallbackList.on_epoch_end",
    "Run the callbacks on each host alone, and then have the hosts agree.",
)
#: `EPOCH_HOOK` and the other hooks that `fit` calls, by name.
CALLBACK_HOOKS = {
    hook: dataclasses.replace(EPOCH_HOOK, target=f"keras:callbacks.CallbackList.{hook}")
    for what in ("train", "epoch", "test", "train_batch", "test_batch")
    for hook in (f"on_{what}_begin", f"on_{what}_end")
}

# Keras. The patches of `Layer` are applied with an owner, which may be that of `tf_keras`.

LAYER_CALL = Patch(
    "keras:layers.Layer.__call__",
    "Divide a model's call among replicas, run a layer on its device, or freeze it in a probe.",
)
ADD_LOSS = Patch("keras:layers.Layer.add_loss", "Record each replica's losses, to join them.")
MAYBE_BUILD = Patch(
    "keras:layers.Layer._maybe_build", "Leave a layer's building out of a replica's effects."
)
OPTIMIZER_BUILD = Patch(
    "keras:optimizers.Optimizer.build", "Make no slots until the weights are sharded.", ("keras3",)
)
ADD_SLOT = Patch(
    "keras:optimizers.Optimizer.add_variable_from_reference",
    "Make the slot outside of a graph, since only there does Keras put it beside its weight.",
    ("keras3",),
)
SET_DISTRIBUTION = Patch(
    "keras:distribution.set_distribution", "Ignore the builder's own distribution.", ("keras3",)
)
SET_DISTRIBUTION_IN_SCOPE = Patch(
    "keras.src.distribution.distribution_lib:set_distribution",
    "Ignore the `scope` of the builder's own distribution.",
    ("keras3",),
)
NEXT_SEED = Patch(
    "keras:random.SeedGenerator.next", "Give each host's rows noise of their own.", ("keras3",)
)
SCALE_LOSS = Patch(
    "keras.src.losses.loss:scale_loss_for_distribution",
    "Keep a `Loss` that a layer calls from dividing itself by the replicas, which are averaged.",
    ("keras3",),
)

# JAX

GLOO_COLLECTIVES = Patch(
    "jax._src.lib:_jax.make_gloo_tcp_collectives",
    "Have Gloo listen on the member's address, and not on whatever the host's name stands for.",
    ("jax",),
)

# PyTorch

TORCH_ASSIGN = Patch(
    "keras.src.backend:Variable._direct_assign",
    "Record each replica's changes to variables, to join them.",
    ("torch",),
)
TORCH_BATCH_NORM = Patch(
    "torch.nn.functional:batch_norm", "Keep a probe's rows from acting on each other.", ("torch",)
)

# TensorFlow

STRATEGY_SCOPE = Patch(
    "tensorflow:distribute.Strategy.scope", "Ignore the user's own strategy.", ("tensorflow",)
)
ALL_REDUCE = Patch(
    "tensorflow:distribute.ReplicaContext.all_reduce",
    "Pool batch statistics over replicas and hosts, and leave a split model's gradients in place.",
    ("tensorflow",),
)
COND = Patch("tensorflow:cond", "Give devices to the operations of a branch.", ("tensorflow",))
SMART_COND = Patch(
    "tensorflow:__internal__.smart_cond.smart_cond",
    "Give devices to the operations of a branch.",
    ("tensorflow",),
)
GRADIENT = Patch(
    "tensorflow:GradientTape.gradient", "Average gradients over the hosts.", ("tensorflow",)
)
PRINT = Patch(
    "tensorflow.python.ops.gen_logging_ops:print_v2",
    "Silence `tf.print` in a probe.",
    ("tensorflow",),
)
TF_ASSIGN = Patch(
    "tensorflow.python.ops.resource_variable_ops:BaseResourceVariable.assign",
    "Record each replica's changes to variables, to join them.",
    ("tensorflow",),
)
TF_SAMPLER = Patch(
    "tensorflow.python.ops.gen_random_ops:random_uniform",
    "Repeat the random draws of a probe's first call in its later ones.",
    ("tensorflow",),
)


@functools.cache
def tf_assignments() -> list[Patch]:
    """Return a patch like `TF_ASSIGN` for each method that changes a `tf.Variable`."""
    module = "tensorflow.python.ops.resource_variable_ops"
    return [
        dataclasses.replace(TF_ASSIGN, target=f"{owner}.{name}")
        for owner in (f"{module}:ResourceVariable", f"{module}:BaseResourceVariable")
        for name in vars(pkgutil.resolve_name(owner))
        if name.startswith(("assign", "scatter"))
    ]


@functools.cache
def tf_samplers() -> list[tuple[str, Patch]]:
    """Return the name, and a patch like `TF_SAMPLER`, of each source of random numbers."""
    modules = "gen_random_ops", "gen_stateless_random_ops", "gen_stateless_random_ops_v2"
    return [
        (name, dataclasses.replace(TF_SAMPLER, target=f"{module}:{name}"))
        for module in (f"tensorflow.python.ops.{each}" for each in modules)
        for name, value in vars(pkgutil.resolve_name(f"{module}:")).items()
        if name.islower() and callable(value)
        if any(word in name for word in ("random_", "truncated", "multinomial", "shuffle"))
        if not any(word in name for word in ("fallback", "dispatcher", "_get_"))
    ]
