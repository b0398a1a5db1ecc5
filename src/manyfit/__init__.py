"""Train many Keras models at once, on one copy of the data."""

import importlib
from typing import TYPE_CHECKING, Any

from manyfit.devices.defaults import set_defaults as _set_defaults

if TYPE_CHECKING:
    from manyfit.data import load, share
    from manyfit.decoding import images, tfrecords
    from manyfit.pool import Pool, WorkerDied
    from manyfit.runs import Results, Trial, open_run
    from manyfit.search import grid, log_uniform, register_joblib, sample, uniform
    from manyfit.search.population import ESGD, PBT, Population, evolve
    from manyfit.search.studies import optimize
    from manyfit.search.tuners import tune
    from manyfit.training.pruning.asha import ASHA
    from manyfit.training.run.fit import fit
    from manyfit.training.spec.errors import SkipTrial
    from manyfit.workers.context import current

__all__ = [
    "ASHA",
    "ESGD",
    "PBT",
    "Pool",
    "Population",
    "Results",
    "SkipTrial",
    "Trial",
    "WorkerDied",
    "current",
    "evolve",
    "fit",
    "grid",
    "images",
    "load",
    "log_uniform",
    "open_run",
    "optimize",
    "register_joblib",
    "sample",
    "share",
    "tfrecords",
    "tune",
    "uniform",
]

# Loaded on first use, since every worker imports this package too.
_HOMES = {
    "ASHA": "training.pruning.asha",
    "ESGD": "search.population",
    "PBT": "search.population",
    "Pool": "pool",
    "Population": "search.population",
    "Results": "runs",
    "SkipTrial": "training.spec.errors",
    "Trial": "runs",
    "WorkerDied": "pool",
    "current": "workers.context",
    "evolve": "search.population",
    "fit": "training.run.fit",
    "grid": "search",
    "images": "decoding",
    "load": "data",
    "log_uniform": "search",
    "open_run": "runs",
    "optimize": "search.studies",
    "register_joblib": "search",
    "sample": "search",
    "share": "data",
    "tfrecords": "decoding",
    "tune": "search.tuners",
    "uniform": "search",
}

_set_defaults()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("manyfit")
    if name not in _HOMES:
        raise AttributeError(f"module 'manyfit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"manyfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
