"""Runs the trials of a KerasTuner search. Importing this package imports no framework.

interface    `manyfit.tune`, and what it refuses
oracle       asks the tuner's oracle for trials, and tells it their outcomes
  grids        mends what `GridSearch` lacks to run in parallel and to resume
project      the files of the tuner's project, and the `Results` of all its trials
hypermodels  builds a trial's model in a worker
  own_fit      runs the `fit` of a `HyperModel`
"""

from manyfit.search.tuners.interface import tune

__all__ = ["tune"]
