"""Gives compiled models that the user passed the state that their own `fit` would have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from manyfit.runs import Results
from manyfit.training.resume.origins import Origins
from manyfit.training.run.trial_table import TrialTable
from manyfit.training.spec.plan import is_model, weights_so_far


def check_are_independent(models: Sequence[tuple[str, Any]]) -> None:
    """Refuse models that share a trainable weight, of which each trial would train a copy."""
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


def update_models(table: TrialTable, results: Results, origins: Origins) -> None:
    """Give each model that is trained in place the state of its best trial."""
    updates = {n: record.update_model for n, record in enumerate(table) if record.update_model}
    ranks = {trial: rank for rank, trial in enumerate(results._ranked())}
    done = set()
    for index in sorted(updates, key=lambda n: ranks.get(results[n], len(results))):
        model = table[index].planned.model
        if id(model) not in done:
            done.add(id(model))
            updates[index](model)
            origins.note_change_of(model)
