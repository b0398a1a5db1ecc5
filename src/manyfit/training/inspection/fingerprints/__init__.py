"""Digests of a user's objects, which are the same in every process for what means the same.

Run directories store these digests, so a change to any of them makes old runs look changed.

values         `Fingerprinter`: follows an object to all that it refers to
definitions    functions and classes, with the variables that they use
bytecode       bytecode, without its place in a file
reading        the parts of an object that code reads
uses           variables whose values do not shape a model, such as a log's path
keras_objects  layers, models and optimizers, without the names that Keras counts up
libraries      tensors, tables, data sets, and what leads out of the program
arrays         checksums, in threads
steering       whether a callback acts on the training or only watches
"""

from manyfit.training.inspection.fingerprints.arrays import Checksums
from manyfit.training.inspection.fingerprints.values import Fingerprinter, state_digest

__all__ = ["Checksums", "Fingerprinter", "state_digest"]
