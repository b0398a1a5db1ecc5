"""Runs a data set that makes its own batches once, for all the trials that train at that time.

source --> passes --> store --> server ==loopback==> client --> `Model.fit`, in each worker

hosting           which arguments of `fit` get a pipeline, and in which process it runs
sources           one pass over each kind of data set
  indexed         the kinds whose batches are fetched by number
  dataset_copies  copies of a `PyDataset` as it was before its first epoch
encoding          a batch as bytes
passes            who reads which pass, and what is kept for whom
store             the batches that are kept: in memory, then on disk
server            serves the batches
client            a trial's end
messages          what the server and the client say to each other
"""

from manyfit.training.batches.pipeline.client import BatchReader, DatasetClient
from manyfit.training.batches.pipeline.hosting import pipelines_for
from manyfit.training.batches.pipeline.messages import PassRequest

__all__ = ["BatchReader", "DatasetClient", "PassRequest", "pipelines_for"]
