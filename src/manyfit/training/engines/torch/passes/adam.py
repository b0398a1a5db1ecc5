"""Adam's update as PyTorch's one fused kernel for a CPU, where Keras makes ten passes.

The kernel rounds the first moment differently, by the last bit.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from manyfit.training.engines.torch.script import Line, Script, names_in

aten = torch.ops.aten
#: Keras's calls, with a letter for each operand, for an `alpha`, and after "=" for the result.
_KERAS_ADAM = (
    (aten._foreach_mul_.Scalar, "m b"),
    (aten._foreach_add_.List, "m g B"),
    (aten._foreach_mul_.Scalar, "v c"),
    (aten._foreach_mul.List, "g g = s"),
    (aten._foreach_add_.List, "v s C"),
    (aten._foreach_mul.Tensor, "m r = n"),
    (aten._foreach_sqrt.default, "v = q"),
    (aten._foreach_add.Scalar, "q e = d"),
    (aten._foreach_div.List, "n d = u"),
    (aten._foreach_add_.List, "w u A"),
)
#: After so many steps the kernel corrects no bias, which Keras has done in the rate.
_FOR_EVER = torch.tensor(1e30)


def with_fused_adam(script: Script) -> Script:
    lines, uses, size = list[Line](), script.uses(), len(_KERAS_ADAM)
    for line in script.lines:
        lines.append(line)
        if len(lines) >= size and (fused := _fused(lines[-size:], script, uses)):
            lines[-size:] = [fused]
    return replace(script, lines=lines)


def update(*operands: Any) -> None:
    """Take the lists of the weights, gradients and two moments, the rate, the betas and epsilon."""
    *lists, rate, beta1, beta2, eps = operands
    steps, others = [_FOR_EVER] * len(lists[0]), {"amsgrad": False, "maximize": False}
    torch._fused_adam_(
        *lists,
        [],
        steps,
        lr=rate.item(),
        beta1=beta1,
        beta2=beta2,
        weight_decay=0.0,
        eps=eps,
        **others,
    )


def update_each(*operands: Any) -> None:
    """Do the same for each model of a stack."""
    *lists, rates, beta1, beta2, eps = operands
    models = (zip(*(stacked.unbind() for stacked in each), strict=True) for each in lists)
    for *own, rate in zip(*models, rates.unbind(), strict=True):
        update(*own, rate, beta1, beta2, eps)


def _fused(lines: list[Line], script: Script, uses: Counter[str]) -> Line | None:
    found: dict[str, Any] = {}
    for line, (function, letters) in zip(lines, _KERAS_ADAM, strict=True):
        parts = [*line.operands, *line.options.values(), *[line.target] * ("=" in letters)]
        names = letters.replace("=", "").split()
        if line.function is not function or len(parts) != len(names):
            return None
        if any(
            found.setdefault(name, part) != part for name, part in zip(names, parts, strict=True)
        ):
            return None
    value = {letter: script.values[found[letter]] for letter in "bBcCAr"}
    is_adam = (value["B"], value["C"], value["A"]) == (1 - value["b"], 1 - value["c"], -1)
    is_hidden = all(uses[name] == 1 for name in names_in([found[letter] for letter in "snqdu"]))
    columns = zip(*([script.values[name] for name in found[each]] for each in "wgmv"), strict=True)
    if not (is_adam and is_hidden and value["r"].ndim == 0 and all(map(_are_flat, columns))):
        return None
    writes = frozenset().union(*(line.writes for line in lines))
    return Line(update, [found[letter] for letter in "wgmvrbce"], {}, "_", writes)


def _are_flat(tensors: tuple[Any, ...]) -> bool:
    """The kernel goes through the memory of all of them in step."""
    return all(
        (t.dtype, t.shape, t.device.type) == (torch.float32, tensors[0].shape, "cpu")
        and t.is_contiguous()
        for t in tensors
    )
