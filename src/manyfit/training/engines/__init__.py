"""The ways to train a trial. Each gives the model that stock Keras gives.

base             the protocols: `Engine`, and what it needs of a trial and of the worker
selection        gives each trial to the first engine that can train it
callbacks        a trial's callbacks, which see one training however often it pauses
stock            the stock engine: `Model.fit` itself
compiled         the compiled engine: many steps to a call, on programs that trials share
  support          what rules that engine out
  self_check       compares it with the stock engine, on a Keras that is newer than the tests
  compiled_trial   one trial's epoch, in parts
  group_size       the size of the group that a trial asks for
  group_loop       a group's way through an epoch's batches, one by one or stacked
  benchmark        measures whether stacking is faster
  steps            one trial's traced steps, and the programs of this process
  tracing          what `steps` needs of a backend; `jax`, `tensorflow` and `torch` provide it,
                   and keep what rewrites a traced step in their `passes`
"""
