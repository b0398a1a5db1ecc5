"""The ways to read a tensor's value that are no operation, and so do not show on a tape."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.torch.tape import READS_VALUES, Tape

_CONSTRUCTORS = torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor
_EXPORTS = {"numpy", "tolist", "__dlpack__", "__deepcopy__", "__reduce_ex__"}
_CONVERSIONS = {"__float__", "__index__", "__int__", "__bool__"}


def exports_values(method: Any, tape: Tape) -> bool:
    """Tell whether a compiled method hands out values that another step might not repeat."""
    owner = method.__self__
    return method.__name__ in _EXPORTS and torch.is_tensor(owner) and not tape.is_constant(owner)


class HiddenReads(TorchFunctionMode):
    """Refuses such as `torch.tensor([a, b])`, and does without the needless reads of two others."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__getitem__" and self._is_a_random_crop(*args):
            return self._crop(*args)
        if func is torch.nn.functional.one_hot:
            return self._one_hot(*args, **kwargs)
        if name in _EXPORTS or (name in _CONVERSIONS and self._is_hidden()):
            self._check(args[0])
        elif func in _CONSTRUCTORS:
            self._check([arg for arg in (*args, *kwargs.values()) if isinstance(arg, list | tuple)])
        return func(*args, **kwargs)

    def _check(self, value: Any) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                self._check(item)
        elif isinstance(value, torch.Tensor | keras.Variable) and not self._tape.is_constant(value):
            self._tape.refuse(READS_VALUES)

    @staticmethod
    def _is_hidden() -> bool:
        """Tell whether PyTorch has switched the tape off, as it does in `torch.Tensor([a, b])`."""
        return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python))

    @staticmethod
    def _one_hot(tensor: Any, num_classes: int = -1) -> Any:
        """Do as PyTorch does, but leave it to `scatter_` to raise for a class out of range."""
        if num_classes < 1 or tensor.dtype != torch.int64:
            return torch.nn.functional.one_hot(tensor, num_classes)
        return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)

    @staticmethod
    def _is_a_random_crop(images: Any, key: Any) -> bool:
        """Keras slices at a random place there, but always within the image and to one size."""
        is_keras = (
            sys._getframe(2).f_globals.get("__name__", "").endswith("preprocessing.random_crop")
        )
        are_slices = isinstance(key, tuple) and all(isinstance(part, slice) for part in key)
        is_random = is_keras and are_slices and any(torch.is_tensor(part.start) for part in key)
        return is_random and not images.requires_grad

    def _crop(self, images: Any, key: tuple[slice, ...]) -> Any:
        for axis, part in enumerate(key):
            if part.start is not None:
                with torch._C._DisableTorchDispatch():
                    length = int(part.stop - part.start)
                images = self._tape.narrow(images, axis, part.start, length)
        return images
