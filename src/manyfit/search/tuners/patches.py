"""The functions that a KerasTuner search replaces. This module must import no framework."""

from manyfit.system.patching import Patch

FIT = Patch("keras:Model.fit", "Take over the call in which the `fit` of a `HyperModel` ends.")
_GRID = "keras_tuner.src.tuners.gridsearch:GridSearchOracle"
_WHY = "A trial may lack a hyperparameter that another has declared meanwhile."
COMPARE = Patch(f"{_GRID}._compare", _WHY)
NEXT_COMBINATION = Patch(f"{_GRID}._get_next_combination", _WHY)
