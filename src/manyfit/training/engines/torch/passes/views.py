"""Takes one view in place of a chain of them, such as the dozen around each `einsum`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from manyfit.training.engines.torch.script import Line, Script, renamed

aten = torch.ops.aten
_VIEWS = {
    *(aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.unsqueeze.default),
    *(aten.squeeze.dim, aten.squeeze.dims, aten.permute.default, aten.transpose.int),
    aten.t.default,
}


def with_short_views(script: Script) -> Script:
    """Every tensor that is still used lies in memory as before, so no bit changes."""
    if any(torch.Tag.inplace_view in getattr(line.function, "tags", ()) for line in script.lines):
        return script  # A tensor no longer has the shape with which it was made.
    #: For each view, the tensors that it has come from, the earliest first.
    sources: dict[str, list[str]] = {}
    names: dict[str, str] = {}
    lines = []
    for line in script.lines:
        line = line.renamed(names)
        if line.function in _VIEWS:
            source, target = str(line.operands[0]), str(line.target)
            chain, view = [*sources.get(source, ()), source], script.values[target]
            # Where elements overlap, as in windows of a series, strides do not tell their order.
            chain = [n for n in chain if aten.is_non_overlapping_and_dense(script.values[n])]
            if same := next((n for n in chain if _lie_alike(script.values[n], view)), None):
                names[target] = same
                continue
            sources[target] = chain
            if first := next((n for n in chain if _gives(script.values[n], view)), None):
                line = Line(aten.view.default, [first, script.constant([*view.shape])], {}, target)
        lines.append(line)
    return replace(script, lines=lines, results=renamed(script.results, names)).pruned()


def _gives(tensor: Any, view: Any) -> bool:
    """Tell whether a view is only the tensor in another shape."""
    is_flat = tensor.is_contiguous() and view.is_contiguous() and tensor.numel() == view.numel()
    return is_flat and _lie_alike(tensor.detach().view(view.shape), view)


def _lie_alike(one: Any, other: Any) -> bool:
    return bool(one.shape == other.shape and one.stride() == other.stride())
