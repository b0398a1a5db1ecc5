"""The operations that PyTorch ran, as a Python function that runs them again."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from manyfit.training.engines.torch.users_code import culprit
from manyfit.training.engines.tracing import Unsupported

aten = torch.ops.aten
READS_VALUES = "the step reads a tensor's value in Python"
_TOO_LARGE = "the step is too large to gain from being recorded"
FOREIGN = "the step changes a tensor that is not one of the model's variables"


@dataclass(frozen=True)
class _Line:
    text: str
    reads: set[str]
    #: The tensors that it makes, by name.
    makes: dict[str, Any]
    #: Whether the line writes to a tensor, or draws random numbers.
    has_effect: bool


class Tape(TorchDispatchMode):
    """Records below autograd, so that the backward pass is operations like any other.

    It raises `Unsupported` before an operation that another batch or state might not repeat.
    """

    def __init__(self, state: Sequence[Any], batch: Sequence[Any], most_bytes: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._lines: list[_Line] = []
        #: All that the lines name, but for the tensors that they make.
        self._given: dict[str, Any] = {}
        #: By id, each tensor's name. The tensor is kept, so that neither of its addresses recurs.
        self._names: dict[int, tuple[str, Any]] = {}
        self._count = 0
        #: The bytes of the variables and the intermediate results.
        self.bytes, self._most_bytes = 0, most_bytes
        self._held: set[int] = set()
        #: The first refusal is kept, since Keras may catch the error or raise another in its place.
        self.refusal: str | None = None
        self._state, self._batch = ([self._name(t) for t in part] for part in (state, batch))
        self._state_storages, self._batch_storages = (
            {*map(_storage, state)},
            {*map(_storage, batch)},
        )
        #: The storages whose values differ from step to step, and those that are written to.
        self._varying = set(map(_storage, [*state, *batch]))
        self._written: set[int] = set()
        self._borrowed: set[int] = set()
        self.state = state
        #: By id, the trainable tensors outside the state, with their gradients and first uses.
        self.strangers: dict[int, tuple[Any, Any, str]] = {}
        #: By id, the tensors that the step must not use, and why.
        self.forbidden: dict[int, str] = {}
        #: The seed of Keras's latest generator, and the generator's name.
        self._generator: tuple[int, str] | None = None

    @property
    def seeds_a_generator(self) -> bool:
        return self._generator is not None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason + culprit(sys._getframe())
        raise Unsupported(self.refusal)

    def is_constant(self, tensor: Any) -> bool:
        """Tell whether the step has made a tensor, and would make the same of any batch."""
        return id(tensor) in self._names and _storage(tensor) not in self._varying

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:  # A tensor made of Python's or NumPy's numbers.
            constant = self._give(args[0].clone())
            self._add(aten.clone.default, [constant], set(), args[0], has_effect=False)
            return args[0]
        reads: set[str] = set()
        texts = [self._text(value, reads) for value in args]
        texts += [f"{key}={self._text(value, reads)}" for key, value in kwargs.items()]
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        inputs = _tensors([args, list(kwargs.values())])
        varies = is_random or any(_storage(tensor) in self._varying for tensor in inputs)
        if op is aten._local_scalar_dense.default and _is_seeding():
            return self._seed(args[0], texts[0])
        if op is aten._local_scalar_dense.default and varies:
            self.refuse(READS_VALUES)
        if op.namespace != "aten":
            self.refuse(f"the operation {op} is not PyTorch's own")
        if varies and _depends_on_values(op, args):
            self.refuse(f"what {op} returns depends on the data")
        written = set(map(_storage, _written_by(op, args, kwargs)))
        if written & self._batch_storages:
            self.refuse("the step writes to its batch")
        if written & self._borrowed:
            self.refuse(FOREIGN)
        result = op(*args, **kwargs)
        self._written |= written
        if varies:
            self._varying |= written | set(map(_storage, _tensors(result)))
        if op is aten.detach.default:  # Which means nothing without autograd.
            self._names[id(result)] = texts[0], result
        else:
            self._add(op, texts, reads, result, has_effect=is_random or bool(written))
        return result

    def narrow(self, tensor: Any, axis: int, start: Any, length: int) -> Any:
        """Record a slice whose start is a tensor. Autograd must have no use for it."""
        reads: set[str] = set()
        texts = [self._text(value, reads) for value in (tensor, axis, start, length)]
        with torch._C._DisableTorchDispatch():
            result = _narrowed(tensor, axis, start, length)
        self._varying.add(_storage(result))
        self._add(_narrowed, texts, reads, result, has_effect=False)
        return result

    def function(self, results: Sequence[Any]) -> tuple[str, list[Any]]:
        """Return the source of `step(given, state, batch)`, which gives `results`, and `given`.

        What is the same in every step has been computed, and what nothing needs is left out.
        """
        needed: set[str] = set()
        returned = self._text(list(results), needed)
        given, body = dict(self._given), []
        for line in reversed(self._lines):
            storages = set(map(_storage, line.makes.values()))
            if not (line.has_effect or storages & self._varying or storages & self._written):
                given |= line.makes
            elif line.has_effect or needed & line.makes.keys():
                # Freed after their last use, as they would be by autograd.
                spent = sorted(n for n in line.reads - needed if n.startswith("t"))
                body += [f"del {', '.join(spent)}"] * bool(spent) + [line.text]
                needed |= line.reads
        given = {
            name: value.detach() if torch.is_tensor(value) else value
            for name, value in given.items()
            if name in needed
        }
        inputs = {"given": list(given), "state": self._state, "batch": self._batch}
        head = [f"[{', '.join(names)}] = {argument}" for argument, names in inputs.items()]
        lines = ["def step(given, state, batch):", *head, *reversed(body), f"return {returned}"]
        return "\n    ".join(lines), list(given.values())

    def _add(
        self, op: Any, texts: list[str], reads: set[str], result: Any, *, has_effect: bool
    ) -> None:
        function = self._give(op)
        reads |= {function, *(text for text in texts if text in self._given)}
        makes: dict[str, Any] = {}
        text = f"{self._target(result, makes)} = {function}({', '.join(texts)})"
        self._lines.append(_Line(text, reads, makes, has_effect))

    def _seed(self, tensor: Any, name: str) -> Any:
        """Record the one value that may be read: the seed for one of Keras's seeded draws."""
        function, generator = self._give(_generator_for), f"g{len(self._lines)}"
        self._lines.append(_Line(f"{generator} = {function}({name})", {function, name}, {}, True))
        self._generator = _generator_for(tensor).initial_seed(), generator
        return tensor.item()

    def _text(self, value: Any, reads: set[str]) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._text(item, reads) for item in value)}]"
        if isinstance(value, torch.Generator):
            if self._generator is None or self._generator[0] != value.initial_seed():
                self.refuse("the step draws from a generator that is not the model's own")
            return self._generator[1]
        if isinstance(value, torch.UntypedStorage):  # cuDNN looks at that of an LSTM's weights.
            owners = (t for _, t in self._names.values() if _storage(t) == value._cdata)
            if (owner := next(owners, None)) is None:
                self.refuse(FOREIGN)
            return f"{self._text(owner, reads)}.untyped_storage()"
        if not isinstance(value, torch.Tensor):
            name = self._give(value)
        elif id(value) in self._names:
            name = self._names[id(value)][0]
        else:
            name = self._borrow(value)
        reads.add(name)
        return name

    def _borrow(self, tensor: Any) -> str:
        """Name a tensor from before the step, such as a penalty's factor. It may only be read."""
        storage = _storage(tensor)
        # A `Normalization` keeps a view of its variable, which is as good while neither is written.
        is_given = storage in self._borrowed or storage in self._state_storages - self._written
        is_made_here = storage in self._varying | self._written and not is_given
        if id(tensor) in self.forbidden:
            self.refuse(self.forbidden[id(tensor)])
        if not tensor.is_leaf or is_made_here:
            self.refuse(FOREIGN)
        if tensor.requires_grad and id(tensor) not in self.strangers:
            self.strangers[id(tensor)] = tensor, tensor.grad, culprit(sys._getframe())
            tensor.grad = None
        self._borrowed.add(storage)
        self._varying.add(storage)
        return self._give(tensor)

    def _target(self, result: Any, makes: dict[str, Any]) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(self._target(item, makes) for item in result)}]"
        if not isinstance(result, torch.Tensor):
            return "_"
        name = self._name(result)
        makes[name] = result
        return name

    def _name(self, tensor: Any) -> str:
        if (storage := _storage(tensor)) not in self._held:
            self._held.add(storage)
            self.bytes += tensor.untyped_storage().nbytes()
            if self.bytes > self._most_bytes:
                self.refusal = self.refusal or _TOO_LARGE  # No one line is at fault.
                self.refuse(_TOO_LARGE)
        self._count += 1
        self._names[id(tensor)] = f"t{self._count}", tensor
        return f"t{self._count}"

    def _give(self, value: Any) -> str:
        name = f"c{len(self._given)}"
        self._given[name] = value
        return name


def _is_seeding() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("keras."):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "torch_seed_generator"


def _narrowed(tensor: Any, axis: int, start: Any, length: int) -> Any:
    return tensor.narrow(axis, int(start), length)


def _generator_for(seed: Any) -> Any:
    return torch.Generator(seed.device).manual_seed(int(seed) & 0xFFFFFFFF)


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _depends_on_values(op: Any, args: Any) -> bool:
    """Tell whether an operation returns a Python value or a shape that its data decides."""
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags))


def _written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    for position, argument in enumerate(op._schema.arguments):
        # The schemas of batch normalization do not say that it updates its statistics.
        is_statistic = argument.name in ("running_mean", "running_var")
        if is_statistic or (argument.alias_info and argument.alias_info.is_write):
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from _tensors(value)
