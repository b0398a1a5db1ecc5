"""The batches that an engine trains on, behind the one protocol `Batches`.

base           the protocols
chunks         many batches as one, which is how the compiled engine reads them
from_data      divides a trial's data, and chooses the `Batches` for each part
arrays         batches that manyfit gathers from arrays; `array_adapter` hands them to Keras
gpu_feed       gets those batches to a GPU
stream         batches that a `pipeline` makes once for all trials
dataset        a data set of the trial's own, of which Keras makes the batches
epochs         Keras's way through those two; `stream_chunks` and `dataset_chunks` take it
fast_forward   takes a rebuilt trial's data set to where it was
"""
