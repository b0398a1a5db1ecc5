"""`Results.predict_out_of_fold` and `Results.ensemble`, which pool several models' outputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from manyfit.runs import Results, Trial
from manyfit.runs.averaging import average_of
from manyfit.runs.judging import Judge, Truth
from manyfit.runs.ranking import can_rank, has_diverged
from manyfit.training.run import greedy, inference
from manyfit.training.run.inference import Options
from manyfit.training.spec import inputs, nest

#: The trials that join an ensemble together: a point's folds, or one trial.
Candidate = Sequence[Trial]


def predict_out_of_fold(results: Results, x: Any, given: Mapping[str, Any]) -> list[Any]:
    points = [
        [t for t in point.trials if t.status != "failed" and not has_diverged(t.metrics)]
        for point in results.summary()
    ]
    data = inference.checked(results, x)
    means = [mean for mean, _ in _out_of_fold(points, data, Options.of(given))]
    like = next(mean for mean in means if mean is not None)
    unknown = functools.partial(np.full_like, fill_value=np.nan)
    return [nest.map_leaves(unknown, like) if mean is None else mean for mean in means]


def ensemble(results: Results, x: Any, y: Any, given: Mapping[str, Any]) -> Any:
    options, trials = Options.of(given), [t for t in results._ranked() if t.model_path]
    if not trials:
        raise ValueError(f"None of the {len(results)} trials has both a rank and a saved model.")
    _check_columns(trials)
    if x is None and y is None:
        if removed := sum(can_rank(trial) for trial in results) - len(trials):
            text = f"{removed} of the trials are left out, since `keep_best` removed their models."
            warnings.warn(text, RuntimeWarning, stacklevel=3)
        return _model_of(dict.fromkeys(trials, 1 / len(trials)), None, options)

    data = inference.checked(trials, x, y)
    if any(trial.fold is not None for trial in trials):
        candidates = _whole_points(results)
        with contextlib.closing(_out_of_fold(candidates, data, options, with_truth=True)) as means:
            outputs, truth = _collected((m if is_whole else None for m, is_whole in means), data)
        rows = _validated_by_all(candidates)
    else:
        candidates = [[trial] for trial in trials]
        answers = inference.outcomes(trials, "predict", data, options, with_truth=True)
        with contextlib.closing(answers):
            outputs, truth = _collected(answers, data)
        rows = slice(outputs.rows)  # With `steps`, these are not all.
    score = _scorer(results, trials[0].load_model(**options.for_loading), truth, rows)
    shares = greedy.choose(outputs, score)
    weights = {t: share / len(candidates[n]) for n, share in shares.items() for t in candidates[n]}
    return _model_of(weights, data.arrays.get("x"), options)


def _out_of_fold(
    points: Sequence[Candidate], data: inputs.Data, options: Options, *, with_truth: bool = False
) -> Generator[tuple[Any, bool], None, None]:
    """Yield each point's out-of-fold outputs or None, and whether all its models took part."""
    if options.steps is not None:
        raise ValueError("Out-of-fold predictions cover all validation rows. Leave out `steps`.")
    trials = [trial for point in points for trial in point]
    if any(trial.model_path and "validation_rows" not in trial._attached for trial in trials):
        raise ValueError(
            "These trials do not tell which rows of `x` they validated on. That needs arrays, and "
            "`folds` or `validation_split`. Use `predict` for other data, or `ensemble()` for "
            "a mean."
        )
    answers = inference.outcomes(trials, "out_of_fold", data, options, with_truth=with_truth)
    with contextlib.closing(answers):
        for point in points:
            pairs = zip(point, itertools.islice(answers, len(point)), strict=True)
            parts = {trial: outputs for trial, outputs in pairs if outputs is not None}
            yield _row_means(parts, data) if parts else None, len(parts) == len(point)
        next(answers, None)  # It tells of failures at its end.


def _row_means(parts: Mapping[Trial, Any], data: inputs.Data) -> Any:
    first = next(iter(parts))
    length = first._details.rows_of_x or len(nest.leaves(data.arrays["x"])[0])
    rows = [np.unique(trial.validation_rows) for trial in parts]
    counts = np.bincount(np.concatenate(rows), minlength=length)

    def mean(*outputs: Any) -> Any:
        dtype = "float64" if outputs[0].dtype == "float64" else "float32"
        total = np.zeros((length, *outputs[0].shape[1:]), dtype)
        for own, output in zip(rows, outputs, strict=True):
            total[own] += output
        with np.errstate(invalid="ignore"):
            total /= counts.reshape(-1, *[1] * (total.ndim - 1))
        return total

    return nest.with_leaves(parts[first], map(mean, *map(nest.leaves, parts.values())))


def _whole_points(results: Results) -> list[Candidate]:
    """Return the points that have a model for each fold, best first."""
    points = [point.trials for point in results.summary()]
    size = max(map(len, points))
    whole = [p for p in points if sum(can_rank(t) and bool(t.model_path) for t in p) == size]
    if not whole:
        raise ValueError(
            f"No point has a ranked model for each of its {size} trials. Let `keep_best` keep at "
            "least so many, or call `ensemble()` for the mean of those that there are."
        )
    return list(whole)


def _validated_by_all(points: Sequence[Candidate]) -> Any:
    covered = (np.concatenate([trial.validation_rows for trial in point]) for point in points)
    if not len(rows := functools.reduce(np.intersect1d, map(np.unique, covered))):
        raise ValueError("The points have validated on different rows, so they cannot be compared.")
    return rows


def _collected(answers: Iterable[Any], data: inputs.Data) -> tuple[greedy.Outputs, Truth]:
    """Return the outputs of the candidates that have any, and the truth of the best of them."""
    outputs, first, y = greedy.Outputs(), None, data.arrays.get("y")
    for number, answer in enumerate(answers):
        if answer is not None:
            predicted, own = answer
            first = first or own
            if y is None:
                _check_targets(own.y, first.y)
            outputs.add(number, predicted)
    if first is None:
        raise ValueError("No point has predictions from all its models. See the warning for why.")
    return outputs, first if y is None else first._replace(y=y)


def _check_targets(own: Any, first: Any) -> None:
    if own is None:
        raise ValueError(
            "Choosing an ensemble needs the targets. Pass `y` as arrays beside `x`, or as `x` a "
            "`tf.data.Dataset`, `PyDataset`, `DataLoader` or generator that gives both. For the "
            "plain mean, pass neither."
        )
    pairs = zip(nest.leaves(own), nest.leaves(first), strict=True)
    if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
        raise ValueError("`x` has given two models different rows. Pass one that does not shuffle.")


def _check_columns(trials: Sequence[Trial]) -> None:
    if len({trial._attached.get("columns") for trial in trials}) > 1:
        raise ValueError(
            "These models were trained on different columns, so one input cannot serve them all. "
            "Choose the columns inside each model, or average what `predict` returns."
        )


def _scorer(results: Results, best: Any, truth: Truth, rows: Any) -> Callable[[Any], greedy.Score]:
    """Return a function that scores outputs by the run's `monitor`, and a tie by the loss."""
    if getattr(best, "loss", None) is None:
        raise ValueError("The models were compiled with no loss to choose by. Call `ensemble()`.")
    name, sign = results._monitor.removeprefix("val_"), -1 if results._mode == "max" else 1
    truth, judge = nest.map_leaves(lambda leaf: np.asarray(leaf[rows]), truth), None

    def score(outputs: Any) -> greedy.Score:
        nonlocal judge
        outputs = nest.map_leaves(lambda leaf: leaf[rows], outputs)
        judge = judge or Judge(best, outputs, truth)
        logs = judge.logs_of(outputs)
        loss = float(logs["loss"])
        value = sign * float(logs[name]) if name in logs else loss
        return (value, loss) if math.isfinite(value + loss) else (math.inf, math.inf)

    return score


def _model_of(weights: Mapping[Trial, float], x: Any, options: Options) -> Any:
    members = [trial.load_model(compile=False, **options.for_loading) for trial in weights]
    compiled = members[0]
    with contextlib.suppress(ValueError):  # The members need no loss or metric of the user's.
        compiled = next(iter(weights)).load_model(**options.for_loading)
    try:
        return average_of(members, list(weights.values()), compiled, x)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            "These models cannot be joined. They need a `call`, the same inputs, and outputs of "
            f"the same shapes. {error}"
        ) from None
