"""Generative models, distillation and metric learning. Most have a `train_step` of their own."""

import keras
import numpy as np
from keras import callbacks, layers, ops, tree

from corpus.made_up import measurements, slices


def _network(inputs, outputs, *between):
    body = [layers.Dense(4, "tanh"), *between, layers.Dense(outputs)]
    return keras.Sequential([keras.Input((inputs,)), *body])


class OwnStep(keras.Model):
    """In each step, every one of `goals` lowers its loss. `logs` says what Keras is told."""

    def goals(self):
        """For each: a function from the batch to a loss, the weights, and their optimizer."""
        return [(self.loss_of, self.trainable_weights, self.optimizer)]

    def logs(self):
        return {metric.name: metric.result() for metric in self.metrics}

    def train_step(self, *arguments):
        return getattr(self, f"_step_on_{keras.backend.backend()}")(*arguments)

    def _step_on_tensorflow(self, batch):
        import tensorflow as tf

        for loss_of, weights, optimizer in self.goals():
            with tf.GradientTape() as tape:
                loss = loss_of(batch)
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return self.logs()

    def _step_on_torch(self, batch):
        import torch

        for loss_of, weights, optimizer in self.goals():
            self.zero_grad()
            loss_of(batch).backward()
            with torch.no_grad():
                optimizer.apply([weight.value.grad for weight in weights], weights)
        return self.logs()

    def _step_on_jax(self, state, batch):
        import jax

        own = [self.trainable_variables, self.non_trainable_variables]
        variables = tree.flatten([*own, self.optimizer.variables, self.metrics_variables])

        def call(function, values, replaced=()):
            with keras.StatelessScope([*zip(variables, values, strict=True), *replaced]) as scope:
                return function(), [scope.get_current_value(each) for each in variables]

        def lower(values, loss_of, weights, optimizer):
            def loss_at(point):
                return call(lambda: loss_of(batch), values, zip(weights, point, strict=True))

            now, _ = call(lambda: [weight.value for weight in weights], values)
            gradients, later = jax.grad(loss_at, has_aux=True)(now)
            return call(lambda: optimizer.apply(gradients, weights), later)[1]

        values = tree.flatten(state)
        for goal in self.goals():
            values = lower(values, *goal)
        return call(self.logs, values)[0], tree.pack_sequence_as(state, values)


class Sampling(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, mean, spread):
        return mean + ops.exp(spread / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)


class Vae(OwnStep):
    def __init__(self):
        super().__init__()
        inputs = keras.Input((6,))
        mean, spread = layers.Dense(2)(inputs), layers.Dense(2)(inputs)
        self.encoder = keras.Model(inputs, [mean, spread, Sampling()(mean, spread)])
        self.decoder = _network(2, 6)
        self.total, self.divergence = keras.metrics.Mean("loss"), keras.metrics.Mean("kl_loss")
        self.built = True

    @property
    def metrics(self):
        return [self.total, self.divergence]

    def loss_of(self, x):
        mean, spread, code = self.encoder(x)
        divergence = ops.mean(ops.square(mean) + ops.exp(spread) - spread - 1) / 2
        loss = ops.mean(ops.square(self.decoder(code) - x)) + divergence
        self.total.update_state(loss)
        self.divergence.update_state(divergence)
        return loss


def vae():
    def build():
        model = Vae()
        model.compile(keras.optimizers.Adam(0.01))
        return model

    return build, {"x": measurements(24)[0], "batch_size": 8}


class Gan(OwnStep):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = _network(2, 6), _network(6, 1)
        self.seeds = keras.random.SeedGenerator(2)
        self.g_mean, self.d_mean = keras.metrics.Mean("generator"), keras.metrics.Mean("critic")
        self.built = True

    @property
    def metrics(self):
        return [self.g_mean, self.d_mean]

    def compile(self, g_optimizer, d_optimizer):
        super().compile()
        self.g_optimizer, self.d_optimizer = g_optimizer, d_optimizer
        if keras.backend.backend() == "jax":  # Its step can change only the model's variables.
            g_optimizer.build(self.generator.trainable_weights)
            d_optimizer.build(self.critic.trainable_weights)
            self.moments = [*g_optimizer.variables, *d_optimizer.variables]

    def goals(self):
        return [
            (self.critic_loss, self.critic.trainable_weights, self.d_optimizer),
            (self.generator_loss, self.generator.trainable_weights, self.g_optimizer),
        ]

    def logs(self):
        return {"g_loss": self.g_mean.result(), "d_loss": self.d_mean.result()}

    def critic_loss(self, real):
        loss = ops.mean(ops.softplus(self._judge_fakes(real)) + ops.softplus(-self.critic(real)))
        self.d_mean.update_state(loss)
        return loss

    def generator_loss(self, real):
        loss = ops.mean(ops.softplus(-self._judge_fakes(real)))
        self.g_mean.update_state(loss)
        return loss

    def _judge_fakes(self, real):
        noise = keras.random.normal((ops.shape(real)[0], 2), seed=self.seeds)
        return self.critic(self.generator(noise))


def gan():
    def build():
        model = Gan()
        model.compile(keras.optimizers.Adam(0.01, 0.5), keras.optimizers.Adam(0.02, 0.5))
        return model

    return build, {"x": slices(measurements(24)[0]).batch(8)}


class Distiller(OwnStep):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = _network(6, 3), _network(6, 3, layers.Dropout(0.2))
        self.teacher.trainable = False

    def call(self, x, training=False):
        return self.student(x, training=training)

    def logs(self):
        return self.get_metrics_result()

    def loss_of(self, batch):
        x, y = batch
        scores = self(x, training=True)
        soft = keras.losses.kl_divergence(ops.softmax(self.teacher(x) / 3), ops.softmax(scores / 3))
        loss = 0.1 * self.compute_loss(x, y, scores) + 0.9 * 3**2 * ops.mean(soft)
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, scores]))
        return loss


def distillation():
    def build():
        model = Distiller()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
        return model

    x, _ = measurements(32)
    y = x[:, :3].argmax(axis=1)
    return build, {"x": x[:24], "y": y[:24], "batch_size": 8, "validation_data": (x[24:], y[24:])}


class Triplets(OwnStep):
    def __init__(self):
        super().__init__()
        self.tower, self.mean = _network(6, 3), keras.metrics.Mean("loss")
        self.built = True

    @property
    def metrics(self):
        return [self.mean]

    def loss_of(self, batch):
        anchor, near, far = (self.tower(each) for each in batch)
        gap = ops.sum(ops.square(anchor - near) - ops.square(anchor - far), axis=1)
        loss = ops.mean(ops.relu(gap + 2))
        self.mean.update_state(loss)
        return loss


def triplets():
    import tensorflow as tf

    def build():
        model = Triplets()
        model.compile(keras.optimizers.SGD(0.1))
        return model

    anchors, others = slices(measurements(20)[0]), slices(measurements(20, 1)[0])
    rows = tf.data.Dataset.zip((anchors, anchors.map(lambda x: x * 0.8), others))
    return build, {"x": rows.batch(8).prefetch(2)}


def _distance(pair):
    return ops.sqrt(ops.sum(ops.square(pair[0] - pair[1]), axis=1, keepdims=True) + 1e-6)


def siamese_pairs():
    def contrastive(margin):
        def loss(same, distance):
            return same * ops.square(distance) + (1 - same) * ops.relu(margin - distance) ** 2

        return loss

    def build():
        tower = keras.Sequential([layers.Dense(4, "tanh"), layers.Dropout(0.1)])
        pair = [keras.Input((6,)), keras.Input((6,))]
        model = keras.Model(pair, layers.Lambda(_distance, (1,))([tower(each) for each in pair]))
        model.compile("rmsprop", contrastive(margin=2))
        return model

    (left, first), (right, second) = measurements(24), measurements(24, 1)
    same = (np.sign(first) == np.sign(second)).astype("float32")
    last = callbacks.ModelCheckpoint("checkpoints/last.weights.h5", save_weights_only=True)
    return build, {"x": [left, right], "y": same, "batch_size": 8, "callbacks": [last]}


class MixUp(OwnStep):
    def __init__(self):
        super().__init__()
        self.network, self.seeds = _network(6, 1), keras.random.SeedGenerator(3)

    def call(self, x):
        return self.network(x)

    def loss_of(self, batch):
        share = keras.random.uniform((), seed=self.seeds)
        x, y = (share * each + (1 - share) * ops.flip(each, axis=0) for each in batch)
        loss = self.compute_loss(x, y, self(x))
        self.metrics[0].update_state(loss)
        return loss


def mixup():
    def build():
        model = MixUp()
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
        return model

    return build, {
        "x": slices(measurements(24)).batch(8, drop_remainder=True),
        "validation_data": slices(measurements(8, 1)).batch(8),
        "callbacks": [callbacks.EarlyStopping(patience=1, restore_best_weights=True)],
    }


PROGRAMS = [vae, gan, distillation, triplets, siamese_pairs, mixup]
