"""Plans the trials for models and parameters. A parameter goes to each function that names it."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyfit.runs import names
from manyfit.training.spec import limits
from manyfit.training.spec.options import options_at
from manyfit.training.spec.trial import Recipe, Serialized, TrialSpec

_KEYWORDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_ALREADY_BUILT = "The model is built already: pass its function, as `build` and not `build()`. "


@dataclass(frozen=True)
class PlannedTrial:
    """A trial as the caller knows it."""

    spec: TrialSpec
    params: dict[str, Any]
    #: The builder or the compiled model, as it was given.
    model: Any
    model_name: str
    #: The name that the trial has in common with its point's other repeats and folds.
    point: str


def is_model(value: Any) -> bool:
    """Tell whether a value is a Keras model. Whoever has one has imported Keras already."""
    modules = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return any(module and isinstance(value, module.Model) for module in modules)


def named_models(models: Any) -> list[tuple[str, Any]]:
    """Check the `models` of `fit`, and return each with its name."""
    if isinstance(models, Mapping):
        given = [(str(name), model) for name, model in models.items()]
    else:
        many = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
        given = [(_name_of(model), model) for model in many]
    if not given:
        raise ValueError("There is nothing to train. Pass at least one builder or compiled model.")
    for name, model in given:
        if not callable(model):
            raise TypeError(
                "`fit` takes a function that returns a compiled model, a compiled model, or a "
                f"list or dict of those, but got a {type(model).__name__}."
            )
        if is_model(model) and not is_compiled(model):
            raise ValueError(f"Model {name!r} is not compiled. Call its `compile(...)` first.")
    return given


def weights_so_far(model: Any, *, trainable: bool = False) -> list[Any]:
    """List a model's weights, also where Keras 2 refuses to for an unbuilt `Sequential`."""
    with contextlib.suppress(ValueError):
        return list(model.trainable_weights if trainable else model.weights)
    layers = [layer for layer in model._flatten_layers() if layer.trainable or not trainable]
    weights = [weight for layer in layers for weight in layer._trainable_weights]
    if not trainable:
        weights += [weight for layer in layers for weight in layer._non_trainable_weights]
    return weights


def is_compiled(model: Any) -> bool:
    return bool(getattr(model, "compiled", False) or getattr(model, "_is_compiled", False))


def points_of(params: Iterable[Mapping[str, Any]] | None) -> list[dict[str, Any]]:
    """Check the `params` of `fit`, and return a dict for each point."""
    if params is None:
        return [{}]
    points = [params] if isinstance(params, str) or not isinstance(params, Iterable) else params
    points = list(itertools.islice(points, limits.MOST_TRIALS + 1))
    if isinstance(params, Mapping) or not all(isinstance(point, Mapping) for point in points):
        raise TypeError(
            "`params` must be a list of dicts, one for each trial. For every combination of "
            "several values, pass `params=manyfit.grid(units=[64, 128], lr=[0.01, 0.1])`."
        )
    if not points:
        raise ValueError("`params` is empty, so there is nothing to train. Give it a dict or more.")
    limits.check_count(len(points), "`params`")
    limits.check_points(points)
    return [dict(point) for point in points]


class Planner:
    """Plans every model at each point that it is given, `repeats` times on each of the `folds`.

    Args:
        arguments: The arguments of `fit` that go into each `Recipe`.
        options: The arguments of `fit` that a parameter may set, with their values.
        names_model: Whether a trial's name begins with that of its model.
    """

    def __init__(
        self,
        models: Sequence[tuple[str, Any]],
        repeats: int,
        folds: int | None,
        *,
        arguments: Mapping[str, Any],
        options: Mapping[str, Any],
        names_model: bool,
        serialize: Callable[[Any], Serialized],
    ) -> None:
        self._models, self._repeats, self._folds = models, repeats, folds
        self._options, self._names_model, self._pack = options, names_model, serialize
        hooks = {
            role: _Signature(f"`{role}`", value, options, leading=int(role == "after"))
            for role, value in arguments.items()
            if callable(value)
        }
        self._signatures = [
            hooks
            if is_model(model)
            else {**hooks, "model": _Signature(f"The builder `{name}`", model, options)}
            for name, model in models
        ]
        self._recipes = [serialize(Recipe(model, arguments)) for _, model in models]
        #: For each title that is taken, the highest number that has been put after it.
        self._titles: dict[str, int] = {}

    def plan(self, points: Sequence[dict[str, Any]]) -> list[PlannedTrial]:
        signatures = [each for by_role in self._signatures for each in by_role.values()]
        has_builder = any("model" in by_role for by_role in self._signatures)
        for name in dict.fromkeys(name for point in points for name in point):
            _check_is_taken(name, signatures, self._options, has_builder)
        packed = [self._pack(point) for point in points]
        values = {id(value): value for point in points for value in point.values()}
        texts = {key: names.brief(value) for key, value in values.items()}
        return [
            trial
            for m in range(len(self._models))
            for point, params in zip(points, packed, strict=True)
            for trial in self._trials_at(m, point, params, texts)
        ]

    def _trials_at(
        self, m: int, point: dict[str, Any], params: Serialized, texts: Mapping[int, str]
    ) -> Iterator[PlannedTrial]:
        """Yield the trials of model `m` at a point. `texts` has each value in words, by its id."""
        name, model = self._models[m]
        parts = [name] if self._names_model or not point else []
        parts += [f"{key}={texts[id(value)]}" for key, value in point.items()]
        title = self._distinct(",".join(parts))
        options = options_at(point, self._options)
        seed = options.pop("seed")
        folds = range(self._folds) if self._folds else [None]
        has_fold = bool(self._folds)
        for repeat, fold in itertools.product(range(self._repeats), folds):
            label = f"{title},repeat={repeat}" if self._repeats > 1 else title
            spec = TrialSpec(
                name=f"{label},fold={fold}" if has_fold else label,
                repeat=repeat,
                seed=_seed_of(seed, repeat),
                order_seed=seed,
                recipe=self._recipes[m],
                params=params,
                takes={
                    role: each.takes(point, has_fold) for role, each in self._signatures[m].items()
                },
                options=options,
                is_in_place=is_model(model),
                fold=fold,
            )
            yield PlannedTrial(spec, dict(point), model, name, title)

    def _distinct(self, title: str) -> str:
        """Return the title, with `#2`, `#3` and so on after it if it is taken."""
        free = title
        while free in self._titles:
            self._titles[title] += 1
            free = f"{title}#{self._titles[title]}"
        self._titles[free] = 1
        return free


class _Signature:
    """The parameters that a user's function takes. `**kwargs` takes all but `fit`'s own."""

    def __init__(
        self, label: str, function: Callable[..., Any], reserved: Iterable[str], leading: int = 0
    ) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        named = [p for p in parameters[leading:] if p.kind in _KEYWORDS]
        self.names = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._label, self._reserved = label, set(reserved)

    def accepts(self, name: str) -> bool:
        return name in self.names or (self._takes_any and name not in self._reserved)

    def takes(self, point: Mapping[str, Any], has_fold: bool) -> tuple[str, ...]:
        offered = [*point, *["fold"] * (has_fold and "fold" in self.names and "fold" not in point)]
        if missing := [name for name in self._required if name not in offered]:
            raise TypeError(
                f"{self._label} needs `{missing[0]}`, which {dict(point) or '`params`'} does not "
                f"give. Add it, as in `params=manyfit.grid({missing[0]}=[...])`, or give it a "
                "default."
            )
        return tuple(filter(self.accepts, offered))


def arguments_for(
    label: str, function: Callable[..., Any], params: Mapping[str, Any], fold: int | None
) -> dict[str, Any]:
    """Return the keyword arguments that a trial with these parameters gives to a function."""
    names = _Signature(label, function, reserved=()).takes(params, has_fold=fold is not None)
    return {name: {"fold": fold, **params}[name] for name in names}


def _check_is_taken(
    name: str, signatures: Sequence[_Signature], options: Iterable[str], has_builder: bool
) -> None:
    if name in options or any(signature.accepts(name) for signature in signatures):
        return
    known = list(dict.fromkeys(name for signature in signatures for name in signature.names))
    guess = difflib.get_close_matches(str(name), [*known, *options], n=1)
    raise TypeError(
        f"Nobody takes the parameter {name!r}. "
        + (f"Did you mean {guess[0]!r}? " if guess else "")
        + ("" if has_builder else _ALREADY_BUILT)
        + f"Your functions name: {', '.join(known) or 'nothing'}. "
        f"A parameter can also set these arguments of `fit`: {', '.join(options)}."
    )


def _seed_of(seed: int, repeat: int) -> int:
    """Return the seed of a repeat.

    With `seed + repeat`, the runs with seeds 0 and 1 would share all but one repeat.
    """
    if repeat == 0:
        return seed
    return int(np.random.SeedSequence([seed, repeat]).generate_state(1)[0] >> 1)


def _name_of(model: Any) -> str:
    if is_model(model):
        return str(model.name)
    function = getattr(model, "func", model)  # Inside a `functools.partial`.
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
