"""PyTorch's switches for the precision of float32 operations, as one setting.

The old switches (`allow_tf32`, `set_float32_matmul_precision`) also set the new ones
(`fp32_precision`), and raise when they are read while the two disagree. So neither kind can be
copied without the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from manyfit.serialization.inheritance.settings import Setting

#: The new switches, as a backend and an operation. One that is "none" follows its parent, which
#: comes before it. The public attributes do not reach all of them.
_NEW_SWITCHES = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)


class _OldSwitch(NamedTuple):
    read: Callable[[Any], object]
    write: Callable[[Any, Any], object]
    choices: tuple[object, ...]


def _unless_ambiguous(read: Callable[[], object]) -> object:
    try:
        return read()
    except RuntimeError:
        return None


_OLD_SWITCHES = (
    _OldSwitch(
        lambda torch: (
            _unless_ambiguous(torch.get_float32_matmul_precision),
            _unless_ambiguous(lambda: torch.backends.cuda.matmul.allow_tf32),
        ),
        lambda torch, choice: torch.set_float32_matmul_precision(choice),
        ("highest", "high", "medium"),
    ),
    _OldSwitch(
        lambda torch: _unless_ambiguous(lambda: torch.backends.cudnn.allow_tf32),
        lambda torch, choice: setattr(torch.backends.cudnn, "allow_tf32", choice),
        (True, False),
    ),
)


def _read(torch: Any) -> tuple[list[object], list[str]]:
    get = getattr(torch._C, "_get_fp32_precision_getter", None)  # From PyTorch 2.9.
    new = [get(*switch) for switch in _NEW_SWITCHES] if get else []
    return [switch.read(torch) for switch in _OLD_SWITCHES], new


def _write(torch: Any, value: tuple[list[object], list[str]]) -> None:
    """Set the new switches, and each old one to the choice that reads as the caller's does."""
    old, new = value
    _write_new(torch, new)
    for switch, wanted in zip(_OLD_SWITCHES, old, strict=True):
        for choice in switch.choices:
            if switch.read(torch) != wanted:
                switch.write(torch, choice)
                _write_new(torch, new)


def _write_new(torch: Any, precisions: list[str]) -> None:
    for switch, wanted in zip(_NEW_SWITCHES, precisions, strict=False):
        for choice in ("none", wanted):  # Where it can, a switch goes on following its parent.
            if torch._C._get_fp32_precision_getter(*switch) != wanted:
                torch._C._set_fp32_precision_setter(*switch, choice)


FLOAT32_PRECISION = Setting("float32 precision", _read, _write)
