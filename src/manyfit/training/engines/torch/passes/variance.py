"""Batch normalization's variance in two vectorized passes, where PyTorch makes one that is not."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from manyfit.training.engines.torch.script import Line, Script

#: Below so many elements, the further calls take longer than they save.
_FEWEST = 4096


def with_fast_variances(script: Script) -> Script:
    def fast(line: Line) -> Line:
        if line.function is not torch.ops.aten.var.correction or len(line.operands) != 2:
            return line
        tensor, result = (script.values[str(name)] for name in (line.operands[0], line.target))
        options = {key: script.values[str(name)] for key, name in line.options.items()}
        is_plain = tensor.dtype == torch.float32 and result.is_contiguous()
        if is_plain and tensor.numel() >= _FEWEST and options == {"correction": 0, "keepdim": True}:
            return Line(variance, line.operands, {}, line.target)
        return line

    return replace(script, lines=[*map(fast, script.lines)])


def variance(tensor: Any, axes: list[int]) -> Any:
    deviations = tensor - tensor.mean(axes, keepdim=True)
    return deviations.mul_(deviations).mean(axes, keepdim=True).contiguous()
