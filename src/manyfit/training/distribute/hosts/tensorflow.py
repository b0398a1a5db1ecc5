"""Extends the replicas of `tensorflow.data` over the hosts.

Each member calls the model on its rows, the outputs are joined on all, and each computes the loss
of the whole batch. What is minimized is the mean of those equal losses. So the gradient of a sum
over the members is another such sum, and whatever a tape gives is averaged over them.

`MultiWorkerMirroredStrategy` connects the hosts. Its scope is not used: Keras 3's `fit` fails
in it, and a loss for each replica gives another gradient where a batch does not divide.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from manyfit.training.distribute import patches
from manyfit.training.distribute import tensorflow as one_host
from manyfit.training.distribute.hosts import ports
from manyfit.training.distribute.hosts.base import MultiHostDistribution
from manyfit.training.distribute.patches import around
from manyfit.training.distribute.replicas import Replica, SplitCall
from manyfit.training.distribute.tensorflow import graph
from manyfit.training.spec import nest
from manyfit.training.spec.gang import Membership

#: The key of the members' group, which is far from those that TensorFlow gives its own.
_GROUP_KEY = 2**20
#: Scatters the keys of collectives: its multiples lie far apart, modulo 2**31.
_SCATTER = 1_327_217_885


def join(membership: Membership, count: int, *, simulated: bool) -> TensorFlowCommunicator:
    peers = membership.peers
    if simulated:
        one_host.simulate(count)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": peers.addresses}),
        task_type="worker",
        task_id=peers.rank,
        num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
        rpc_layer="grpc",
    )
    membership.reservation.close()
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    ports.narrow(*peers.members[peers.rank])  # TensorFlow's server takes no address.
    gpus = one_host.devices(count, simulated=simulated)
    return TensorFlowCommunicator(strategy, peers.rank, len(peers.members), gpus)


class TensorFlowCommunicator:
    """TensorFlow's collective operations among the members."""

    def __init__(self, strategy: Any, rank: int, size: int, gpus: Sequence[str]) -> None:
        self._strategy, self.rank, self.size = strategy, rank, size
        self._cpu = tf.config.list_logical_devices("CPU")[0].name
        self.devices = gpus or [self._cpu]
        self._numbers = itertools.count(1)

    def sum(self, values: Any) -> Any:
        return self._reduce(tf.constant(values)).numpy()

    def add_up(self, tensor: Any) -> Any:
        """Return the sum of a tensor over the members, which has gradients of any order."""

        def summed(own: Any) -> Any:
            return self._reduce(own), self.add_up

        return tf.custom_gradient(summed)(tf.convert_to_tensor(tensor))

    def gather(self, tensor: Any) -> Any:
        """Return the rows of all members, by rank. Each may have another number of them."""
        rows = self.add_up(tf.one_hot(self.rank, self.size, dtype=tf.int32) * tf.shape(tensor)[0])
        around = [tf.reduce_sum(rows[: self.rank]), tf.reduce_sum(rows[self.rank + 1 :])]
        paddings = tf.concat([[around], tf.zeros([tf.rank(tensor) - 1, 2], tf.int32)], 0)
        shape = tf.TensorShape([None]).concatenate(tensor.shape[1:])
        return tf.ensure_shape(self.add_up(tf.pad(tensor, paddings)), shape)

    def _reduce(self, tensor: Any) -> Any:
        """Return the sum of a tensor over the members, without a gradient.

        Operations with one key are one collective, and must have one size each time they run. So
        each in a graph has a number. Eager ones come in order, and need only differ by type.
        """
        number = -tensor.dtype.as_datatype_enum if tf.executing_eagerly() else next(self._numbers)
        is_small = tensor.dtype.size < 4
        carrier = ("float32" if tensor.dtype.is_floating else "int32") if is_small else tensor.dtype
        with tf.device(self._cpu):
            flat = tf.cast(tf.reshape(tensor, [-1]), carrier)
            key = (number * _SCATTER + tf.size(flat, tf.int64)) % 2**31
            total = tf.raw_ops.CollectiveReduceV2(
                input=flat,
                group_size=self.size,
                group_key=_GROUP_KEY,
                instance_key=tf.cast(key, tf.int32),
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
            )
            total = tf.reshape(tf.cast(total, tensor.dtype), tf.shape(tensor))
        return tf.ensure_shape(total, tensor.shape)


class SplitData(MultiHostDistribution, one_host.SplitData):
    communicator: TensorFlowCommunicator

    def __init__(self, communicator: TensorFlowCommunicator) -> None:
        super().__init__(communicator.devices)
        self.attach(communicator)
        self.first_replica = communicator.rank * len(communicator.devices)
        self.count = communicator.size * len(communicator.devices)
        self._is_differentiating = False

    def adopt(self, model: Any) -> None:
        super().adopt(model)
        self.keep_in_step()

    def make_function(self, phase: str, make: Callable[[], Any]) -> Any:
        functions = {is_collective: make() for is_collective in (False, True)}
        return lambda iterator: functions[self.is_collective](iterator)

    def step(self, method: Callable[..., Any], data: Any) -> Any:
        if not self.is_collective:
            return method(data)
        with (
            patches.GRADIENT.applied(around(self._gradient)),
            patches.NEXT_SEED.applied(around(self._seed)),
        ):
            return super().step(method, data)

    def _train_step(self, method: Callable[..., Any], data: Any) -> Any:
        return super()._train_step(method, data) if self.is_collective else method(data)

    def run(self, call: SplitCall) -> None:
        """Run the replicas, whose synchronized batch normalization pools over the hosts too."""

        def over_hosts(all_reduce: Callable[..., Any], context: Any, how: Any, value: Any) -> Any:
            total = tf.nest.map_structure(self.communicator.add_up, all_reduce(context, how, value))
            if str(getattr(how, "value", how)).upper() == "SUM":
                return total
            return tf.nest.map_structure(lambda each: each / self.communicator.size, total)

        with patches.ALL_REDUCE.applied(around(over_hosts)):
            super().run(call)

    def concatenate(self, parts: Sequence[Any], replicas: list[Replica]) -> Any:
        own = super().concatenate(parts, replicas)
        if not isinstance(own, tf.Tensor) or own.dtype == tf.string:
            raise ValueError(
                "With `hosts_per_task`, a model's outputs must be dense tensors of numbers, and "
                f"one is {own!r}."
            )
        with graph.on_device(self.devices, 0):
            return self.communicator.gather(own)

    def sum_over_hosts(self, tensor: Any) -> Any:
        return self.communicator.add_up(tensor)

    def _gradient(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A gradient inside a replica's call, or inside another gradient, stays on its host.
        if self.thread.recording is not None or self._is_differentiating:
            return original(*args, **kwargs)
        self._is_differentiating = True
        try:
            gradients = original(*args, **kwargs)
        finally:
            self._is_differentiating = False
        return nest.with_leaves(gradients, self._means(nest.leaves(gradients)))

    def _means(self, gradients: list[Any]) -> list[Any]:
        """Average gradients over the hosts, in one collective for each type.

        Slices stay slices, since optimizers treat them otherwise than dense tensors.
        """
        means, dense = {}, {}
        for n, gradient in enumerate(gradients):
            if isinstance(gradient, tf.IndexedSlices):
                values = self.communicator.gather(gradient.values / self.communicator.size)
                indices = self.communicator.gather(gradient.indices)
                means[n] = tf.IndexedSlices(values, indices, gradient.dense_shape)
            else:
                dense[n] = gradient
        for dtype in dict.fromkeys(gradient.dtype for gradient in dense.values()):
            chosen = {n: gradient for n, gradient in dense.items() if gradient.dtype == dtype}
            flat = tf.concat([tf.reshape(gradient, [-1]) for gradient in chosen.values()], 0)
            sizes = tf.stack([tf.size(gradient) for gradient in chosen.values()])
            pieces = tf.split(
                self.communicator.add_up(flat / self.communicator.size), sizes, num=len(chosen)
            )
            for (n, gradient), piece in zip(chosen.items(), pieces, strict=True):
                means[n] = tf.ensure_shape(tf.reshape(piece, tf.shape(gradient)), gradient.shape)
        return [means[n] for n in range(len(gradients))]

    def _seed(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Offset a replica's seed by the rank, since the members' generators are equal."""
        seed = original(*args, **kwargs)
        if self.thread.replica is None:
            return seed
        return seed + tf.constant([self.communicator.rank, 0], seed.dtype)
