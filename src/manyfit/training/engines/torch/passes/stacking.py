"""The recorded steps of several models on PyTorch as one, with batched matrix products.

`torch.vmap` finds each operation's batched form, and a second tape records those. Dropout's masks
are drawn beforehand, once for all the models whose random streams are the same.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from manyfit.training.compat.global_state import GlobalState
from manyfit.training.compat.keras_api import is_on_a_gpu
from manyfit.training.engines.torch.passes import adam
from manyfit.training.engines.torch.passes.simplifying import simplified
from manyfit.training.engines.torch.passes.views import with_short_views
from manyfit.training.engines.torch.player import Player, batches_in, wait
from manyfit.training.engines.torch.recording import Recording
from manyfit.training.engines.torch.tape import Tape, aten
from manyfit.training.engines.tracing import StackShape, Unsupported, padded_to
from manyfit.training.engines.undoing import inside

# Other masks would change a gradient as a whole. A GPU's TF32 changes its third digit.
_TOLERANCE = 0.01
#: A stacked tensor lies in memory as `vmap` has left it.
_FOR_ANY_LAYOUT = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.clone.default: lambda tensor, memory_format=None: tensor.clone(),
}


@dataclass(frozen=True)
class _Mask:
    """A mask that a step draws. Its layout decides which element gets which number."""

    operation: Any
    like: Any
    arguments: tuple[Any, ...]

    def room(self, width: int) -> Any:
        shape, strides = (width, *self.like.shape), (self.like.numel(), *self.like.stride())
        dtype = self.like.dtype if self.operation is aten.bernoulli_.float else torch.bool
        return self.like.new_empty_strided(shape, strides, dtype=dtype).zero_()

    def draw(self, into: Any) -> None:
        if self.operation is aten.bernoulli_.float:
            into.bernoulli_(*self.arguments)
        else:
            into.copy_(self.operation(self.like, *self.arguments)[1])

    def apply(self, drawn: Any, tensor: Any) -> Any:
        if self.operation is aten.bernoulli_.float:
            return tensor.copy_(drawn)
        return tensor * drawn * (1 / (1 - self.arguments[0])), drawn


@dataclass(frozen=True)
class Program:
    #: This recording's batch is that of one model or of each, and then the masks of all.
    recording: Recording
    masks: list[_Mask]
    #: The positions in the state of the variables whose gradients it returns.
    trained: list[int]
    player: Player = field(default_factory=Player)


def is_possible(recording: Recording) -> bool:
    return not any(item is aten.mkldnn_rnn_layer.default for item in recording.given)


def stack(
    alone: Recording, state: list[Any], batch: list[Any], shape: StackShape, most_bytes: int
) -> Program:
    """Stack a recording. The state and the batch stay as they are, but the generator moves on."""
    if not is_possible(alone):
        raise Unsupported("PyTorch's LSTM has no batched form")
    alone, masks = alone.with_tensors(tensor.clone() for tensor in alone.tensors), []

    def note(operation: Any, tensor: Any, *arguments: Any) -> Any:
        masks.append(_Mask(operation, torch.ones_like(tensor), arguments))
        return operation(tensor, *arguments)

    generator = _generator_of(state[0])
    stream = generator.get_state()
    after = [value.clone() for value in state]
    wanted = _with_randomness(alone, note).bound()(after, batch)
    trained = [n for n, gradient in enumerate(wanted) if gradient is not None]

    def update(*operands: Any) -> None:
        weights, gradients, *others = tree_map_only(torch.Tensor, unbatched, operands)
        gradients = [gradient.contiguous() for gradient in gradients]
        tape.call(adam.update_each, weights, gradients, *others, writes=[weights, *others[:2]])

    def unbatched(tensor: Any) -> Any:
        level = torch._C._functorch.current_level()
        return torch._C._functorch._remove_batch_dim(tensor, level, shape.width, 0)

    def of_one(state: list[Any], batch: list[Any], drawn: list[Any]) -> list[Any]:
        pairs = zip(masks, drawn, strict=True)

        def apply(operation: Any, tensor: Any, *arguments: Any) -> Any:
            mask, values = next(pairs)
            return mask.apply(values, tensor)

        batched = _with_randomness(alone, apply)
        given = [update if item is adam.update else item for item in batched.given]
        gradients = replace(batched, given=given).bound()(state, batch)
        return [gradients[n] for n in trained]

    width = shape.width
    stacked = [torch.stack([value] * width) for value in state]
    if shape.has_own_batches:
        batch = [torch.stack([leaf] * width) for leaf in batch]
    drawn = [mask.room(width) for mask in masks]
    _draw(masks, [[room[-1] for room in drawn]], [stream], generator)
    tape = Tape(stacked, [*batch, *drawn], most_bytes)
    with torch.no_grad(), tape, _without_remarks():
        own = (
            batch if shape.has_own_batches else [leaf.expand(width, *leaf.shape) for leaf in batch]
        )
        try:
            gradients = torch.vmap(of_one)(stacked, own, drawn)
        except RuntimeError as error:  # An operation has no batched form, or memory is short.
            raise Unsupported(str(error).splitlines()[0]) from error
    if not (_agree(gradients, [wanted[n] for n in trained]) and _agree(stacked, after)):
        raise Unsupported("a stack's step gave another result than the step")
    script = simplified(tape.script(gradients))
    script = script if is_on_a_gpu() else with_short_views(script)
    return Program(Recording.of(script, keeps_workspaces=alone.keeps_workspaces), masks, trained)


class StackedState:
    """The state of several models along a new first axis, and each one's random stream."""

    def __init__(
        self, models: Sequence[tuple[list[Any], GlobalState]], sample: list[Any], width: int
    ) -> None:
        self._models, self._width = models, width
        columns = zip(*(values for values, _ in padded_to(models, width)), strict=True)
        self._state = [torch.stack([value.detach() for value in column]) for column in columns]
        self._generator = _generator_of(self._state[0])
        streams = []
        for _, global_state in models:
            with inside(global_state):
                streams.append(self._generator.get_state())
        keys = [stream.numpy().tobytes() for stream in streams]
        distinct = dict(zip(keys, streams, strict=True))
        #: The streams that differ, and the number of each model's.
        self._streams, self._stream_of = [*distinct.values()], [*map([*distinct].index, keys)]
        self._places = torch.tensor(padded_to(self._stream_of, width), device=self._state[0].device)
        self._sample = sample
        self._gradients: dict[int, Any] = {}

    def run(self, program: Program, chunk: list[Any], count: int) -> None:
        batches = self._with_masks(batches_in(chunk, count, self._sample), program.masks)
        _, gradients = program.player.play(program.recording, self._state, batches, count)
        self._gradients = dict(zip(program.trained, gradients, strict=True))

    def wait(self) -> None:
        wait()

    def sync(self) -> None:
        members = zip(*(stacked.unbind() for stacked in self._state), strict=True)
        for n, ((values, global_state), own) in enumerate(zip(self._models, members, strict=False)):
            torch._foreach_copy_([value.detach() for value in values], own)
            for position, gradients in self._gradients.items():
                values[position].grad = gradients[n].clone()
            with inside(global_state):
                self._generator.set_state(self._streams[self._stream_of[n]])

    def _with_masks(self, batches: Iterable[Sequence[Any]], masks: list[_Mask]) -> Iterator[Any]:
        drawn = [mask.room(len(self._streams)) for mask in masks]
        parts = [[room[n] for room in drawn] for n in range(len(self._streams))]
        of_models = [mask.room(self._width) for mask in masks]
        for batch in batches:
            _draw(masks, parts, self._streams, self._generator)
            for room, own in zip(of_models, drawn, strict=True):
                room.copy_(own if len(own) == 1 else own[self._places])
            yield [*batch, *of_models]


def _agree(stacked: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """Compare the last model's tensors, by the norm of all, since one may be only noise."""
    scale = sum(tensor.float().norm() for tensor in wanted if tensor.is_floating_point())
    return all(
        (got[-1].float() - own.float()).norm() <= _TOLERANCE * scale
        if own.is_floating_point()
        else torch.equal(got[-1], own)
        for got, own in zip(stacked, wanted, strict=True)
    )


def _draw(masks: list[_Mask], parts: list[list[Any]], streams: list[Any], generator: Any) -> None:
    """Fill each stream's part of the masks, and move the stream on."""
    if not masks:
        return
    before = generator.get_state()
    for n, own in enumerate(parts):
        generator.set_state(streams[n])
        for mask, into in zip(masks, own, strict=True):
            mask.draw(into)
        streams[n] = generator.get_state()
    generator.set_state(before)


@contextlib.contextmanager
def _without_remarks() -> Iterator[None]:
    """Silence `vmap`, which asks for an issue to be filed where it has to loop over the models."""
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_warning_enabled(True)


def _generator_of(tensor: Any) -> Any:
    if tensor.is_cuda:
        return torch.cuda.default_generators[tensor.device.index]
    return torch.default_generator


def _with_randomness(recording: Recording, draws: Callable[..., Any]) -> Recording:
    """Return the recording with only operations that `vmap` knows, and `draws` for dropout's."""

    def replaced(item: Any) -> Any:
        if not isinstance(item, torch._ops.OpOverload):
            return item
        if item in (aten.bernoulli_.float, aten.native_dropout.default):
            return functools.partial(draws, item)
        if item in _FOR_ANY_LAYOUT:
            return _FOR_ANY_LAYOUT[item]
        name = item.overloadpacket.__name__
        if name.startswith("_foreach_"):
            return functools.partial(_one_by_one, getattr(aten, name.removeprefix("_foreach_")))
        return item

    return replace(recording, given=[*map(replaced, recording.given)])


def _one_by_one(operation: Any, tensors: list[Any], *others: Any, **options: Any) -> list[Any]:
    return [
        operation(tensor, *(o[n] if isinstance(o, list) else o for o in others), **options)
        for n, tensor in enumerate(tensors)
    ]
