"""Models whose `call` does more than return rows, for the tests of several GPUs and hosts."""

import types

from kit import backend, classifier


def operations():
    """`keras.ops`, or as much of it as the tests need on Keras 2."""
    import keras

    if hasattr(keras, "ops"):
        return keras.ops
    import tensorflow as tf

    reductions = {name: getattr(tf, f"reduce_{name}") for name in ("sum", "mean", "max")}
    return types.SimpleNamespace(**reductions, relu=tf.nn.relu)


def with_loss(model, extra):
    import keras

    def loss(right, got):
        return keras.losses.sparse_categorical_crossentropy(right, got) + extra()

    model.compile(keras.optimizers.SGD(0.02), loss)
    return model


def beside_a_layer(function, before=()):
    """A classifier whose layer "own" calls `function(layer, x, ops)`. The loss reads `kept`."""
    import keras

    class Own(keras.layers.Layer):
        def __init__(self):
            super().__init__(name="own")
            self.kept, self.seeds = 0.0, keras.random.SeedGenerator(0)
            self.state = self.add_weight((), "zeros", trainable=False, name="state")

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            result = function(self, x, operations())
            return x if result is None else result

    own = Own()
    return with_loss(classifier(*before, own), lambda: own.kept)


def with_every_effect():
    import keras

    ops, shared, rows = operations(), {}, []

    class Busy(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            zeros = {"initializer": "zeros", "trainable": False}
            self.steps = self.add_weight(name="steps", shape=(), **zeros)
            self.average = self.add_weight(name="average", shape=(8,), **zeros)
            self.energy = keras.metrics.Mean(name="energy")

        def compute_output_shape(self, shape):
            return shape

        def call(self, x, training=False):
            self.add_loss(0.1 * ops.sum(x**2))
            self.add_loss(ops.mean(x**2))
            self.add_loss(0.1 * ops.relu(self.steps - 1) * ops.sum(x**4))  # Zero in two steps.
            if backend() != "jax":  # There, Keras itself cannot update a layer's metric.
                self.energy.update_state(ops.sum(x**2))
            self.hidden, self.total, self.unused = x, ops.sum(x), ops.max(x)
            shared["mean"] = ops.mean(x)
            rows.append(2 * x)
            if training:
                self.steps.assign_add(1.0)
                self.average.assign(0.5 * self.average + 0.5 * ops.mean(x, 0))
            return x

    def extra():
        doubled = rows.pop()
        rows.clear()
        return ops.mean(busy.hidden**2 + doubled, 1) + 0.1 * busy.total + shared["mean"] ** 2

    busy = Busy()
    return with_loss(classifier(busy), extra)
