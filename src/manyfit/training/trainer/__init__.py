"""The worker's side of `fit`.

serving      where a worker enters a run; `enlisting` does it for one of a gang
importing    Keras, without what it imports just in case
trainer      obeys the coordinator
checkpoints  when a snapshot is sent unasked
clock        where the time goes
meter        what a trial takes of its GPUs, and its speed
resident     one trial, from building its model to saving it
returned     checks of what its builder returns
after        its `after`, and which weights that scores
observer     the files that it reads, and the data that it gets
own_globals  its own values of the globals in the user's modules
ambient      the global state that each trial has to itself
spread       one model on several GPUs
feeding      from the data arguments to one of:
  feed         which rows make which batch
  stream       a pipeline's batches, for Keras
relay        the trial's callbacks
judge        the trial's metrics and score
state        a model's variables, as values; `callback_states` has those of its callbacks
untracked    state that is none of its variables
side_state   what callbacks change beside those
structure    the variables that a `train_step` of the user's makes
saving       the model as a file
member       a population's errands; `probing` learns what a parameter changes
applying     evaluating or predicting with a saved model
compat       what differs between backends and versions of Keras
"""
