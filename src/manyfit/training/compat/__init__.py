"""What manyfit knows of Keras's insides, in versions 2 and 3 and on each backend.

keras_api      imports Keras, and hides what differs between its versions and backends
global_state   the generators and settings that each trial has to itself
kernel_settings  among those, PyTorch's switches for TF32 and cuDNN
model_state    the one way to copy a model's state, and to put it back
reading        copies variables to the host, many at once
metrics        resets and reads the metrics, with few operations on the device
frozen_weights the values of frozen weights, which a process holds once for all its trials
structure      the variables and optimizers that a `train_step` of the user's makes
untracked      state that Keras counts among no model's variables
"""
