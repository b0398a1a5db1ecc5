"""Runs replicas on TensorFlow. A step is one graph, whose branches run on the devices at once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from manyfit.training.distribute import patches
from manyfit.training.distribute.effects import CallRecording, Leaf, is_seed, key_of
from manyfit.training.distribute.patches import around
from manyfit.training.distribute.replicas import (
    Replica,
    Replicas,
    SplitCall,
    bounds,
    refuse_stateful,
)
from manyfit.training.distribute.rules import NEGLIGIBLE
from manyfit.training.distribute.tensorflow import base, checking, graph, lockstep
from manyfit.training.distribute.tensorflow.base import rows_of, slice_of


class SplitData(Replicas):
    probe_class = checking.TensorFlowProbe

    def __init__(self, devices: Sequence[str]) -> None:
        super().__init__(devices)
        self._traced: set[int] = set()
        #: The index of this host's first replica among those of all hosts.
        self.first_replica = 0
        self.variables = _TensorFlowVariables(self.thread)
        self._checks: list[checking.GraphCheck] = []
        #: What checks have raised inside a graph, from which TensorFlow passes on only the text.
        self._errors: list[Exception] = []

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Raise a check's own error in place of the one in which TensorFlow reports it."""
        try:
            yield
        except tf.errors.OpError:
            if not self._errors:
                raise
            raise self._errors[0] from None

    def building(self) -> AbstractContextManager[Any]:
        return base.without_strategies()

    def adopt(self, model: Any) -> None:
        base.leave_strategy(model)
        super().adopt(model)

    def step(self, method: Callable[..., Any], data: Any) -> Any:
        logs = super().step(base.with_autograph(method), data)
        graph.place(self.devices)
        return logs

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)

    @contextlib.contextmanager
    def intercepting_assignments(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for patch in patches.tf_assignments():
                stack.enter_context(patch.applied(around(self.assign)))
            yield

    def can_record(self, variable: Any, recording: CallRecording) -> bool:
        """Tell whether a change to a variable can be recorded.

        Inside a branch or a loop it cannot: each is a graph whose tensors cannot be used outside
        it.
        """
        dtype = variable.dtype
        if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
            return False
        if not super().can_record(variable, recording):
            return False
        if self.thread.probe or tf.compat.v1.get_default_graph() is self._graph:
            return True
        if self.is_first_replica_only(variable) or self.count > len(self.devices):
            recording.missed.add(key_of(variable))
        return False

    def is_first_replica_only(self, variable: Any) -> bool:
        return variable.aggregation != tf.VariableAggregation.SUM and not is_seed(variable)

    def divide(self, model: Any, call: Callable[..., Any], arguments: Any) -> list[Replica]:
        """Return a replica for each device, and never one without rows.

        The graph cannot know whether a share will be empty, and over no rows a mean is NaN. So a
        spare replica computes the first row, which does not count. Where replicas pool their
        statistics, it would count there. Then each computes the whole of such a small batch.
        """
        if id(model) not in self._traced and (
            not base.is_built(model) or lockstep.is_needed(model)
        ):
            self._traced.add(id(model))
            base.build_by_tracing(call, arguments, self.devices[0])
        refuse_stateful(model)
        rows = self._rows = rows_of(self.batch_in(arguments))
        is_whole = tf.logical_and(rows < self.count, lockstep.is_needed(model))
        replicas = []
        for index in range(len(self.devices)):
            start, stop = bounds(self.first_replica + index, self.count, rows)
            counted = tf.where(is_whole, rows * (self.first_replica + index == 0), stop - start)
            start = tf.where(is_whole | (counted == 0), 0, start)
            stop = tf.where(is_whole, rows, start + tf.maximum(counted, 1))
            replicas.append(Replica(index, start, stop, counted))
        return replicas

    def take(self, tensor: Any, replica: Replica) -> Any:
        if len(tensor.shape) == 0:
            return tensor
        rows = rows_of(tensor)
        is_batch = tf.equal(rows, self._rows)
        start, stop = tf.where(is_batch, replica.start, 0), tf.where(is_batch, replica.stop, rows)
        return slice_of(tensor, start, stop)

    def run(self, call: SplitCall) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        if lockstep.is_needed(call.called.model):
            lockstep.run(self, call)
            return
        for replica in call.replicas:
            with graph.on_device(self.devices, replica.index):
                self.run_one(replica, call)

    def rules_for(self, call: SplitCall) -> Mapping[Leaf, Any]:
        if tf.executing_eagerly():
            return super().rules_for(call)
        self._checks.append(checking.GraphCheck(self, call, self._errors.append))
        return self._checks[-1].rules()

    def matters(self, parts: Sequence[Any]) -> Any:
        if not (isinstance(parts[0], tf.Tensor) and _is_number(parts[0])):
            return False
        sizes = [tf.reduce_max(tf.cast(tf.abs(part), tf.float32)) for part in parts]
        return tf.reduce_max(sizes) > NEGLIGIBLE

    def join(self, call: SplitCall, leaf: Leaf, rule: Any) -> Any:
        joined = super().join(call, leaf, rule)
        if tf.is_tensor(rule):
            self._checks[-1].joined[leaf] = joined
        return joined

    def concatenate(self, parts: Sequence[Any], replicas: list[Replica]) -> Any:
        kept = []
        for part, replica in zip(parts, replicas, strict=True):
            with graph.on_device(self.devices, replica.index):
                kept.append(slice_of(part, 0, rows_of(part) * tf.sign(replica.counted)))
        with graph.on_device(self.devices, 0):
            is_sparse = isinstance(kept[0], tf.SparseTensor)
            joined = tf.sparse.concat(0, kept) if is_sparse else tf.concat(kept, 0)
        if isinstance(joined, tf.Tensor) and joined.shape.rank is not None:
            joined.set_shape([None, *parts[0].shape[1:]])
        return joined

    def reduce(self, parts: Sequence[Any], replicas: list[Replica], is_sum: Any) -> Any:
        dtype = parts[0].dtype
        if not (_is_number(parts[0]) or dtype.is_bool):
            return parts[0]
        wide = tf.complex128 if dtype.is_complex else tf.float64
        with graph.on_device(self.devices, 0):
            rows = tf.cast(tf.stack([replica.counted for replica in replicas]), tf.float64)
            weights = tf.where(is_sum, tf.sign(rows), rows / tf.cast(self._rows, tf.float64))
            terms = [tf.cast(p, wide) * tf.cast(weights[n], wide) for n, p in enumerate(parts)]
            return _narrowed(self.sum_over_hosts(tf.add_n(terms)), dtype)

    def sum_over_hosts(self, tensor: Any) -> Any:
        return tensor


class _TensorFlowVariables:
    def __init__(self, thread: Any) -> None:
        self._thread = thread

    def identify(self, variable: Any) -> Any:
        return base.plain(variable)

    def read(self, variable: Any) -> Any:
        return tf.stop_gradient(tf.cast(variable.read_value(), tf.float64))

    def write(self, variable: Any, value: Any) -> None:
        variable.assign(_narrowed(value, variable.dtype))

    def shield(self, variable: Any) -> Callable[[], None]:
        value = variable.read_value()
        if self._thread.probe is None:
            return functools.partial(variable.assign, value)
        # The step's graph is running, and must not see the probe's assignments.
        handle = variable.handle
        with tf.device(variable.device):
            variable._handle = ResourceVariable(value).handle
        return functools.partial(setattr, variable, "_handle", handle)


def _is_number(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_complex)


def _narrowed(tensor: Any, dtype: Any) -> Any:
    is_whole = dtype.is_integer or dtype.is_bool
    return tf.cast(tf.round(tensor) if is_whole else tensor, dtype)
