"""Runs replicas on PyTorch, within one process.

One thread starts the replicas' kernels, device after device, without waiting for any. Autograd has
a thread for each device, and sums the gradients where the weights are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from manyfit.training.compat.keras_api import keras
from manyfit.training.distribute import patches
from manyfit.training.distribute.base import Distribution
from manyfit.training.distribute.draws import Draws
from manyfit.training.distribute.effects import CallRecording, Effect, is_seed
from manyfit.training.distribute.patches import around
from manyfit.training.distribute.probe import Probe
from manyfit.training.distribute.replicas import (
    Replica,
    Replicas,
    SplitCall,
    bounds,
    refuse_stateful,
)
from manyfit.training.distribute.rules import NEGLIGIBLE
from manyfit.training.spec.errors import SetupError

#: Operations that count as random although they draw nothing unless their dropout is on.
_FUSED = ("attention", "rnn", "lstm", "gru")


def simulate(count: int) -> None:
    """Do nothing, since PyTorch takes any number after "cpu:" for a device."""


def devices(count: int, *, simulated: bool) -> list[str]:
    if simulated:
        return [f"cpu:{index}" for index in range(count)]
    return [f"cuda:{index}" for index in range(min(count, torch.cuda.device_count()))]


class SplitModel(Distribution):
    def __init__(self, devices: Sequence[str]) -> None:
        raise SetupError(
            'split="model" is not available on PyTorch. Set KERAS_BACKEND to "jax" or '
            '"tensorflow", or pass split="data" if the model fits on one GPU.'
        )


class _TorchVariables:
    def identify(self, variable: Any) -> Any:
        return variable

    def read(self, variable: Any) -> Any:
        return variable._value.detach().to(torch.float64, copy=True)

    def write(self, variable: Any, value: Any) -> None:
        variable._direct_assign(_narrowed(value, variable._value.dtype))

    def shield(self, variable: Any) -> Callable[[], None]:
        """Send assignments to a copy, since autograd refuses a tensor that has changed in place."""
        value = variable._value
        vars(variable)["_value"] = value.clone()
        return lambda: vars(variable).update(_value=value)


class _TorchProbe(Probe):
    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Fork the generators, and keep activations on the host: the GPU has those of a replica."""
        device = torch.device(self._device)
        gpus = [device] if device.type == "cuda" else []
        with _on(str(device)), torch.random.fork_rng(gpus), torch.autograd.graph.save_on_cpu():
            yield

    @contextlib.contextmanager
    def calling(self, recording: CallRecording, draws: Draws) -> Iterator[None]:
        def normalize(original: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> Any:
            if self.is_own_thread():
                return self.rescaled(input, draws)
            return original(input, *args, **kwargs)

        buffers = [
            (layer, module, name, buffer)
            for layer, module in _modules(self._called.model)
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        entries = [(module._buffers, name) for _, module, name, _ in buffers]
        with _replaced(entries, {id(buffer): buffer.clone() for *_, buffer in buffers}):
            with _RepeatedDraws(draws), patches.TORCH_BATCH_NORM.applied(around(normalize)):
                yield
            for layer, module, name, before in buffers:
                after = module._buffers[name].detach()
                if not _is_torch_own(module) and not torch.equal(before, after):
                    subject = f"The change to the buffer {name!r} of {layer.name!r}"
                    is_alike = after.shape == before.shape
                    change = after.double() - before.double() if is_alike else after
                    effect = Effect("buffer", subject, [change], owner=layer)
                    recording.effects["buffer", id(module), name] = effect

    def take(self, tensor: Any, parts: Sequence[slice]) -> Any:
        return torch.cat([tensor[part] for part in parts]).to(self._device)

    def concatenate(self, tensors: list[Any], axis: int) -> Any:
        return torch.cat(tensors, axis)

    def to_numpy(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return None
        return value.detach().to("cpu", torch.promote_types(value.dtype, torch.float64)).numpy()


class _RepeatedDraws(TorchDispatchMode):
    """Gives each random operation its result from a `Draws`."""

    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return result
        numbers = [value for value in args if isinstance(value, int | float)]
        has_dropout = any(isinstance(value, float) and value for value in numbers)
        if any(word in str(op) for word in _FUSED) and not has_dropout:
            return result

        def repeat(fresh: Any) -> Any:
            return fresh.copy_(self._draws.repeat(fresh.clone(), [op, *numbers]))

        return tree_map_only(torch.Tensor, repeat, result)


class SplitData(Replicas):
    variables = _TorchVariables()
    probe_class = _TorchProbe

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def layers_of(self, model: Any) -> list[Any]:
        own = [module for _, module in _modules(model) if not _is_torch_own(module)]
        return [*super().layers_of(model), *own]

    def intercepting_assignments(self) -> AbstractContextManager[Any]:
        return patches.TORCH_ASSIGN.applied(around(self.assign))

    def is_first_replica_only(self, variable: Any) -> bool:
        return False  # The later replicas change copies.

    def divide(self, model: Any, call: Callable[..., Any], arguments: Any) -> list[Replica]:
        refuse_stateful(model)
        self._rows = len(self.batch_in(arguments))
        count = max(1, min(len(self.devices), self._rows))
        shares = (bounds(index, count, self._rows) for index in range(count))
        return [Replica(i, start, stop, stop - start) for i, (start, stop) in enumerate(shares)]

    def take(self, tensor: Any, replica: Replica) -> Any:
        if tensor.ndim and len(tensor) == self._rows:
            tensor = tensor[replica.start : replica.stop]
        return tensor.to(self.devices[replica.index])

    def run(self, call: SplitCall) -> None:
        entries, replicas = list(_entries_of_tensors(call.called.model)), call.replicas
        tensors = {id(table[key]): table[key] for table, key in entries}
        # Copy first, since a copy that leaves a device waits for the kernels started there before.
        copies = [
            {key: t.to(self.devices[replica.index], copy=True) for key, t in tensors.items()}
            for replica in replicas[1:]
        ]
        with _on(self.devices[0]):
            self.run_one(replicas[0], call)
        for replica, own in zip(replicas[1:], copies, strict=True):
            with _on(self.devices[replica.index]), _replaced(entries, own):
                self.run_one(replica, call)

    def matters(self, parts: Sequence[Any]) -> bool:
        numbers = (part for part in parts if part.dtype != torch.bool)
        return any(bool((part.detach().abs() > NEGLIGIBLE).any()) for part in numbers)

    def concatenate(self, parts: Sequence[Any], replicas: list[Replica]) -> Any:
        return torch.cat([part.to(self.devices[0]) for part in parts])

    def reduce(self, parts: Sequence[Any], replicas: list[Replica], is_sum: Any) -> Any:
        wide = torch.promote_types(parts[0].dtype, torch.float64)
        terms = (
            part.to(self.devices[0], wide) * (1 if is_sum else replica.counted / (self._rows or 1))
            for part, replica in zip(parts, replicas, strict=True)
        )
        return _narrowed(sum(terms), parts[0].dtype)


def _narrowed(tensor: Any, dtype: Any) -> Any:
    return (tensor if dtype.is_floating_point or dtype.is_complex else tensor.round()).to(dtype)


def _modules(model: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each PyTorch module inside the model, after the layer that wraps it."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            yield from ((layer, module) for module in layer.module.modules())


def _is_torch_own(module: Any) -> bool:
    return type(module).__module__.startswith("torch.") or isinstance(
        module, torch.nn.modules.batchnorm._BatchNorm
    )


#: A dict that holds a tensor, and the tensor's key.
_Entry = tuple[dict[str, Any], str]


def _entries_of_tensors(model: Any) -> Iterator[_Entry]:
    """Yield where Keras's variables and the wrapped modules keep their tensors."""
    for variable in model.variables:
        # The replicas change a sum or a generator one after the other, so they share it.
        if variable.aggregation != "sum" and not is_seed(variable):
            yield vars(variable), "_value"
    for _, module in _modules(model):
        for table in (module._parameters, module._buffers):
            yield from ((table, key) for key in table if table[key] is not None)


@contextlib.contextmanager
def _replaced(entries: list[_Entry], copies: dict[int, Any]) -> Iterator[None]:
    originals = [table[key] for table, key in entries]
    for (table, key), original in zip(entries, originals, strict=True):
        table[key] = copies[id(original)]
    try:
        yield
    finally:
        for (table, key), original in zip(entries, originals, strict=True):
            table[key] = original


@contextlib.contextmanager
def _on(device: str) -> Iterator[None]:
    """Make a device the default of Keras, and of PyTorch where "cuda" has no number."""
    is_gpu = device.startswith("cuda")
    with keras.device(device), torch.cuda.device(device) if is_gpu else contextlib.nullcontext():
        yield
