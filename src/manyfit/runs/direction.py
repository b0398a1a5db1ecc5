"""Tells from a metric's name whether higher or lower is better."""

from __future__ import annotations

import re

_HIGHER = {"acc", "accuracy", "auc", "auroc", "dice", "f1", "iou", "precision", "r2", "recall"}
_LOWER = {"crossentropy", "error", "loss", "mae", "mape", "mse", "msle", "rmse"}
_SCIKIT_LEARN_NEGATED = re.compile(
    r"(^|[^a-z0-9])neg_(brier_score|log_loss|max_error|negative_likelihood_ratio"
    r"|mean_(gamma|poisson)_deviance|mean_absolute(_percentage)?_error|median_absolute_error"
    r"|(root_)?mean_squared(_log)?_error)($|[^a-z0-9])"
)
_NEGATIONS = {
    *("neg", "negative", "negated", "negation", "minus", "not", "opposite", "complement"),
    *("inv", "inverse", "inverted", "reciprocal"),
}
_NEGATING_SIGN = re.compile(
    r"(^|[\s_(])(-|\u2212|1[\s_]*[-\u2212/])[\s_(]*[a-z]|(^|_)(1|one)_over_"
)
#: Here "negative" is part of the name of a quantity, and negates nothing.
_TERMS = re.compile(r"(true|false|non|hard)[\W_]neg(ative)?|neg(ative)?[\W_]log[\W_]likelihood")


def mode_by_name(name: str) -> str | None:
    """Return "min" or "max", or None where the name leaves a doubt."""
    if is_negated_scorer(name):
        return "max"
    if is_negated(name):
        return None
    words = _words_in(name)
    if words & _LOWER:  # This comes first, since a "dice_loss" is a loss.
        return "min"
    return "max" if words & _HIGHER else None


def is_negated_scorer(name: str) -> bool:
    """Tell whether this names an error that scikit-learn negates, so that higher is better."""
    return bool(_SCIKIT_LEARN_NEGATED.search(name.lower()))


def is_negated(name: str) -> bool:
    return bool(_words_in(name) & _NEGATIONS or _NEGATING_SIGN.search(name.lower()))


def _words_in(name: str) -> set[str]:
    return set(re.split(r"[^a-z0-9]+", _TERMS.sub("", name.lower())))
