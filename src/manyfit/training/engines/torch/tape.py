"""The operations that PyTorch ran, as a script that runs them again."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from manyfit.training.engines.torch.script import Line, Operand, Script, storage_of
from manyfit.training.engines.torch.users_code import culprit
from manyfit.training.engines.tracing import Unsupported

aten = torch.ops.aten
READS_VALUES = "the step reads a tensor's value in Python"
_TOO_LARGE = "the step is too large to gain from being recorded"
FOREIGN = "the step changes a tensor that is not one of the model's variables"
#: These read only the shape of their operand.
_FILLS = (aten.ones_like.default, aten.zeros_like.default, aten.full_like.default)


class Tape(TorchDispatchMode):
    """Records below autograd, so that the backward pass is operations like any other.

    It raises `Unsupported` before an operation that another batch or state might not repeat.
    """

    def __init__(self, state: Sequence[Any], batch: Sequence[Any], most_bytes: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._lines: list[Line] = []
        #: All that the lines name.
        self._values: dict[str, Any] = {}
        #: By id, each tensor's name. The tensor is kept, so that neither of its addresses recurs.
        self._names: dict[int, tuple[str, Any]] = {}
        #: The bytes of the variables and the intermediate results.
        self.bytes, self._most_bytes = 0, most_bytes
        self._held: set[int] = set()
        #: The first refusal is kept, since Keras may catch the error or raise another in its place.
        self.refusal: str | None = None
        self._state, self._batch = ([self._name(t) for t in part] for part in (state, batch))
        self._state_storages, self._batch_storages = (
            {*map(storage_of, state)},
            {*map(storage_of, batch)},
        )
        #: The storages whose values differ from step to step, and those that are written to.
        self._varying = set(map(storage_of, [*state, *batch]))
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

    @property
    def borrows(self) -> bool:
        """Whether the step reads a tensor from before it, other than the state and the batch."""
        return bool(self._borrowed)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason + culprit(sys._getframe())
        raise Unsupported(self.refusal)

    def is_constant(self, tensor: Any) -> bool:
        """Tell whether the step has made a tensor, and would make the same of any batch."""
        return id(tensor) in self._names and storage_of(tensor) not in self._varying

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:  # A tensor made of Python's or NumPy's numbers.
            constant = self._give(args[0].clone())
            self._add(aten.clone.default, [constant], {}, args[0])
            return args[0]
        operands = [*map(self._operand, args)]
        options = {key: self._operand(value) for key, value in kwargs.items()}
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        inputs = _tensors([] if op in _FILLS else [args, list(kwargs.values())])
        varies = is_random or any(storage_of(tensor) in self._varying for tensor in inputs)
        if op is aten._local_scalar_dense.default and _is_seeding():
            return self._seed(args[0], operands[0])
        if op is aten._local_scalar_dense.default and varies:
            self.refuse(READS_VALUES)
        if op.namespace != "aten":
            self.refuse(f"the operation {op} is not PyTorch's own")
        if varies and _depends_on_values(op, args):
            self.refuse(f"what {op} returns depends on the data")
        written = set(map(storage_of, _written_by(op, args, kwargs)))
        if written & self._batch_storages:
            self.refuse("the step writes to its batch")
        if written & self._borrowed:
            self.refuse(FOREIGN)
        result = op(*args, **kwargs)
        self._written |= written
        if varies:
            self._varying |= written | set(map(storage_of, _tensors(result)))
        if op is aten.detach.default:  # Which means nothing without autograd.
            self._names[id(result)] = str(operands[0]), result
        else:
            # `set_` has given its tensor another storage.
            writes = written.union(
                map(storage_of, _written_by(op, args, kwargs)) if written else ()
            )
            self._add(op, operands, options, result, frozenset(writes), is_random)
        return result

    def narrow(self, tensor: Any, axis: int, start: Any, length: int) -> Any:
        """Record a slice whose start is a tensor. Autograd must have no use for it."""
        return self.call(_narrowed, tensor, axis, start, length)

    def call(self, function: Callable[..., Any], *operands: Any, writes: Any = ()) -> Any:
        """Record a function of manyfit's as one line, whatever it does inside."""
        names, written = [*map(self._operand, operands)], {*map(storage_of, _tensors(writes))}
        with torch._C._DisableTorchDispatch():
            result = function(*operands)
        self._written |= written
        self._varying |= written | {*map(storage_of, _tensors(result))}
        self._add(function, names, {}, result, frozenset(written))
        return result

    def script(self, results: Sequence[Any]) -> Script:
        """Return the step that gives `results`. What is the same in every step is a constant."""
        returned, changing = [*map(self._operand, results)], self._varying | self._written

        def is_constant(name: str) -> bool:
            value = self._values[name]
            return torch.is_tensor(value) and storage_of(value) not in changing

        lines = [
            line for line in self._lines if line.has_effect or not all(map(is_constant, line.makes))
        ]
        return Script(self._state, self._batch, lines, returned, dict(self._values))

    def _add(
        self, op: Any, operands: list[Operand], options: dict[str, Operand], result: Any, *more: Any
    ) -> None:
        self._lines.append(Line(op, operands, options, self._target(result), *more))

    def _derive(self, function: Callable[[Any], Any], tensor: Any, operand: Operand) -> str:
        """Record the making of something that is no tensor."""
        name = self._give(function(tensor))
        self._lines.append(Line(function, [operand], {}, name))
        return name

    def _seed(self, tensor: Any, operand: Operand) -> Any:
        """Record the one value that may be read: the seed for one of Keras's seeded draws."""
        name = self._derive(_generator_for, tensor, operand)
        # No two draws share a generator, since each moves it on.
        self._lines[-1] = self._lines[-1]._replace(is_random=True)
        self._generator = self._values[name].initial_seed(), name
        return tensor.item()

    def _operand(self, value: Any) -> Operand:
        if isinstance(value, list | tuple):
            return [*map(self._operand, value)]
        if isinstance(value, torch.Generator):
            if self._generator is None or self._generator[0] != value.initial_seed():
                self.refuse("the step draws from a generator that is not the model's own")
            return self._generator[1]
        if isinstance(value, torch.UntypedStorage):  # cuDNN looks at that of an LSTM's weights.
            owners = (each for each in self._names.values() if storage_of(each[1]) == value._cdata)
            name, owner = next(owners, None) or self.refuse(FOREIGN)
            return self._derive(_memory_of, owner, name)
        if not isinstance(value, torch.Tensor):
            return self._give(value)
        return self._names[id(value)][0] if id(value) in self._names else self._borrow(value)

    def _borrow(self, tensor: Any) -> str:
        """Name a tensor from before the step, such as a penalty's factor. It may only be read."""
        storage = storage_of(tensor)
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

    def _target(self, result: Any) -> Operand:
        if isinstance(result, list | tuple):
            return [*map(self._target, result)]
        return self._name(result) if isinstance(result, torch.Tensor) else "_"

    def _name(self, tensor: Any) -> str:
        if (storage := storage_of(tensor)) not in self._held:
            self._held.add(storage)
            self.bytes += tensor.untyped_storage().nbytes()
            if self.bytes > self._most_bytes:
                self.refusal = self.refusal or _TOO_LARGE  # No one line is at fault.
                self.refuse(_TOO_LARGE)
        self._names[id(tensor)] = (name := self._give(tensor)), tensor
        return name

    def _give(self, value: Any) -> str:
        self._values[name := f"v{len(self._values)}"] = value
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


def _memory_of(tensor: Any) -> Any:
    return tensor.untyped_storage()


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
