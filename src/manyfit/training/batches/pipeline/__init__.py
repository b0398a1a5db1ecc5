"""A data set that makes its own batches, run once for all the trials that train at that time.

    data set --> passes --> store --> server ==loopback==> tap --> `Model.fit`, in each worker

hosting   which arguments of `fit` get a pipeline, and in which process it runs
sources   one pass over each kind of data set
  indexed   those whose batches are asked for by number
  copies    a `PyDataset` as it was before its first epoch
batches   a batch as bytes
passes    who reads which pass, and what is kept for whom
store     the batches that are kept: in memory, then on disk
server    hands them out
tap       a trial's end
wire      what those two say to each other
"""

from manyfit.training.batches.pipeline.client import DatasetClient, Reader
from manyfit.training.batches.pipeline.hosting import pipelines_for
from manyfit.training.batches.pipeline.messages import PassRequest

__all__ = ["DatasetClient", "PassRequest", "Reader", "pipelines_for"]
