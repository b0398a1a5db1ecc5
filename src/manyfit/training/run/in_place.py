"""Compiled models that the user passed, which end up trained as after their own `fit`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from manyfit.runs import Results
from manyfit.training.spec.plan import PlannedTrial, is_model, weights_so_far


def check_are_independent(models: Sequence[tuple[str, Any]]) -> None:
    """Each trial trains its own copy, so a shared weight would end with several values."""
    owners: dict[int, tuple[str, Any]] = {}
    for name, model in models:
        for weight in weights_so_far(model, trainable=True) if is_model(model) else ():
            first_name, first = owners.setdefault(id(weight), (name, model))
            if first is not model:
                raise ValueError(
                    f"Models {first_name!r} and {name!r} share the trainable weight "
                    f"{getattr(weight, 'path', weight.name)!r}, so they cannot both be trained in "
                    "place. Freeze the shared layers, or pass builders, such as `lambda: model`: "
                    "each then trains a copy, which `trial.load_model()` returns."
                )


def hand_back(
    plan: Sequence[PlannedTrial], results: Results, hand_backs: Mapping[int, Callable[[Any], None]]
) -> None:
    """A model that ran in several trials gets the state of its best one."""
    places = {trial: place for place, trial in enumerate(results._ranked())}
    done = set()
    for index in sorted(hand_backs, key=lambda i: (places.get(results[i], len(results)), i)):
        model = plan[index].model
        if id(model) not in done:
            done.add(id(model))
            hand_backs[index](model)
