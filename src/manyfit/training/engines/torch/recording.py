"""A tape's function, with the operations and the constants that it is given."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch._C import _AutoDispatchBelowADInplaceOrView
from torch._ops import OpOverload

from manyfit.training.compat import kernel_settings
from manyfit.training.engines.torch.script import Script
from manyfit.training.engines.torch.undoing import bytes_of

#: Takes a step on a batch, and returns the recording's results.
Step = Callable[[Sequence[Any]], Any]

#: The usual operations whose functions or methods in Python take the same arguments, and parse them
#: in a third of the time.
_BINDINGS = {
    operator.attrgetter(name)(torch.ops.aten): getattr(owner, name.partition(".")[0])
    for owner, names in {
        torch: """add.Tensor sub.Tensor mul.Tensor div.Tensor rsub.Scalar pow.Tensor_Tensor
            neg.default sqrt.default rsqrt.default log.default exp.default tanh.default relu.default
            sigmoid.default clamp.default where.self eq.Tensor ge.Scalar le.Scalar mm.default
            bmm.default sum.dim_IntList argmax.default _softmax.default t.default transpose.int
            permute.default select.int unsqueeze.default cat.default empty_like.default""",
        torch.Tensor: """add_.Tensor sub_.Tensor mul_.Tensor div_.Scalar copy_.default to.dtype
            view.default expand.default bernoulli_.float logical_and_.default""",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True, eq=False)
class Recording:
    #: The source of `step(given, state, batch)`, with only made-up names and PyTorch's keywords.
    source: str
    #: The step's operations and constants.
    given: list[Any]
    #: Some kernels ask for autograd's mode, to keep what their backward pass needs.
    keeps_workspaces: bool
    #: Those of the trial, outside whose scope a stack plays.
    settings: kernel_settings.Values = field(default_factory=kernel_settings.read)

    @classmethod
    def of(cls, script: Script, *, keeps_workspaces: bool) -> Recording:
        source, given = script.source()
        given = [item.detach() if torch.is_tensor(item) else item for item in given]
        return cls(source, given, keeps_workspaces)

    @functools.cached_property
    def tensors(self) -> list[Any]:
        return list(filter(torch.is_tensor, self.given))

    def with_tensors(self, tensors: Iterable[Any]) -> Recording:
        new = iter(tensors)
        return replace(self, given=[next(new) if torch.is_tensor(i) else i for i in self.given])

    @functools.cached_property
    def digest(self) -> str:
        """A digest of all but the tensors' values."""
        digest = hashlib.sha256(f"{self.source}{self.settings}".encode())
        for item in self.given:
            if torch.is_tensor(item):
                digest.update(repr((item.shape, item.dtype)).encode())
            else:  # A function's `repr` has its address.
                digest.update((item.__name__ if inspect.isfunction(item) else repr(item)).encode())
        return digest.hexdigest()

    def constants(self) -> bytes:
        """Return a digest of the tensors' values, which a callback may change in place."""
        digest = hashlib.sha256()
        for tensor in self.tensors:
            digest.update(bytes_of(tensor))
        return digest.digest()

    def bound(self) -> Callable[[list[Any], Sequence[Any]], Any]:
        """Return the step as a function of the state and a batch, which gives its results."""
        return functools.partial(_function_of(self.source), self._callable)

    @functools.cached_property
    def _callable(self) -> list[Any]:
        return [_BINDINGS.get(i, i._op) if isinstance(i, OpOverload) else i for i in self.given]

    @contextlib.contextmanager
    def below_autograd(self) -> Iterator[None]:
        mode = torch.set_grad_enabled(self.keeps_workspaces)
        with mode, kernel_settings.installed(self.settings), _AutoDispatchBelowADInplaceOrView():
            yield


def storages_of(tensors: Iterable[Any]) -> list[Any]:
    """Return each storage once, in the order in which they first come."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return list({storage._cdata: storage for storage in storages}.values())


def memory_layout(tensors: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Describe tensors but for their values: how each lies in its storage, and who shares that."""
    numbers = {s._cdata: (n, s.nbytes(), s.device) for n, s in enumerate(storages_of(tensors))}
    return [
        (t.shape, t.dtype, t.stride(), t.storage_offset(), numbers[t.untyped_storage()._cdata])
        for t in tensors
    ]


@functools.lru_cache(maxsize=16)
def _function_of(source: str) -> Any:
    names: dict[str, Any] = {}
    exec(compile(source, "<recorded step>", "exec"), names)
    return names["step"]
