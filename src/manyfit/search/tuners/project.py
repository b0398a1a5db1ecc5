"""The files of a tuner's project, and the `Results` of all its trials."""

from __future__ import annotations

import dataclasses
import functools
import json
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from manyfit.runs import Results, Trial, files, open_run
from manyfit.runs.details import Details
from manyfit.runs.ranking import ranked
from manyfit.search.tuners.hypermodels import Builder, Choice, fill
from manyfit.training.run.run import Run


def write_checkpoint(tuner: Any, trial_id: str, executions: Sequence[Trial]) -> None:
    """Put the weights of a trial's best execution where the tuner looks for them."""
    best, *_ = ranked(executions, tuner.oracle.objective.direction) or executions
    assert best.model_path is not None
    with files.writing(Path(tuner._get_checkpoint_fname(trial_id))) as checkpoint:
        if best.model_path.suffix == ".keras":
            with zipfile.ZipFile(best.model_path) as whole, whole.open("model.weights.h5") as file:
                shutil.copyfileobj(file, checkpoint)
        else:
            with best.model_path.open("rb") as file:
                shutil.copyfileobj(file, checkpoint)
    config = json.dumps(best._details.build_config).encode()
    files.write((Path(tuner._get_build_config_fname(trial_id)), config))


def checkpoint_of(tuner: Any, trial_id: str) -> Trial:
    """Return a completed trial as the tuner has it, whoever has trained it."""
    trial, objective = tuner.oracle.trials[trial_id], tuner.oracle.objective
    config = Path(tuner._get_build_config_fname(trial_id))
    return Trial(
        name=trial_id,
        point=trial_id,
        params=dict(trial.hyperparameters.values),
        status="completed",
        seed=0,
        repeat=0,
        directory=config.parent.absolute(),
        metrics={name: float(trial.metrics.get_best_value(name)) for name in trial.metrics.metrics},
        score=float(trial.score),
        model_path=Path(tuner._get_checkpoint_fname(trial_id)).absolute(),
        _details=Details(build_config=json.loads(config.read_text()) if config.exists() else None),
        _monitor=objective.name,
        _mode=objective.direction,
    )


def results_of(tuner: Any, builder: Builder, run: Run, new: Mapping[str, list[Trial]]) -> Results:
    """Return the executions of each of the oracle's trials. `new` has those of this call."""
    oracle, trials = tuner.oracle, list[Trial]()
    stored = _by_trial_id(open_run(run.directory.path)) if len(new) < len(oracle.trials) else {}
    for trial_id in oracle.trials:
        hp = oracle.trials[trial_id].hyperparameters
        own = new.get(trial_id) or _earlier(tuner, builder, trial_id, stored.get(trial_id, []))
        trials += [dataclasses.replace(each, params=dict(hp.values)) for each in own]
    if all(trial.status == "failed" for trial in trials):
        if new:
            run.results()  # It raises the first error.
        raise ValueError(
            f"All the trials in {tuner.project_dir} have failed, and the tuner asks for no more. "
            "To search anew, make the tuner with `overwrite=True`."
        )
    return Results(trials, run.directory.path, oracle.objective.name, oracle.objective.direction)


def _by_trial_id(results: Results) -> dict[str, list[Trial]]:
    """Return the executions of each trial's last try."""
    points: defaultdict[str, list[Trial]] = defaultdict(list)
    for trial in results:
        points[trial.point or ""].append(trial)
    return {point.removeprefix("trial=").partition(",")[0]: each for point, each in points.items()}


def _earlier(tuner: Any, builder: Builder, trial_id: str, stored: list[Trial]) -> list[Trial]:
    trial = tuner.oracle.trials[trial_id]
    if trial.status != "COMPLETED":
        return [each for each in stored if each.status != "completed"]
    scores = [each.score for each in stored if each.score is not None]
    if not scores or abs(sum(scores) / len(scores) - trial.score) > 1e-6 * abs(trial.score):
        # The tuner's own search has trained it, and has kept only the mean and the best weights.
        one = checkpoint_of(tuner, trial_id)
        stored = [dataclasses.replace(one, repeat=n) for n in range(tuner.executions_per_trial)]
    build = functools.partial(builder, Choice(trial_id, trial.hyperparameters.get_config()))
    return [dataclasses.replace(t, _loader=functools.partial(_load, build, t)) for t in stored]


def _load(build: Any, trial: Trial, path: Path, **keras_options: Any) -> Any:
    fill(model := build(), dataclasses.replace(trial, model_path=path))
    return model
