"""What is replaced in TensorFlow and Keras, so that they read the caller's arrays in place."""

from manyfit.system.patching import Patch

FROM_TENSOR_SLICES = Patch(
    "tensorflow:data.Dataset.from_tensor_slices",
    "It would copy each array into a tensor.",
    requires=("tensorflow",),
)
FROM_TENSORS = Patch(
    "tensorflow:data.Dataset.from_tensors",
    "It would copy each array into a tensor.",
    requires=("tensorflow",),
)
ARRAY_ADAPTER = Patch(
    "keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter.get_tf_dataset",
    "It would cast each array, and then copy it into a tensor.",
    requires=("keras3",),
)
VALIDATION_SPLIT = Patch(
    "keras.src.trainers.data_adapters.array_slicing:train_validation_split",
    "It would cast a whole array to `floatx`, which the adapter can do a batch at a time.",
    requires=("keras3",),
)
#: From Keras 2.13 on, and in `tf_keras`, the same class is in `src.engine.data_adapter`.
KERAS_2_ARRAY_ADAPTER = Patch(
    "keras.engine.data_adapter:TensorLikeDataAdapter.__init__",
    "It would copy each array into a tensor.",
    requires=("keras2",),
)
