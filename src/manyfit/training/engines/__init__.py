"""The ways to train a resident trial. All give the model that stock Keras gives.

choice      which engine trains a trial, and why
stock       `Model.fit` itself; `batches` feeds it arrays, and `replay` a resumed data set
compiled    manyfit's loop: traced steps, many to a call, on programs that trials share
groups      trials that go through an epoch together: the fused engine
laps        their way through the batches, in turn or stacked
company     how large a group a trial would like
tuning      what is settled by measurement; `rehearsal` measures
steps       one trial's traced steps, and the programs of this process
supply      the batches for those, on the device
tracing     what `steps` needs of a backend; `jax`, `tensorflow` and `torch` provide it
"""

from manyfit.training.engines.choice import Engine
from manyfit.training.engines.groups import advance

__all__ = ["Engine", "advance"]
