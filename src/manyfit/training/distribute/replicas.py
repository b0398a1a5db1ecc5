"""Divides a model's call by rows among replicas, for TensorFlow and PyTorch.

Within a step, a call of a model becomes one call on each device, on a share of the rows, and their
effects are joined on the first. All else happens once, on the whole batch: the loss, the metrics,
the optimizer, and whatever a custom `train_step` does. So no uneven share, mask, weight, reduction
or clipping can skew the gradient, as each of them does where every replica has a loss of its own.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from manyfit.training.compat.keras_api import keras
from manyfit.training.distribute import patches
from manyfit.training.distribute.attributes import TensorFinder, Unusable
from manyfit.training.distribute.base import WrappingDistribution
from manyfit.training.distribute.effects import (
    OUTPUTS,
    CalledModel,
    CallRecording,
    Effect,
    Key,
    Leaf,
    VariableAccess,
)
from manyfit.training.distribute.keras_versions import added_losses
from manyfit.training.distribute.patches import around
from manyfit.training.distribute.probe import Probe
from manyfit.training.distribute.rules import CHECKED_CALLS, Rule, Rules
from manyfit.training.spec import hardware_errors, nest


@dataclass
class Replica:
    """One device's part in one call."""

    index: int
    #: The rows that it computes, and how many of them count: all, or for a spare replica none.
    start: Any
    stop: Any
    counted: Any
    #: The call's `(args, kwargs)`, with only those rows.
    arguments: Any = None
    recording: CallRecording = field(init=False)


@dataclass
class SplitCall:
    """One call of a model within a step, which replicas compute together."""

    called: CalledModel
    function: Callable[..., Any]
    #: The call's `(args, kwargs)`, with all rows.
    arguments: Any
    replicas: list[Replica]
    #: The effects that all replicas have, as the last one has them.
    effects: dict[Key, Effect] = field(default_factory=dict)
    #: Each replica's part of each tensor in those effects.
    parts: dict[Leaf, Sequence[Any]] = field(default_factory=dict)
    #: The leaves whose parts, to judge by their shapes, have a row for each row of the input.
    with_rows: set[Leaf] = field(default_factory=set)

    def require_rules(self, rules: Rules, is_used: Callable[[Leaf], bool]) -> None:
        """Raise for an effect that matters and has no rule."""
        for leaf in self.parts:
            effect = self.effects[leaf[0]]
            if rules[leaf] is Rule.NONE and (effect.kind != "attribute" or is_used(leaf)):
                raise ValueError(effect.refusal(rules.obstacle))
        missed = set().union(*(replica.recording.missed for replica in self.replicas))
        for leaf, effect in rules.effects.items():
            is_first_only = effect.kind == "buffer" or leaf[0] in missed
            if is_first_only and rules[leaf] not in (Rule.UNKNOWN, Rule.SAME):
                cause = "depends on the rows, and is made in a branch, a loop or a PyTorch module"
                raise ValueError(effect.refusal(cause))


class _Thread(threading.local):
    """What the patched functions need to know of the thread that calls them."""

    #: Whether a step is running, outside of any layer. Other threads may be loading data.
    is_in_step = False
    replica: Replica | None = None
    recording: CallRecording | None = None
    probe: Probe | None = None


class Replicas(WrappingDistribution):
    """Splits each call of a model that a step makes, and joins the effects of its replicas."""

    variables: VariableAccess
    probe_class: type[Probe]

    def __init__(self, devices: Sequence[Any]) -> None:
        super().__init__()
        self.devices = devices
        #: The number of replicas, on all hosts.
        self.count = len(devices)
        self.reason = f"each batch is split over {len(devices)} GPUs"
        self.thread = _Thread()
        self._has_split = False
        #: For each call of a model in an eager step: its rules, and how often it has run.
        self._call_sites: dict[Any, tuple[Rules, int]] = {}

    def adopt(self, model: Any) -> None:
        self.model = model
        self._finder = TensorFinder(self.is_tensor)
        vars(model)["_jit_compile"] = False  # A compiled program has one device.
        self.reset_step_functions()
        self.wrap_method(patches.TRAIN_STEP, self._train_step)
        self.wrap_method(patches.TEST_STEP, self.step)

    def step(self, method: Callable[..., Any], data: Any) -> Any:
        """Run a training or test step, in which each call of a model is split."""
        with (
            patches.LAYER_CALL.applied(around(self._call), keras.layers.Layer),
            self.intercepting(),
            self._in_step(True),
        ):
            return method(data)

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """Pass the losses and the assignments of a call to the thread's recording."""
        with (
            patches.ADD_LOSS.applied(around(self._add_loss), keras.layers.Layer),
            patches.MAYBE_BUILD.applied(around(self._build), keras.layers.Layer),
            self.intercepting_assignments(),
        ):
            yield

    def run_one(self, replica: Replica, call: SplitCall) -> None:
        """Call the model on one replica's rows, and record the effects."""
        args, kwargs = replica.arguments
        self.thread.replica, replica.recording = replica, CallRecording(call.called)
        try:
            self.record(replica.recording, lambda: call.function(*args, **kwargs))
        finally:
            self.thread.replica = None

    def record(self, recording: CallRecording, function: Callable[[], Any]) -> None:
        self.thread.recording = recording
        try:
            outputs = function()
        except BaseException:
            self.thread.recording = None
            recording.abandon()
            raise
        self.thread.recording = None
        recording.finish(outputs)

    def assign(self, original: Callable[..., Any], variable: Any, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a method that changes a variable.

        Unless the change is recorded, a metric's sum and a generator's state are changed by each
        replica in turn. Of any other, as to a moving average, only the first replica's is kept.
        """
        recording, replica, probe = self.thread.recording, self.thread.replica, self.thread.probe
        if recording is not None:
            if self.can_record(variable, recording):
                recording.before_assignment(variable)
            elif probe is not None:
                if not probe.allows_assignment(variable):
                    return variable
            elif replica is not None and replica.index and self.is_first_replica_only(variable):
                return variable
        return original(variable, *args, **kwargs)

    def rules_for(self, call: SplitCall) -> Mapping[Leaf, Any]:
        """Return the rule of each leaf, after a check on this batch if one is due."""
        options = [v for v in nest.leaves(call.arguments) if isinstance(v, bool | str)]
        site = id(call.called.model), *options, *call.parts
        rules, calls = self._call_sites.get(site) or (Rules(), 0)
        if self.batch_in(call.arguments).shape[0] > 1:
            self._call_sites[site] = rules, calls + 1
            is_due = calls in CHECKED_CALLS
            needed = [
                leaf
                for leaf, parts in call.parts.items()
                if leaf not in call.with_rows and rules[leaf] is Rule.UNKNOWN
                if self.matters(parts)
            ]
            if is_due or needed:
                self.update_rules(rules, call, call.arguments, needed)
        call.require_rules(rules, is_used=lambda _: False)  # An `Unusable` tells if it is used.
        return {leaf: rules[leaf] for leaf in call.parts}

    def update_rules(
        self, rules: Rules, call: SplitCall, arguments: Any, needed: list[Leaf]
    ) -> None:
        """Probe a call on these concrete arguments, and add what that shows to its rules."""
        probe = self.thread.probe = self.probe_class(
            call.called,
            call.function,
            arguments,
            rows=int(self.batch_in(arguments).shape[0]),
            replicas=self.count,
            device=self.devices[0],
            record=self.record,
        )
        try:
            with probe.entered():
                rules.update(probe, needed)
        finally:
            self.thread.probe = None

    # Each backend defines these.

    def is_tensor(self, value: Any) -> bool:
        raise NotImplementedError

    def layers_of(self, model: Any) -> list[Any]:
        return list(model._flatten_layers())

    def intercepting_assignments(self) -> AbstractContextManager[Any]:
        """Return a context in which every change to a variable passes through `assign`."""
        raise NotImplementedError

    def can_record(self, variable: Any, recording: CallRecording) -> bool:
        return recording.called.records(variable)

    def is_first_replica_only(self, variable: Any) -> bool:
        """Tell whether a later replica's change to this variable has to be left out."""
        raise NotImplementedError

    def divide(self, model: Any, call: Callable[..., Any], arguments: Any) -> list[Replica]:
        """Return the replicas for a call, without their arguments."""
        raise NotImplementedError

    def take(self, tensor: Any, replica: Replica) -> Any:
        """Return the replica's rows of a tensor, or all of a tensor that is no batch."""
        raise NotImplementedError

    def run(self, call: SplitCall) -> None:
        """Call `run_one` for each replica, on its device."""
        raise NotImplementedError

    def matters(self, parts: Sequence[Any]) -> Any:
        """Tell whether any of these tensors has a number that is not negligible."""
        raise NotImplementedError

    def concatenate(self, parts: Sequence[Any], replicas: list[Replica]) -> Any:
        raise NotImplementedError

    def reduce(self, parts: Sequence[Any], replicas: list[Replica], is_sum: Any) -> Any:
        """Return the parts' sum, or else their mean, weighted by the rows that count."""
        raise NotImplementedError

    # The backends share these.

    def batch_in(self, arguments: Any) -> Any:
        """Return the first tensor that has rows, or None. Others with as many are split too."""
        tensors = filter(self.is_tensor, nest.leaves(arguments))
        return next((tensor for tensor in tensors if len(tensor.shape)), None)

    def join(self, call: SplitCall, leaf: Leaf, rule: Any) -> Any:
        """Join the parts of one tensor. In a graph the rule is a tensor, and shapes decide."""
        parts, replicas = call.parts[leaf], call.replicas
        is_known = isinstance(rule, Rule) and rule is not Rule.UNKNOWN
        if not (rule is Rule.ROWS if is_known else leaf in call.with_rows):
            return self.reduce(parts, replicas, rule == int(Rule.SUM))
        joined = self.concatenate(parts, replicas)
        masks = [getattr(part, "_keras_mask", None) for part in parts]
        if masks[0] is not None:
            joined._keras_mask = self.concatenate(masks, replicas)
        return joined

    def _has_rows(self, part: Any, replica: Replica) -> bool:
        """Tell whether a part has its replica's number of rows, or an unknown one, as in graphs."""
        rows = self.batch_in(replica.arguments).shape[0]
        return part.shape != () and part.shape[0] in (None, rows)

    def _train_step(self, method: Callable[..., Any], data: Any) -> Any:
        logs = self.step(method, data)
        if not self._has_split:
            raise ValueError(
                "The model's `train_step` calls no Keras model on its batch, so it would train on "
                f"one of its {len(self.devices)} GPUs. Have it compute through `self(x)` or a "
                "`keras.Model` inside, or leave out `gpus_per_task`."
            )
        return logs

    @contextlib.contextmanager
    def _in_step(self, is_in_step: bool) -> Iterator[None]:
        before, self.thread.is_in_step = self.thread.is_in_step, is_in_step
        try:
            yield
        finally:
            self.thread.is_in_step = before

    def _call(self, original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.thread.is_in_step:
            return original(layer, *args, **kwargs)
        with self._in_step(False):
            if isinstance(layer, keras.Model) and self.batch_in((args, kwargs)) is not None:
                return self._split(layer, functools.partial(original, layer), (args, kwargs))
            return original(layer, *args, **kwargs)

    def _split(self, model: Any, function: Callable[..., Any], arguments: Any) -> Any:
        """Run one call of a model on the replicas, apply its effects, and return its outputs."""
        replicas = self.divide(model, function, arguments)
        for replica in replicas:
            replica.arguments = nest.map_leaves(functools.partial(self._share, replica), arguments)
        called = CalledModel(model, self.layers_of(model), self._finder, self.variables)
        call = SplitCall(called, function, arguments, replicas)
        self.run(call)
        self._has_split = True

        self._match(call)
        rules = self.rules_for(call) if called.has_own_code else {}
        model._clear_losses()
        for key, effect in call.effects.items():
            if effect.kind == "attribute":
                self._leave_attribute(call, key, rules)
            elif effect.kind == "loss":
                added_losses(effect.target).extend(self._joined(call, key, rules))
            elif effect.kind == "variable":
                (change,) = self._joined(call, key, rules)
                self.variables.write(effect.target, self.variables.read(effect.target) + change)
        return nest.with_leaves(replicas[-1].recording.outputs, self._joined(call, OUTPUTS, rules))

    def _match(self, call: SplitCall) -> None:
        """Fill in the effects that the replicas have in common, and their parts."""
        recorded = [replica.recording.effects for replica in call.replicas]
        for key, effect in {key: e for effects in recorded for key, e in effects.items()}.items():
            if not all(key in e and len(e[key].values) == len(effect.values) for e in recorded):
                if effect.kind == "attribute":  # A cache, which the first replica has filled.
                    continue
                raise ValueError(effect.refusal("exists for some rows of a batch only"))
            call.effects[key] = effect
            for index, parts in enumerate(zip(*(e[key].values for e in recorded), strict=True)):
                are_tensors = all(map(self.is_tensor, parts))
                if not are_tensors and all(part is parts[0] for part in parts):  # Such as a weight.
                    continue
                if are_tensors:
                    call.parts[key, index] = parts
                    has_rows = all(map(self._has_rows, parts, call.replicas))
                    if has_rows and effect.kind != "variable":
                        call.with_rows.add((key, index))
                is_scalar = are_tensors and parts[0].shape == ()
                if key == OUTPUTS and not is_scalar and (key, index) not in call.with_rows:
                    raise ValueError(
                        f"{effect.subject} is no tensor with a row for each row of the input, so "
                        f"the GPUs' outputs cannot be joined. On one GPU it is {parts[0]!r}. "
                        "Compute it in the loss, or leave out `gpus_per_task`."
                    )

    def _joined(self, call: SplitCall, key: Key, rules: Mapping[Leaf, Any]) -> list[Any]:
        return [
            self.join(call, (key, index), rules.get((key, index), Rule.UNKNOWN))
            if (key, index) in call.parts
            else value
            for index, value in enumerate(call.effects[key].values)
        ]

    def _leave_attribute(self, call: SplitCall, key: Key, rules: Mapping[Leaf, Any]) -> None:
        """Put the joined tensors in their location, or an `Unusable` if they cannot be joined."""
        effect = call.effects[key]
        others = [value for value in effect.values if not self.is_tensor(value)]
        if any(map(self._finder.holds_tensors, others)):
            value = Unusable(effect.refusal(f"is a {type(others[0]).__name__}, and no tensor"))
        elif any(rules.get((key, index)) is Rule.NONE for index in range(len(effect.values))):
            value = Unusable(effect.refusal())
        else:
            try:
                value = nest.with_leaves(effect.target.value, self._joined(call, key, rules))
            except (ValueError, TypeError, RuntimeError) as error:
                if hardware_errors.may_be_out_of_memory(str(error)):
                    raise
                value = Unusable(effect.refusal(f"has parts that do not fit together ({error})"))
        effect.target.put(value)
        for replica in call.replicas[:-1]:
            replica.recording.effects[key].target.remove_from_list()

    def _share(self, replica: Replica, value: Any) -> Any:
        if not self.is_tensor(value):
            return value
        share = self.take(value, replica)
        if (mask := getattr(value, "_keras_mask", None)) is not None:
            share._keras_mask = self.take(mask, replica)
        return share

    def _add_loss(self, original: Callable[..., Any], layer: Any, loss: Any, **options: Any) -> Any:
        """Record a loss. The layer gets it too, since the rest of the call may read it there."""
        recording, losses = self.thread.recording, nest.leaves(loss)
        if recording is not None and all(map(self.is_tensor, losses)):
            for each in losses:
                recording.add_loss(layer, each)
        return original(layer, loss, **options)

    def _build(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Build a layer outside of any recording, since only the first replica does that."""
        recording, self.thread.recording = self.thread.recording, None
        try:
            return original(*args, **kwargs)
        finally:
            self.thread.recording = recording


def bounds(index: int, count: int, rows: Any) -> tuple[Any, Any]:
    """Return where a share of the rows starts and stops.

    Shares differ by a row at most, and the first is never empty.
    """
    return (index * rows + count - 1) // count, ((index + 1) * rows + count - 1) // count


def refuse_stateful(model: Any) -> None:
    for layer in model._flatten_layers():
        if layer is not model and vars(layer).get("stateful", vars(layer).get("_stateful")):
            raise ValueError(
                f"The layer {layer.name!r} is stateful: it keeps a state for each row of a batch, "
                'which cannot be split over GPUs. Pass split="model" on TensorFlow, use JAX, or '
                "leave out `gpus_per_task`."
            )
