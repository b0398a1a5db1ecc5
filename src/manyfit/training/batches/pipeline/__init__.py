"""Runs a data set that makes its own batches once, for all the trials that train at that time.

source --> passes --> store ==shared memory==> client --> an engine, in each worker
             `------> server <===loopback====>

hosting           which arguments of `fit` get a pipeline, and in which process it runs
sources           one pass over each kind of data set
  indexed         the kinds whose batches are fetched by number
  dataset_copies  copies of a `PyDataset` as it was before its first epoch
encoding          a chunk of batches as bytes
passes            makes each pass as it is read, and makes room for it
claims            who reads which pass, and which passes are kept for whom
store             the chunks that are kept: in memory, then on disk
server            serves the chunks
client            a trial's end
messages          what the server and the client say to each other
"""

from manyfit.training.batches.pipeline.client import BatchReader, DatasetClient
from manyfit.training.batches.pipeline.hosting import pipelines_for
from manyfit.training.batches.pipeline.messages import PassRequest

__all__ = ["BatchReader", "DatasetClient", "PassRequest", "pipelines_for"]
