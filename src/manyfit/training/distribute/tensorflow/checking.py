"""Checks the rules of a call on TensorFlow.

A graph has its batch only while it runs. So when a check is due, it hands the batch to Python,
which calls the model eagerly and answers with the rules, before the graph joins the parts.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from manyfit.training.distribute import patches
from manyfit.training.distribute.draws import Draws
from manyfit.training.distribute.effects import CallRecording, Leaf
from manyfit.training.distribute.patches import around
from manyfit.training.distribute.probe import Probe
from manyfit.training.distribute.replicas import Replicas, SplitCall
from manyfit.training.distribute.rules import CHECKED_CALLS, Rule, Rules
from manyfit.training.distribute.tensorflow.base import plain, rows_of, slice_of
from manyfit.training.spec import nest

#: A step's checks may come on several threads at once, and their patches hold for all threads.
_ONE_AT_A_TIME = threading.Lock()


class TensorFlowProbe(Probe):
    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Run functions eagerly, since a graph would wait for the thread of this check."""
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            with tf.device(self._device):
                yield
        finally:
            tf.config.run_functions_eagerly(before)

    @contextlib.contextmanager
    def calling(self, recording: CallRecording, draws: Draws) -> Iterator[None]:
        def draw(name: str, sampler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            fresh = sampler(*args, **kwargs)
            if not self.is_own_thread() or not tf.executing_eagerly():
                return fresh
            settings: list[Any] = [name]
            if "shuffle" in name:
                settings += fresh.shape.as_list()
            elif fresh.dtype.is_integer:  # The range may be that of the rows.
                tensors = filter(tf.is_tensor, (*args, *kwargs.values()))
                settings += [int(each) for each in tensors if each.shape.rank == 0]
            return draws.repeat(fresh, settings)

        def write(print_line: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return None if self.is_own_thread() else print_line(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(patches.PRINT.applied(around(write)))
            for name, patch in patches.tf_samplers():
                stack.enter_context(patch.applied(around(functools.partial(draw, name))))
            yield

    def take(self, tensor: Any, parts: Sequence[slice]) -> Any:
        pieces = [slice_of(tensor, part.start, part.stop) for part in parts]
        is_sparse = isinstance(tensor, tf.SparseTensor)
        return tf.sparse.concat(0, pieces) if is_sparse else tf.concat(pieces, 0)

    def concatenate(self, tensors: list[Any], axis: int) -> Any:
        return tf.concat(tensors, axis)

    def to_numpy(self, value: Any) -> Any:
        if not isinstance(value, tf.Tensor) or not hasattr(value, "numpy"):
            return None
        return np.asarray(tf.cast(value, tf.float64) if value.dtype.is_floating else value)


class GraphCheck:
    """Adds to a graph the operations that check one call, and keeps what they need."""

    def __init__(
        self, distribution: Replicas, call: SplitCall, fail: Callable[[Exception], None]
    ) -> None:
        self._distribution, self._call, self._fail = distribution, call, fail
        self._rules = Rules()
        #: The joined tensor of each leaf. A tensor without a consumer needs no rule.
        self.joined: dict[Leaf, Any] = {}
        tensors = list(filter(distribution.is_tensor, nest.leaves(call.arguments)))
        self._tensors = [[tensor, *_mask_of(tensor)] for tensor in tensors]

    def rules(self) -> dict[Leaf, Any]:
        """Return each leaf's rule as a tensor."""
        call, leaves = self._call, list(self._call.parts)
        with tf.init_scope(), tf.device("CPU"):
            # How often the call has run, and then its rules. A trace may refuse `tf.Variable`.
            self._state = ResourceVariable(tf.zeros(1 + len(leaves), tf.int64), trainable=False)
        state = self._state.read_value()
        matter = [
            leaf not in call.with_rows and self._distribution.matters(call.parts[leaf])
            for leaf in leaves
        ]
        needed = tf.logical_and(tf.stack([False, *matter])[1:], state[1:] == int(Rule.UNKNOWN))
        can_check = rows_of(self._distribution.batch_in(call.arguments)) > 1
        is_due = tf.reduce_any(state[0] == tf.constant(CHECKED_CALLS, tf.int64))

        weak = weakref.proxy(self)  # TensorFlow keeps a graph's Python functions for ever.

        def check() -> Any:
            flat = tf.nest.flatten(self._tensors, expand_composites=True)
            # With these reads, the step's later changes to the weights wait for the check.
            reads = [plain(each).read_value() for each in call.called.model.variables]
            with tf.control_dependencies(reads), tf.device("CPU"):
                found = tf.numpy_function(lambda *a: weak._check(*a), [needed, *flat], tf.int64)
            return tf.reshape(found, [len(leaves)])

        rules = tf.cond(can_check & (is_due | tf.reduce_any(needed)), check, lambda: state[1:])
        self._state.assign(tf.concat([state[:1] + tf.cast(can_check, tf.int64), rules], 0))
        return {leaf: rules[index] for index, leaf in enumerate(leaves)}

    def _check(self, needed: Any, *flat: Any) -> Any:
        """Probe the batch that the running graph has handed over, and return each leaf's rule."""
        distribution, call, rules = self._distribution, self._call, self._rules
        try:
            with _ONE_AT_A_TIME, distribution.intercepting():
                wanted = [leaf for leaf, n in zip(call.parts, needed, strict=True) if n]
                used = list(filter(self._is_used, wanted))
                distribution.update_rules(rules, call, self._arguments(flat), used)
            for leaf in call.parts:  # The graph has been built on the guess from the shapes.
                if rules[leaf] is not Rule.UNKNOWN:
                    if (rules[leaf] is Rule.ROWS) != (leaf in call.with_rows):
                        rules.reject(leaf)
                elif not self._is_used(leaf):
                    rules.reject(leaf)
            call.require_rules(rules, self._is_used)
        except Exception as error:
            self._fail(error)
            raise
        return np.array([rules[leaf] for leaf in call.parts], "int64")

    def _is_used(self, leaf: Leaf) -> bool:
        if self._call.effects[leaf[0]].kind != "attribute":
            return True
        tensors = tf.nest.flatten(self.joined.get(leaf, []), expand_composites=True)
        return any(tensor.consumers() for tensor in tensors)

    def _arguments(self, flat: Sequence[Any]) -> Any:
        """Return the call's arguments, with these arrays in the place of its tensors."""
        symbolic = tf.nest.flatten(self._tensors, expand_composites=True)
        eager = [tf.constant(a, like.dtype) for a, like in zip(flat, symbolic, strict=True)]
        remaining = iter(tf.nest.pack_sequence_as(self._tensors, eager, expand_composites=True))

        def fill(value: Any) -> Any:
            if not self._distribution.is_tensor(value):
                return value
            tensor, *mask = next(remaining)
            if mask:
                tensor._keras_mask = mask[0]
            return tensor

        return nest.map_leaves(fill, self._call.arguments)


def _mask_of(tensor: Any) -> list[Any]:
    mask = getattr(tensor, "_keras_mask", None)
    return [] if mask is None else [mask]
