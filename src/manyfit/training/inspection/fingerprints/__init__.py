"""Digests of a user's objects, which are the same in every process for what means the same.

The modules:

    walk           `Fingerprinter`: follows an object to all that it refers to
    code           bytecode, without its place in a file
    reading        the parts of an object that code reads
    uses           variables whose values do not shape a model, such as a log's path
    steering       whether a callback acts on the training or only watches
    keras_objects  layers, models and optimizers, without the names that Keras counts up
    libraries      tensors, tables, data sets, and what leads out of the program
    arrays         checksums, in threads
"""

from manyfit.training.inspection.fingerprints.arrays import Checksums
from manyfit.training.inspection.fingerprints.walk import Fingerprinter

__all__ = ["Checksums", "Fingerprinter"]
