"""Finds how the replicas' parts of a tensor make the tensor that one device would have.

The model is called on one device with two small sets of rows, A and B, and with AA, BB, AB and BA.
From A to AA, a mean stays, a sum doubles, and a tensor with rows gets each twice. The other calls
show whether the rows act on each other. They all have one shape, so the device runs the same
kernels for each, and rounding cannot be mistaken for such an influence.
"""

from __future__ import annotations

import enum
import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.training.distribute.draws import Draws
from manyfit.training.distribute.effects import Effect, Leaf, normalizes_batch
from manyfit.training.distribute.probe import LayerFilter, Probe, Sample
from manyfit.training.spec import hardware_errors

#: The calls that are checked. Weights and variables that start at zero can hide a fault at first.
CHECKED_CALLS = (0, 1, 10)
#: A tensor without a rule is checked again in each step in which it is larger than this.
NEGLIGIBLE = 1e-5
#: A smaller norm is taken for the rounding of float32.
_ZERO = 1e-6
#: A and B have at most so many rows each, so that a check is cheap.
_MOST_ROWS = 8
#: After so many checks that leave a needed rule unknown, the tensor is refused.
_MOST_FRUITLESS_CHECKS = 20
#: An estimate adds up so many pairs of calls, to average their noise out.
_NOISY_CALLS = 8
#: A tensor is called again so often to see whether it is noisy, since two draws may be equal.
_REPEATED_CALLS = 3
#: An estimate takes a tensor for a sum if it grows by more, halfway from a mean's 1 to a sum's 2.
_SUM_GROWTH = 1.5
#: How far rounding may move a tensor with rows between two calls of one shape, relative to it.
_ROW_ROUNDING = 1e-4
#: Between shapes only a gross difference counts, as from a division by the number of rows.
_GROSS_DIFFERENCE = 0.1


class Rule(enum.IntEnum):
    """How the replicas' parts of one tensor are joined."""

    #: The tensor has been zero so far, which fits any rule.
    UNKNOWN = 0
    #: The tensor does not depend on the rows.
    SAME = 1
    MEAN = 2
    SUM = 3
    ROWS = 4
    #: No rule gives what one device would.
    NONE = 5


class Rules:
    """The rules for one place where a step calls a model, as far as they are known."""

    def __init__(self) -> None:
        self._rules: dict[Leaf, Rule] = {}
        #: The effect of each leaf that a check has seen.
        self.effects: dict[Leaf, Effect] = {}
        #: Why the last check could not tell, if that is why a rule is `NONE`.
        self.obstacle: str | None = None
        self._fruitless = 0

    def __getitem__(self, leaf: Leaf) -> Rule:
        return self._rules.get(leaf, Rule.UNKNOWN)

    def reject(self, leaf: Leaf) -> None:
        self._rules[leaf] = Rule.NONE

    def update(self, probe: Probe, needed: Collection[Leaf]) -> None:
        """Check a batch. `needed` are the leaves without rows that are not negligible in it."""
        self.obstacle = None
        try:
            self._check(probe, needed, min(_MOST_ROWS, max(2, probe.share)))
        except Exception:
            try:  # The model may need a certain number of rows.
                self._check(probe, needed, probe.share)
            except Exception as error:
                if hardware_errors.may_be_out_of_memory(f"{type(error).__name__}: {error}"):
                    raise
                self._give_up(needed, f"an eager call on a few rows raised {error!r}")
        if self._unknown(needed):
            self._fruitless += 1
            if self._fruitless >= _MOST_FRUITLESS_CHECKS:
                self._give_up(needed, "it is zero or absent in calls on a few rows")

    def _check(self, probe: Probe, needed: Collection[Leaf], size: int) -> None:
        """Compare calls on pairs of `size` rows, until each needed leaf has a rule."""
        size = min(size, probe.rows // 2)
        last = probe.rows - 2 * size
        for start in [*range(0, last, 2 * size), last]:
            first, second = slice(start, start + size), slice(start + size, start + 2 * size)
            self._adopt(_find(probe, first, second, self.effects))
            for rows in (first, second):  # A leaf may be zero only since layers were frozen.
                if unknown := self._unknown(needed):
                    self._adopt(_estimate(probe, rows, unknown, _mixes_rows_at_random))
            if not self._unknown(needed):
                return

    def _adopt(self, found: Mapping[Leaf, Rule]) -> None:
        for leaf, rule in found.items():
            if rule is not Rule.UNKNOWN and self[leaf] is not Rule.NONE:
                self._rules[leaf] = rule

    def _unknown(self, leaves: Iterable[Leaf]) -> list[Leaf]:
        return [leaf for leaf in leaves if self[leaf] is Rule.UNKNOWN]

    def _give_up(self, needed: Iterable[Leaf], reason: str) -> None:
        for leaf in self._unknown(needed):
            self.reject(leaf)
            self.obstacle = f"may be a sum or a mean over the rows, and {reason}"


def _find(probe: Probe, a: slice, b: slice, effects: dict[Leaf, Effect]) -> dict[Leaf, Rule]:
    """Return the rule of each leaf, as the rows `a` and `b` show it.

    A layer that mixes rows only to keep statistics is treated as batch normalization.
    """
    rules = _compare(probe, a, b, _differs_by_gpu, effects)
    keeps_state = [leaf for leaf in rules if effects[leaf].owner is not None]
    broken = [leaf for leaf in rules if rules[leaf] is Rule.NONE and leaf not in keeps_state]
    if not (broken and keeps_state):
        return rules
    owners = {id(effects[leaf].owner) for leaf in keeps_state}
    again = _compare(probe, a, b, lambda each: _differs_by_gpu(each) or id(each) in owners, effects)
    if all(again.get(leaf, Rule.NONE) is Rule.NONE for leaf in broken):
        return rules
    return rules | {leaf: Rule.SAME for leaf in keeps_state if rules[leaf] is not Rule.SUM} | again


def _compare(
    probe: Probe, a: slice, b: slice, frozen: LayerFilter, effects: dict[Leaf, Effect]
) -> dict[Leaf, Rule]:
    """Return the rules that six calls show: on A, B, AA, BB, AB and BA."""
    draws = probe.new_draws()
    calls = [probe.call([a], draws, frozen, is_followed=True)]  # As one replica follows another.
    calls += [probe.call(parts, draws, frozen) for parts in ([b], [a, a], [b, b], [a, b], [b, a])]
    leaves = [leaf for leaf in calls[0] if all(leaf in call for call in calls)]
    effects.update({leaf: calls[0][leaf].effect.bare() for leaf in leaves})
    rules = {leaf: _rule([call[leaf] for call in calls], *probe.tolerances) for leaf in leaves}
    broken = [leaf for leaf in leaves if rules[leaf] is Rule.NONE]
    if broken and draws.are_repeated:
        broken = _noisy(probe, a, draws, frozen, calls[0], broken)
    return rules | (_estimate(probe, a, broken, frozen) if broken else {})


def _rule(samples: Sequence[Sample], tight: float, loose: float) -> Rule:
    """Return the rule that fits one leaf's tensors of those six calls."""
    a, b, aa, bb, ab, ba = arrays = [sample.array for sample in samples]
    if len({array.shape for array in arrays}) > 1:
        return Rule.ROWS if _are_rows(a, b, aa, bb, ab) else Rule.NONE
    floor, size = _ZERO + 4 * samples[0].error, _norm(aa) + _norm(bb)
    if _norm(ab + ba - aa - bb) > tight * size + floor:
        return Rule.NONE
    is_mean, is_sum = (
        _norm(aa - times * a) + _norm(bb - times * b) <= loose * size + floor for times in (1, 2)
    )
    if is_mean and is_sum:
        return Rule.UNKNOWN
    if is_mean:
        return Rule.SAME if _norm(a - b) <= _ZERO * size + samples[0].error else Rule.MEAN
    return Rule.SUM if is_sum else Rule.NONE


def _are_rows(*arrays: NDArray[Any]) -> bool:
    a, b, aa, bb, ab = arrays
    if not (_is_doubled(a, aa) and _is_doubled(b, bb) and a.shape[1:] == b.shape[1:]):
        return False
    apart = np.concatenate([aa[: len(a)], bb[len(b) :]])
    if ab.shape != apart.shape or _norm(ab - apart) > _ROW_ROUNDING * _norm(apart) + _ZERO:
        return False
    pairs = zip(aa, [*a, *a], strict=True)
    off = sum(_norm(row - alone) > _GROSS_DIFFERENCE * _norm(alone) + _ZERO for row, alone in pairs)
    return off < max(1, len(a))


def _noisy(
    probe: Probe,
    rows: slice,
    draws: Draws,
    frozen: LayerFilter,
    first: Mapping[Leaf, Sample],
    leaves: list[Leaf],
) -> list[Leaf]:
    """List the leaves that depend on draws which are not repeated, such as those of NumPy."""
    noisy, always_draws = set(), True
    for _ in range(_REPEATED_CALLS):
        before = _global_generators()
        again = probe.call([rows], draws, frozen)
        always_draws &= _global_generators() != before
        for leaf in leaves:
            old, new = first[leaf].array, again.get(leaf, first[leaf]).array
            if old.shape != new.shape or _norm(old - new) > _ZERO * _norm(old):
                noisy.add(leaf)
    return [leaf for leaf in leaves if always_draws or leaf in noisy]


def _estimate(
    probe: Probe, rows: slice, leaves: Sequence[Leaf], frozen: LayerFilter
) -> dict[Leaf, Rule]:
    """Choose the nearest rule, where noise or rounding allows no exact comparison."""
    rules, sizes = {}, {leaf: np.zeros(2) for leaf in leaves}
    for _ in range(_NOISY_CALLS):
        draws = probe.new_draws()
        single, double = (probe.call([rows] * times, draws, frozen) for times in (1, 2))
        for leaf in sizes.keys() & single.keys() & double.keys():
            a, aa = single[leaf].array, double[leaf].array
            if a.shape == aa.shape:
                sizes[leaf] += _norm(a), _norm(aa)
            else:
                rules[leaf] = Rule.ROWS if _is_doubled(a, aa) else Rule.NONE
        if not any(size.any() for size in sizes.values()):
            break
    for leaf, (single_size, double_size) in sizes.items():
        if single_size > _NOISY_CALLS * _ZERO:
            is_sum = double_size > _SUM_GROWTH * single_size
            rules.setdefault(leaf, Rule.SUM if is_sum else Rule.MEAN)
    return dict.fromkeys(leaves, Rule.UNKNOWN) | rules


def _differs_by_gpu(layer: Any) -> bool:
    return normalizes_batch(layer) or _mixes_rows_at_random(layer)


def _mixes_rows_at_random(layer: Any) -> bool:
    """Tell whether a layer is one of Keras's augmentations, which may pair rows, as `MixUp`."""
    return type(layer).__module__.startswith("keras") and "preprocessing" in type(layer).__module__


def _is_doubled(single: NDArray[Any], double: NDArray[Any]) -> bool:
    return single.ndim > 0 and double.shape == (2 * len(single), *single.shape[1:])


def _norm(array: NDArray[Any]) -> float:
    return float(np.linalg.norm(np.ravel(array)))


def _global_generators() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]
