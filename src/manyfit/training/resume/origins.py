"""What a trial's result depends on, apart from its parameters and its number of epochs."""

from __future__ import annotations

import importlib.metadata
import itertools
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from manyfit.runs.names import describe
from manyfit.serialization.inheritance import keras_backend
from manyfit.training.inspection.fingerprints import Checksums, Fingerprinter
from manyfit.training.inspection.fingerprints.arrays import digest, sampled_file_digest
from manyfit.training.inspection.fingerprints.steering import partition_callbacks
from manyfit.training.pruning.registry import settings_of
from manyfit.training.spec import nest
from manyfit.training.spec.arguments import Arguments
from manyfit.training.spec.folds import Folds
from manyfit.training.spec.inputs import DATA_ARGUMENTS
from manyfit.training.spec.plan import PlannedTrial, is_model, named_models

#: Facts, by their labels in errors. One about code is a digest, then `name=digest` for variables.
#: They are saved with the trials, so their labels and forms are part of the run format.
Origin = dict[str, str]

_ACCEPT = "MANYFIT_ACCEPT_CHANGES"
_PYTHON, _KERAS = "Python's version", "Keras's version"
_AFTER = "`after`"
_CODE = "code "
_WATCHERS = "the `callbacks` that seem only to watch"
#: A change in these is often harmless, so it is a warning.
_DOUBTS = (
    *("the weights of", "the folders named in", "the contents of", "the conditions for raising in"),
    *(_WATCHERS, _PYTHON, _KERAS),
)
#: A fact has digests of so many variables and files at most, since each trial's record holds it.
_NAMED_VARIABLES, _NAMED_FILES = 24, 8

#: For each fact that a run in this process has changed itself, what it was before. A builder may
#: count its calls, a data set shuffle itself, and a compiled model is trained in place.
_earlier_facts: dict[str, set[str]] = {}


class Origins:
    """The origins of one call's trials. The arrays are read in the background, until `close`."""

    def __init__(
        self, given: Arguments, arrays: Mapping[str, Any], monitor: str, kind_of_run: str
    ) -> None:
        self._given, self._checksums = given, Checksums()
        started: dict[int, Callable[[], str]] = {}
        for leaf in nest.leaves(dict(arrays)):
            if isinstance(leaf, np.ndarray) and id(leaf) not in started:
                started[id(leaf)] = self._checksums.start(leaf)
        self._arrays, self._started = arrays, started
        self._models = _labelled(given.models)
        #: The absolute paths that the code holds.
        self.named_paths: set[str] = set()
        #: How the callbacks that seem only to watch differ from those of stored trials, in words.
        self.changes_to_watchers: list[str] = []
        self._facts = {**self._of_objects(), **_of_settings(given, monitor, kind_of_run)}
        self._own = {id(m): _of_model(label, m, self.named_paths) for label, m in self._models}
        self._data: Origin | None = None
        self._warned: set[str] = set()
        #: Facts that are recorded as they were before this process changed them.
        self._adopted: dict[str, str] = {}

    def close(self) -> None:
        self._checksums.close()
        if self._given.processes == 0 or len(self._arrays) < len(DATA_ARGUMENTS):
            _note_changes(self._facts, self._of_objects())
        for _, model in self._models if self._given.processes == 0 else ():
            self.note_change_of(model)

    def note_change_of(self, model: Any) -> None:
        """Note that this process has changed a model, so that a later call here still resumes."""
        label = next(label for label, each in self._models if each is model)
        _note_changes(self._own[id(model)], _of_model(label, model, set()))

    def name_of(self, planned: PlannedTrial) -> str:
        """Return the name of the trial's model, with a number if another model has the same."""
        labels = [label for label, model in self._models if model is planned.model]
        return planned.model_name if planned.model_name in labels else labels[0]

    def of(self, planned: PlannedTrial) -> Origin:
        """Return the trial's origin. This waits for the arrays' checksums."""
        if self._data is None:
            self._data = {f"`{name}`": self._of_arrays(v) for name, v in self._arrays.items()}
        options = {
            f"`{name}`": _text_of(value)
            for name, value in self._given.options.items()
            if name != "epochs" and name not in planned.params
        }
        facts = {**self._data, **self._own[id(planned.model)], **options, **self._facts}
        return {label: self._adopted.get(fact, fact) for label, fact in facts.items()}

    def agrees(self, planned: PlannedTrial, stored: Origin) -> bool:
        """Return whether a `stored` origin differs from the trial's in nothing that is certain."""
        changes = self._changes(self.of(planned), stored)
        return all(label.startswith(_DOUBTS) for label, _ in changes)

    def check(self, planned: PlannedTrial, stored: Origin, directory: Path) -> None:
        """Refuse a trial that does not belong beside one of the `stored` origin."""
        now = self.of(planned)
        changes = list(self._changes(now, stored))
        # Another Python makes other bytecode of the same source, and another Keras other configs.
        is_upgraded = any(now[version] != stored.get(version) for version in (_PYTHON, _KERAS))
        certain = [
            text
            for label, text in changes
            if not (label.startswith(_DOUBTS) or (is_upgraded and now[label].startswith(_CODE)))
        ]
        self.changes_to_watchers += [text for label, text in changes if label == _WATCHERS]
        self.refuse(certain, directory)
        if doubts := [text for _, text in changes if text not in certain]:
            self._warn(doubts, directory)

    def refuse(self, changes: Sequence[str], directory: Path) -> None:
        """Raise for these changes, if there are any, unless the user has accepted them."""
        if changes and os.environ.get(_ACCEPT) != "1":
            raise ValueError(
                f"{directory} holds trials that were trained otherwise: "
                f"{'; '.join(dict.fromkeys(changes))}. Their results would not compare with new "
                "ones, so the call was refused. Undo the change, or pass another `directory`. If "
                f"the change does not affect training, set the environment variable {_ACCEPT}=1."
            )
        if changes:
            self._warn(changes, directory)

    def check_begins_alike(self, planned: PlannedTrial) -> None:
        """Refuse to begin a trial beside earlier ones if its model has been trained since."""
        if is_model(planned.model) and self._adopted.keys() & self._own[id(planned.model)].values():
            raise ValueError(
                f"Model {planned.model_name!r} has been trained in place since this run began, so "
                f"trial {planned.spec.name} would start ahead of the others. Build and compile the "
                "model anew, or pass another `directory` to train it further."
            )

    def _changes(self, now: Origin, stored: Origin) -> Iterator[tuple[str, str]]:
        for label, fact in now.items():
            if (before := stored.get(label, fact)) in _earlier_facts.get(fact, ()):
                self._adopted[fact] = before
            elif before != fact:
                yield label, _describe_change(label, before, fact)

    def _warn(self, changes: Sequence[str], directory: Path) -> None:
        text = f"The run in {directory} goes on from what it holds, although {'; '.join(changes)}."
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _of_arrays(self, value: Any) -> str:
        def of_leaf(leaf: Any) -> str:
            return self._started[id(leaf)]() if id(leaf) in self._started else repr(leaf)

        if value is None:
            return "None"
        shapes = (f"{a.dtype}{list(a.shape)}" for a in nest.leaves(value) if id(a) in self._started)
        checksum = Fingerprinter().of(nest.map_leaves(of_leaf, value))
        return f"data {' and '.join(shapes) or value} #{digest(checksum)}"

    def _of_objects(self) -> Origin:
        given = self._given
        facts: Origin = {}
        for name in DATA_ARGUMENTS:
            if name not in self._arrays:
                value = getattr(given, name)
                facts |= _of_code(
                    f"`{name}`",
                    value,
                    self.named_paths,
                    reads=True,
                    is_data_set=not callable(value),
                )
        steering, watching = partition_callbacks(given.callbacks)
        trained_in_place = [model for _, model in self._models if is_model(model)]
        for label, value in (
            ("`callbacks`", steering),
            (_WATCHERS, watching),
            (_AFTER, given.after),
        ):
            facts |= _of_code(label, value, self.named_paths, known=_with_parts(trained_in_place))
        return facts


def of_training(origin: Origin) -> Origin:
    """Return what a checkpoint depends on: `after` may change until it has given a result."""
    return {label: fact for label, fact in origin.items() if label != _AFTER}


def _labelled(models: Any) -> list[tuple[str, Any]]:
    """Return each model with a label that lasts from call to call.

    Keras calls the next model `sequential_1`, which a notebook's cell gets when it is run again.
    """
    seen: Counter[str] = Counter()
    labelled = []
    for name, model in named_models(models):
        stem, _, number = name.rpartition("_")
        is_counted = stem in ("sequential", "functional", "model") and number.isdigit()
        name = stem if is_counted and is_model(model) and name == model.name else name
        seen[name] += 1
        labelled.append((name if seen[name] == 1 else f"{name}#{seen[name]}", model))
    return labelled


def _of_model(name: str, model: Any, paths: set[str]) -> Origin:
    if not is_model(model):
        return _of_code(f"the builder `{name}`", model, paths)
    # Unless a script sets a seed, it draws other first weights each time.
    walk = Fingerprinter(weights_apart=True)
    return {
        f"the model `{name}`": _CODE + walk.of(model),
        f"the weights of `{name}`": _CODE + digest(walk.weights),
    }


def _of_code(
    label: str, value: Any, paths: set[str], *, reads: bool = False, **options: Any
) -> Origin:
    """Return the facts about some of the user's code, and add its absolute paths to `paths`.

    With `reads`, the contents of the files that the code names count too.
    """
    walk = Fingerprinter(**options)
    facts = {label: _fact_of(digest(walk.of(value)), walk.variables)}
    if guards := walk.guards:
        facts[f"the conditions for raising in {label}"] = _fact_of(digest(guards), guards)
    if walk.folders:
        facts[f"the folders named in {label}"] = _CODE + digest(sorted(walk.folders))
    paths.update(filter(os.path.isabs, walk.texts))
    named = (text for text in walk.texts if reads and os.path.isfile(text))
    for path in itertools.islice(named, _NAMED_FILES):
        name = os.path.basename(path)
        facts[f"the contents of {name}, named in {label},"] = _CODE + sampled_file_digest(path)
    return facts


def _fact_of(whole: str, variables: Mapping[str, str]) -> str:
    named = list(variables.items())[-_NAMED_VARIABLES:]
    return " ".join([_CODE + whole, *(f"{name}={digest(value)[:4]}" for name, value in named)])


def _of_settings(given: Arguments, monitor: str, kind_of_run: str) -> Origin:
    keras = sys.modules.get("keras")
    mixed_precision = getattr(keras, "mixed_precision", None)
    return {
        "`monitor`": monitor,
        "`mode`": given.mode,
        "`restore_best_weights`": str(bool(given.restore_best_weights)),
        "`folds`": _of_folds(given.folds),
        "`pruner`": describe(settings_of(given.pruner)),
        "the kind of run": kind_of_run,
        "Keras's backend": keras_backend(),
        "Keras's dtype policy": _policy_of(mixed_precision) if mixed_precision else "float32",
        _PYTHON: "{}.{}".format(*sys.version_info),
        _KERAS: next(
            (found.version for found in importlib.metadata.distributions(name="keras")), ""
        ),
    }


def _of_folds(folds: Folds | None) -> str:
    if folds is None:
        return "None"
    parts = folds.splits, folds.splitter, folds.groups
    is_dealt = all(part is None for part in parts)
    return str(folds.count) if is_dealt else f"{folds.count} splits #{Fingerprinter().of(parts)}"


def _policy_of(mixed_precision: Any) -> str:
    # Keras 3's public getter would fix the policy at today's `floatx`.
    if state := sys.modules.get("keras.src.backend.common.global_state"):
        policy = state.get_global_attribute("dtype_policy")
        return str(policy.name if policy else sys.modules["keras"].backend.floatx())
    return str(mixed_precision.global_policy().name)


def _with_parts(models: list[Any]) -> list[Any] | None:
    return [part for model in models for part in model._flatten_layers()] or None


def _text_of(option: Any) -> str:
    return describe(dict(sorted(option.items(), key=str)) if isinstance(option, dict) else option)


def _note_changes(before: Origin, after: Origin) -> None:
    for label, fact in after.items():
        if before.get(label, fact) != fact:
            _earlier_facts.setdefault(fact, set()).update(
                {before[label], *_earlier_facts.get(before[label], ())}
            )


def _describe_change(label: str, before: str, now: str) -> str:
    if before.startswith(_CODE) or now.startswith(_CODE):
        old, new = (dict(w.split("=") for w in fact.split() if "=" in w) for fact in (before, now))
        names = [f"`{name}`" for name in new if old.get(name, new[name]) != new[name]]
        verb = "have" if label.startswith(_DOUBTS) else "has"
        return f"{label} {verb} changed" + (f" (through {', '.join(names)})" if names else "")
    before, now = (fact.removeprefix("data ").partition(" #")[0] for fact in (before, now))
    if before == now and label == "`folds`":
        return "`folds` or `groups` has changed, to other rows"
    if before == now:
        return f"the data in {label} has changed, to other values of the same shape"
    subject = f"the data in {label}" if label.strip("`") in DATA_ARGUMENTS else label
    return f"{subject} has changed from {before} to {now}"
