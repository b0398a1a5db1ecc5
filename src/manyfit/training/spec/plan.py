"""Plans the trials for models and parameters. A parameter goes to each function that names it."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyfit.runs import names
from manyfit.runs.carrying import Carried
from manyfit.runs.trial import OnePoint, Trial, looks_like_a_grid
from manyfit.training.spec import limits, nest
from manyfit.training.spec.kinds import is_a
from manyfit.training.spec.options import options_at
from manyfit.training.spec.trial import Recipe, Serialized, TrialSpec

_KEYWORDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_ALREADY_BUILT = "The model is built already: pass its function, as `build` and not `build()`. "
#: By the name under which a builder takes another tuner's trial.
_FOR_OTHER_TUNERS = {
    "hp": "For a search of KerasTuner's, make the tuner as usual, and call "
    "`manyfit.tune(tuner, x, y)` in place of `tuner.search(x, y)`.",
    "trial": "If that is Optuna's, move its `suggest_` calls into the `params` of "
    "`manyfit.optimize`, and have the builder take their values.",
}
_FOR_OTHER_TUNERS["hps"] = _FOR_OTHER_TUNERS["hyperparameters"] = _FOR_OTHER_TUNERS["hp"]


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
        if is_a(model, "keras_tuner", "HyperModel", "BaseTuner"):
            raise TypeError(f"`fit` takes no {type(model).__name__}. {_FOR_OTHER_TUNERS['hp']}")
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


def points_of(params: Any) -> list[dict[str, Any]]:
    """Check the `params` of `fit`, and return a dict for each point."""
    if params is None:
        return [{}]
    if isinstance(params, Mapping) and looks_like_a_grid(params) and type(params) is not OnePoint:
        raise TypeError(
            "`params` is a dict of lists. For every combination of their values, pass "
            "`manyfit.grid(**params)`. For one point whose values are lists, pass `[params]`."
        )
    is_one = isinstance(params, str | Mapping) or not isinstance(params, Iterable)
    points = list(itertools.islice([params] if is_one else params, limits.MOST_TRIALS + 1))
    if not all(isinstance(point, Mapping) for point in points):
        raise TypeError(
            "`params` must be a dict or a list of dicts, one for each point. For every combination "
            "of several values, pass `params=manyfit.grid(units=[64, 128], lr=[0.01, 0.1])`."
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
        has_hosts: Whether a worker may be on another host.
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
        has_hosts: bool = False,
    ) -> None:
        self._models, self._repeats, self._folds = models, repeats, folds
        self._options, self._names_model, self._pack = options, names_model, serialize
        self._has_hosts = has_hosts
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
        values = {id(value): value for point in points for value in point.values()}
        carried = _with_their_files(values) if self._has_hosts else values
        packed = [self._pack({k: carried[id(v)] for k, v in point.items()}) for point in points]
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
            advice = _FOR_OTHER_TUNERS.get(name := missing[0]) or (
                f"Add it, as in `params=manyfit.grid({name}=[...])`, or give it a default."
            )
            given = names.brief(dict(point)) if point else "`params`"
            raise TypeError(f"{self._label} needs `{name}`, which {given} does not give. {advice}")
        return tuple(filter(self.accepts, offered))


def arguments_for(
    label: str, function: Callable[..., Any], params: Mapping[str, Any], fold: int | None
) -> dict[str, Any]:
    """Return the keyword arguments that a trial with these parameters gives to a function."""
    names = _Signature(label, function, reserved=()).takes(params, has_fold=fold is not None)
    return {name: {"fold": fold, **params}[name] for name in names}


def trials_in(value: Any) -> list[Trial]:
    """Return the trials that a parameter is or holds."""
    leaves = [] if names.is_large(value) else nest.leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, Trial)]


def _with_their_files(values: Mapping[int, Any]) -> dict[int, Any]:
    """Return parameters' values in which each `Trial` takes its model along."""
    carry = functools.cache(Carried)

    def of_leaf(leaf: Any) -> Any:
        return carry(leaf) if isinstance(leaf, Trial) else leaf

    return {n: nest.map_leaves(of_leaf, v) if trials_in(v) else v for n, v in values.items()}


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
        + "".join(f"{_FOR_OTHER_TUNERS[each]} " for each in known if each in _FOR_OTHER_TUNERS)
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
