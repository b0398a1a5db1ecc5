"""What the batches replace in Keras."""

from manyfit.system.patching import Patch

RESET_OF_THE_EPOCH_ITERATOR = Patch(
    "keras.src.trainers.epoch_iterator:EpochIterator.reset",
    "`Model.fit` calls it just before it trains, which is when a rebuilt trial skips its epochs.",
    requires=("keras3",),
)
