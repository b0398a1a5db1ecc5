"""The ways to train a trial. Each gives the model that stock Keras gives.

base             the protocols: `Engine`, and what it needs of a trial and of the worker
selection        gives each trial to the first engine that can train it
callbacks        a trial's callbacks, which see one training however often it pauses
stock            the stock engine: `Model.fit` itself
compiled         the compiled engine: many steps to a call, on programs that trials share
  support          what rules that engine out
  self_check       compares it with the stock engine, on a Keras that is newer than the tests
  compiled_trial   one trial's epoch, in parts
  frozen           the pass that computes a model's frozen part once
  group_size       the size of the group that a trial asks for
  group_loop       a group's way through an epoch's batches, one by one or stacked
  benchmark        measures whether stacking is faster
  runner           one trial's way through those batches
  batch_hooks      the callbacks between batches, and how many steps may pass without them
  steps            one trial's steps, traced for each form of batch or else Keras's own
  stacked_steps    the steps of several trials as one program
  recall           spares a model the tracing that an equal one has been through
  listings         takes the sizes and the constants out of a traced step
  programs         the compiled programs of this process
  undoing          takes back the steps that a group has tried
  agreement        tells whether two ways of taking a step agree
  tracing          what `steps` needs of a backend; `jax`, `tensorflow` and `torch` provide it,
                   and keep what rewrites a traced step in their `passes`
"""
