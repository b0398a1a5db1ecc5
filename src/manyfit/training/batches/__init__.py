"""The batches that an engine trains on, behind the one protocol `Batches`.

base           the protocols
from_data      divides a trial's data, and chooses the `Batches` for each part
arrays         batches that manyfit gathers from arrays; `array_adapter` hands them to Keras
gpu_feed       gets those batches to a GPU
stream         batches that a `pipeline` makes once for all trials
dataset        a data set of the trial's own, of which Keras makes the batches
fast_forward   takes a rebuilt trial's data set to where it was
"""
