"""The worker's side of `fit`. Importing this package imports no framework.

serving           takes a worker into a run; `gang_member` for one model on several hosts
  file_sync         moves a trial's files between hosts
trainer           obeys the coordinator's commands
control           stops, prunes, checkpoints and ends the trials that an engine trains
  checkpoints       when a trial sends a snapshot
  meter             what a trial takes of its GPUs
trial_setup       builds a `LiveTrial` from the coordinator's order
  building, model_checks, callback_setup   its model, and its callbacks
  own_globals, shared_state, observer      its globals; the data it must not change; what it reads
  scripts                                  a builder that decides how its model is trained
  turn_taking                              whether its callbacks allow for a group
live_trial        one trial in a worker
  scorer            its metrics and its score
  snapshots         its state, with `callback_states` and `side_state`
identity          proves that two trials train alike, so that one can take over the other's epochs
finishing         ends a trial, with `after` and `saving`
member_handlers   carries out a population's commands; `probing` studies a builder
inference         `Results.evaluate` and `predict`, for one model
  shared_compiling  on JAX, equal models do that with one program
"""
