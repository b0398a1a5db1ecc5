"""Turns what a task needs into bytes and shared memory, and back.

payload          `serialize` and `Payload`, the interface
failure          `Failure`, an exception on its way back from a worker
refusals         `CannotTravel`, the error that names the variable at fault
pickler          chooses the reducer for each object, among:
  arrays           NumPy's arrays, as handles to shared memory or by value
  functions        by name or by value
  classes          by name or by value
  definitions      code and modules
  exceptions       exceptions, without their constructors
  tensors          tensors, variables and strategies of the three frameworks
  keras_objects    layers, models and optimizers, attribute by attribute
reducing         what the pickler offers those reducers
module_origin    tells libraries, the user's modules and scripts apart
reach            finds the values in the user's modules that a task can read
module_state     brings those values up to date in the worker
registered       modules that exist only in the caller's `sys.modules`
script_globals   `globals()` in a function that came by value
initializer      the globals that a pool's initializer has bound
overlap          undoes a call's writes to the arrays that its chunk shares
notices          the warning or error for a value that did not arrive
import_hooks     runs code after or around an import
inheritance/     the settings that a fork would have inherited
zero_copy/       has TensorFlow read the caller's arrays in place
"""

from manyfit.serialization.failure import Failure
from manyfit.serialization.overlap import SharedArrays
from manyfit.serialization.payload import (
    Payload,
    one_submission,
    serialize,
    serialize_model_without_weights,
    serialize_to_keep,
)
from manyfit.serialization.refusals import CannotTravel

__all__ = [
    "CannotTravel",
    "Failure",
    "Payload",
    "SharedArrays",
    "one_submission",
    "serialize",
    "serialize_model_without_weights",
    "serialize_to_keep",
]
