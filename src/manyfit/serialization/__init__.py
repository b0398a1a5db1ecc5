"""Turning what a task needs into bytes and shared memory, and back.

The modules:

    parcel           `pack` and `Payload`: the interface
    pickler          decides how each object travels, and hands it to one of:
      arrays           handles and snapshots
      functions        by name or by value, as `origins` decides; `definitions` has their code
      classes          likewise
      tensors          tensors, variables and strategies of the three frameworks
      keras_objects    layers, models and optimizers, attribute by attribute
      failure          exceptions
    reach            finds the values in the user's modules that a task can read
    module_state     brings those up to date in the worker, which imports the modules afresh
    registered       modules that exist only in the caller's `sys.modules`
    hazards          code that depends on what cannot travel, such as the order of a set
    script_globals   `globals()` in a function that came by value
    initializer      the globals that a pool's initializer bound
    writes           notices a task's writes to the script's globals and classes
    overlap          undoes a call's writes to the arrays that its chunk shares
    refusals         the error for what cannot travel
    notices          the warning or error for what a worker lacks
"""

from manyfit.serialization.failure import Failure
from manyfit.serialization.overlap import SharedArrays
from manyfit.serialization.payload import (
    Payload,
    one_submission,
    pack,
    pack_model_without_weights,
    pack_to_keep,
)
from manyfit.serialization.refusals import CannotTravel

__all__ = [
    "CannotTravel",
    "Failure",
    "Payload",
    "SharedArrays",
    "one_submission",
    "pack",
    "pack_model_without_weights",
    "pack_to_keep",
]
