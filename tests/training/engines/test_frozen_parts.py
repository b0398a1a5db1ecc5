"""A model's frozen part is computed once, and each trial is still the model that Keras trains."""

import functools
import gc
import os
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import kit
import manyfit
from kit import VALIDATION, X, Y, assert_matches, here, stock
from manyfit.data import Segment
from manyfit.runs import checkpoint

pytestmark = pytest.mark.usefixtures("compiles")
essential, further = pytest.mark.every_backend, pytest.mark.oracle

IMAGES = np.random.default_rng(1).random((70, 8, 8, 3), "float32")
TOKENS = np.random.default_rng(2).integers(5, size=(70, 6))
RATES = manyfit.grid(lr=[0.01, 0.03, 0.1])
FOR_EACH_ROW, FOR_EACH_BATCH = "computed once for each row", "of all trials that draw alike"


def frozen(*inside, shape=(6,)):
    backbone = keras.Sequential([keras.Input(shape), *inside], name="backbone")
    backbone.trainable = False
    return backbone


def compiled(model, lr=0.01):
    model.compile(keras.optimizers.SGD(lr, momentum=0.5), kit.LOSS, metrics=["accuracy"])
    return model


def with_head(*body, lr=0.01, shape=(6,)):
    head = [layers.Dropout(0.25), layers.Dense(3, "softmax")]
    return compiled(keras.Sequential([keras.Input(shape), *body, *head]), lr)


def dense(lr=0.01, width=8):
    return with_head(frozen(layers.Dense(width, "tanh"), layers.BatchNormalization()), lr=lr)


def convolving():
    inside = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.MaxPooling2D(3)]
    return frozen(*inside, layers.Flatten(), shape=(8, 8, 3))


def flipping(lr=0.01, seed=None):
    return with_head(layers.RandomFlip(seed=seed), convolving(), lr=lr, shape=(8, 8, 3))


def assert_all_match(results, build, x=X, y=Y, **options):
    for trial in results:
        assert_matches(
            trial, stock(trial, functools.partial(build, **trial.params), x, y, **options)
        )


def checked(build, x=X, callbacks=list, **options):
    """The reason of a trial that has been held to stock Keras."""
    options = {"epochs": 2, "validation_data": (x[:35], Y[:35]), "batch_size": 35} | options
    (trial,) = here(build, x, Y, shuffle=False, callbacks=callbacks(), **options)
    assert_matches(trial, stock(trial, build, x, callbacks=callbacks(), **options))
    return trial.engine_reason


@pytest.fixture
def computed(monkeypatch):
    """The number of rows in each batch that a frozen part of this process has been given."""
    from manyfit.training.engines.frozen.part import FrozenPart

    sizes, compute = [], FrozenPart.compute

    def counting(part, x):
        sizes.append(len(keras.tree.flatten(x)[0]))
        return compute(part, x)

    monkeypatch.setattr(FrozenPart, "compute", counting)
    return sizes


@essential
def test_each_row_is_computed_once_for_all_trials_epochs_and_validations(computed):
    options = {"epochs": 3, "validation_data": VALIDATION, "class_weight": {0: 2.0}}
    results = here(dense, X, Y, params=RATES[:2], shuffle=False, **options)
    assert computed == [32] * (3 + 2)
    assert all(f"a frozen part of 2 layers {FOR_EACH_ROW}" in t.engine_reason for t in results)
    assert_all_match(results, dense, **options)


@essential
def test_trials_that_draw_alike_compute_each_augmented_batch_once(computed):
    options = {"epochs": 2, "validation_data": (IMAGES[:32], Y[:32]), "batch_size": 35}
    results = here(flipping, IMAGES, Y, params=RATES[:2], shuffle=False, **options)
    assert computed == [35, 35, 32, 35, 35]
    assert all(FOR_EACH_BATCH in trial.engine_reason for trial in results)
    assert_all_match(results, flipping, IMAGES, **options)


class Scaled(layers.Layer):
    """Its config does not show its factor."""

    def __init__(self, factor=1.0, **options):
        super().__init__(**options)
        self._scale = lambda x: x * factor

    def call(self, x):
        return self._scale(x)


@essential
def test_backbones_that_differ_in_a_weight_or_a_hidden_constant_share_nothing(computed):
    def build(bias, factor):
        model = with_head(frozen(layers.Dense(8), Scaled(factor)))
        model.layers[0].layers[0].bias.assign(np.eye(8)[0] * bias)
        return model

    points = [{"bias": b, "factor": f} for b, f in [(0, 2.0), (1, 2.0), (0, 3.0)]]
    results = here(build, X[:32], Y[:32], params=points, shuffle=False)
    # On an older Keras, the frozen part ends before the user's layer.
    assert len(computed) == (3 if "of 2 layers" in results[0].engine_reason else 2)
    assert_all_match(results, build, X[:32], Y[:32])


class Changing(keras.callbacks.Callback):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            self.change(self.model)


def thaw(model):
    model.layers[0].trainable = True


def thaw_and_compile(model):
    thaw(model)
    compiled(model).optimizer.build(model.trainable_variables)
    if kit.backend() != "torch":  # There the next step builds the metrics.
        model._symbolic_build(data_batch=(X[:2], Y[:2]))
    model.make_train_function()
    model.make_test_function()


def shift(model):
    kernel = model.layers[0].layers[0].kernel
    kernel.assign(kernel + 0.5)


def use_the_batch(model):
    """Thaws a layer that has no weights to train."""
    model.layers[0].layers[1].trainable = True


def relu(model):
    model.layers[0].layers[0].activation = keras.activations.relu


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(thaw_and_compile, marks=essential),
        *(pytest.param(each, marks=further) for each in (shift, use_the_batch, relu)),
    ],
)
def test_a_callback_may_change_the_backbone(change):
    def build():
        normalization = layers.BatchNormalization(center=False, scale=False)
        return with_head(frozen(layers.Dense(8, "tanh"), normalization))

    checked(build, callbacks=lambda: [Changing(change)], epochs=3)


@further
def test_a_callback_may_replace_the_optimizer_on_pytorch():
    kit.only_on("torch")
    switching = [Changing(lambda model: setattr(model, "optimizer", keras.optimizers.SGD(0.3)))]
    checked(dense, callbacks=lambda: switching, epochs=3)


@further
def test_an_adapted_normalization_may_be_in_the_frozen_part():
    def build():
        normalization = layers.Normalization()
        normalization.adapt(2 * X + 1)
        return with_head(normalization, frozen(layers.Dense(8, "tanh")))

    assert FOR_EACH_ROW in checked(build)


@further
def test_a_first_convolution_that_only_inflates_the_images_is_not_kept():
    def build():
        inside = frozen(layers.Conv2D(16, 1), shape=(8, 8, 3))
        return with_head(inside, layers.Conv2D(2, 8), layers.Flatten(), shape=(8, 8, 3))

    assert "frozen" not in checked(build, IMAGES)


@further
def test_a_thaw_without_compiling_does_nothing_on_tensorflow():
    kit.only_on("tensorflow")
    assert FOR_EACH_ROW in checked(dense, callbacks=lambda: [Changing(thaw)], epochs=3)


@further
def test_a_callback_of_one_member_changes_no_other_members_backbone():
    def thaw_one(model):
        if float(model.optimizer.learning_rate) < 0.02:
            thaw_and_compile(model)

    options = {"epochs": 2, "batch_size": 35, "callbacks": [Changing(thaw_one)]}
    results = here(dense, X, Y, params=RATES[:2], shuffle=False, engine="fused", **options)
    assert_all_match(results, dense, **options)


@further
def test_a_hook_between_batches_may_change_the_backbone():
    class Shifting(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if hasattr(self.model, "jax_state_sync"):
                self.model.jax_state_sync()
            shift(self.model)

    assert "frozen" not in checked(dense, callbacks=lambda: [Shifting()])


class Centered(layers.Layer):
    def call(self, x):
        return x - keras.ops.mean(x, axis=0, keepdims=True)


class Counting(layers.Layer):
    def build(self, shape):
        self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.count.assign_add(1)
        return x + self.count


class Penalized(layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x * x))
        return x


class Noisy(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.generator = keras.random.SeedGenerator()

    def call(self, x):
        return x + keras.random.normal((8,), seed=self.generator)


class Block(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.inner, self.norm = layers.Dense(8, "gelu"), layers.LayerNormalization()

    def build(self, shape):
        self.inner.build(shape)
        self.norm.build(shape)

    def call(self, x):
        halves = keras.ops.reshape(self.inner(self.norm(x)), (-1, 2, 4))
        return x + keras.ops.concatenate([halves[:, 1], halves[:, 0]], axis=-1)


#: What follows a frozen `Dense`, and the layers of the frozen part with another `Dense` after it.
MIDDLES = {
    "dropout": (lambda: layers.Dropout(0.5), 1),
    "mixing": (Centered, 1),
    "state": (Counting, 1),
    "added loss": (Penalized, 1),
    "noise": (Noisy, 1),
    "activity": (lambda: layers.Dense(8, activity_regularizer="l2"), 1),
    "own block": (Block, 3),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=essential if n == "dropout" else further) for n in MIDDLES]
)
def test_the_frozen_part_ends_where_a_row_is_not_enough(name):
    middle, count = MIDDLES[name]
    reason = checked(lambda: with_head(frozen(layers.Dense(8), middle(), layers.Dense(8))))
    assert f"a frozen part of {count} layer" in reason


def part_of(*inside, shape=(6,)):
    """The number of layers in the frozen part of a model with this backbone."""
    from manyfit.training.engines.frozen.division import divide
    from manyfit.training.engines.frozen.recording import record_model

    model = keras.Sequential([keras.Input(shape), frozen(*inside, shape=shape), layers.Dense(1)])
    division = divide(record_model(model, np.ones((2, *shape), "float32"), training=True))
    return len(division.part.layers) if division else 0


@further
def test_what_mixes_rows_is_told_from_what_does_not():
    ops = keras.ops
    mixing = [
        lambda x: x / ops.max(x),
        lambda x: ops.flip(x, axis=0),
        lambda x: x + x[:1],
        lambda x: ops.softmax(x, axis=-2),
        lambda x: ops.matmul(ops.matmul(x, ops.transpose(x)), x),
        lambda x: x + ops.cumsum(x, axis=0),
        lambda x: x / ops.cast(ops.shape(x)[0], "float32"),
        lambda x: ops.reshape(ops.transpose(x), (-1, 4)),
        lambda x: x + np.random.rand(),
    ]
    apart = [
        lambda x: x / 127.5 - 1,
        lambda x: x / ops.max(x, axis=-1, keepdims=True),
        lambda x: x[..., 1:],
        lambda x: ops.reshape(x, (-1, 2, 2)),
    ]
    counts = [part_of(layers.Dense(4), layers.Lambda(function)) for function in mixing + apart]
    assert counts == [1] * len(mixing) + [2] * len(apart)
    assert part_of(layers.Dense(4), layers.Softmax(axis=0)) == 1
    assert part_of(layers.Dense(4), layers.Softmax(axis=None)) == 1
    assert part_of(layers.Dense(4), layers.UnitNormalization(axis=0)) == 1
    assert part_of(layers.Dense(4), layers.Dense(4, activation=mixing[0])) == 1
    assert part_of(layers.Dense(4), layers.GRU(4, dropout=0.5), shape=(3, 6)) == 1
    assert part_of(layers.Dense(4), layers.GRU(4), shape=(3, 6)) == 2


@further
def test_trivial_frozen_parts_are_left_alone():
    assert part_of(layers.Rescaling(2.0), layers.Normalization(mean=1, variance=2)) == 0
    assert part_of(layers.Embedding(5, 64), layers.Flatten()) == 0


def functional():
    """Two inputs and a skip, on a backbone that is called as Keras's guide has it."""
    first, second = keras.Input((6,), name="a"), keras.Input((6,), name="b")
    backbone = frozen(layers.Dense(6, "tanh"), layers.Dropout(0.5))
    both = [backbone(first / 2 - 1, training=False), layers.Dense(4)(second), first]
    hidden = layers.Dropout(0.5)(layers.Concatenate()(both))
    outputs = layers.Dense(3, "softmax", kernel_regularizer="l2")(hidden)
    return compiled(keras.Model({"a": first, "b": second}, outputs))


@further
def test_a_functional_model_with_a_backbone_in_inference_mode():
    x, options = {"b": X[::-1], "a": X}, {"epochs": 2, "batch_size": 35}
    (trial,) = here(functional, x, Y, shuffle=False, **options)
    assert FOR_EACH_ROW in trial.engine_reason
    assert_all_match([trial], functional, x, **options)


def thawed_top():
    backbone = convolving()
    backbone.trainable = True
    backbone.layers[0].trainable = False
    return with_head(backbone, shape=(8, 8, 3))


def without_an_input():
    body = [layers.Rescaling(2.0), frozen(layers.Dense(8, "tanh"))]
    return compiled(keras.Sequential([*body, layers.Dense(3, "softmax")]))


def masking(*, up_to_the_head):
    inside = [layers.Embedding(5, 4, mask_zero=True), layers.Dense(4)]
    pooling = layers.GlobalAveragePooling1D()
    body = [*inside, pooling]
    for layer in body:
        layer.trainable = False
    return with_head(*inside, *[layers.Dense(4)] * up_to_the_head, pooling)


def in_mixed_precision():
    return with_head(frozen(layers.Dense(8, dtype="mixed_float16")))


@further
@pytest.mark.parametrize(
    ("build", "x", "is_shared"),
    [
        (thawed_top, IMAGES, True),
        (without_an_input, X, True),
        (functools.partial(masking, up_to_the_head=False), TOKENS, True),
        (functools.partial(masking, up_to_the_head=True), TOKENS, False),
    ],
    ids=["thawed top", "no input", "mask inside", "mask across"],
)
def test_other_models(build, x, is_shared):
    assert (FOR_EACH_ROW in checked(build, x)) == is_shared


@pytest.mark.soak
@pytest.mark.every_backend
def test_features_in_half_precision():
    (trial,) = here(in_mixed_precision, X, Y, shuffle=False)
    assert FOR_EACH_ROW in trial.engine_reason
    wanted = stock(trial, in_mixed_precision).history.history["loss"]
    assert trial.history["loss"] == pytest.approx(wanted, rel=1e-3)


@further
def test_the_keras_engine_shares_nothing(computed):
    (trial,) = here(dense, X, Y, engine="keras")
    assert not computed
    assert "frozen" not in trial.engine_reason


@pytest.mark.soak
@pytest.mark.every_backend
def test_folds_and_batch_sizes_read_one_table_and_train_as_they_would_alone(computed):
    options = {"folds": 2, "epochs": 2}
    results = here(dense, X, Y, params=manyfit.grid(batch_size=[35, 7]), **options)
    assert len(computed) == 4
    alone = here(dense, X, Y, batch_size=7, **options)
    assert [t.history for t in alone] == [t.history for t in results if t.params["batch_size"] == 7]
    unshared = here(dense, X, Y, batch_size=7, engine="keras", **options)
    for got, wanted in zip(alone, unshared, strict=True):
        kit.assert_same_history(got.history, wanted.history)


@pytest.mark.soak
@pytest.mark.every_backend
def test_members_that_draw_otherwise_are_computed_apart(computed):
    def build(lr, flips):
        return flipping(lr, seed=flips)

    options = {"epochs": 2, "batch_size": 70}
    points = manyfit.grid(flips=[1, 2], lr=[0.01, 0.1])
    results = here(build, IMAGES, Y, params=points, shuffle=False, **options)
    assert len(computed) == 2 * 2
    assert_all_match(results, build, IMAGES, **options)


@pytest.mark.soak
@pytest.mark.every_backend
def test_a_member_goes_on_drawing_where_its_leader_has_stopped():
    class Stopping(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = float(self.model.optimizer.learning_rate) < 0.02

    options = {"epochs": 3, "batch_size": 35, "callbacks": [Stopping()]}
    results = here(flipping, IMAGES, Y, params=RATES[:2], shuffle=False, engine="fused", **options)
    assert all(FOR_EACH_BATCH in trial.engine_reason for trial in results)
    assert_all_match(results, flipping, IMAGES, **options)


@pytest.mark.soak
@pytest.mark.every_backend
def test_a_later_trial_finds_the_augmented_batches_of_shuffled_rows(computed):
    def build(lr):
        body = [layers.RandomFlip(), layers.RandomRotation(0.2), convolving()]
        return with_head(*body, lr=lr, shape=(8, 8, 3))

    options = {"params": RATES[:2], "epochs": 2, "timeout": 600}  # So each trains alone.
    results = here(build, IMAGES, Y, **options)
    assert computed == [32, 32, 6] * 2
    for got, wanted in zip(results, here(build, IMAGES, Y, engine="keras", **options), strict=True):
        kit.assert_same_history(got.history, wanted.history)


class Rows(keras.utils.Sequence):
    """Each batch has a length of its own."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[index * 32 :][:32, None].repeat(1 + index, 1), Y[index * 32 :][:32]


def on_sequences(lr):
    backbone = frozen(layers.Dense(8, "tanh"), shape=(None, 6))
    return with_head(backbone, layers.Dense(4), layers.GlobalMaxPooling1D(), lr=lr, shape=(None, 6))


@further
def test_a_group_computes_each_batch_of_a_stream_once(computed):
    options = {"epochs": 2, "validation_data": Rows()}
    results = here(on_sequences, Rows(), params=RATES[:2], shuffle=False, **options)
    assert computed == [32, 32, 6] * 4
    assert_all_match(results, on_sequences, Rows(), None, **options)


@further
@pytest.mark.parametrize(
    ("tuning", "blocks", "words"),
    [
        ({"most_feature_bytes": 1800}, 2 + 3, "once for the 45 rows that fit"),
        ({"share_of_memory_for_features": 0}, 3, FOR_EACH_ROW),
    ],
    ids=["past the bound", "on disk"],
)
def test_features_that_memory_does_not_hold(tuning, blocks, words, computed, monkeypatch):
    monkeypatch.setenv("MANYFIT_CACHE_DIR", "cache")
    (trial,) = here(dense, X, Y, epochs=3, shuffle=False, tuning=tuning)
    assert len(computed) == blocks
    assert words in trial.engine_reason
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]
    assert_all_match([trial], dense, epochs=3)


@further
def test_a_callback_may_write_to_the_rows():
    x = X.copy()

    def train(**options):
        x[:] = X
        callbacks = [Changing(lambda model: np.negative(x, out=x))]
        return here(dense, lambda: x, Y, epochs=2, callbacks=lambda: callbacks, **options)[
            0
        ].history

    kit.assert_same_history(train(), train(engine="keras"))


def arrays_in(trial):
    with zipfile.ZipFile(trial.directory / "checkpoint.zip") as archive:
        return archive.getinfo("arrays.bin").file_size


def wide():
    return with_head(frozen(layers.Dense(4096, "tanh"), layers.Dense(8)))


@further
def test_a_checkpoint_leaves_the_backbone_to_the_builder(computed):
    options = {"shuffle": False, "batch_size": 35, "restore_best_weights": True, "directory": "run"}
    (first,) = here(wide, X, Y, epochs=1, **options)
    assert arrays_in(first) < 4096 * 4
    (trial,) = here(wide, X, Y, epochs=2, **options)
    best = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
    assert_all_match([trial], wide, epochs=2, batch_size=35, callbacks=[best])


@further
def test_a_trial_starts_over_if_its_builder_makes_another_backbone():
    def build():
        model = wide()
        model.layers[0].layers[1].bias.assign(np.random.default_rng().random(8))
        return model

    here(build, X, Y, epochs=1, directory="run")
    with pytest.warns(match="starts over"):
        (trial,) = here(build, X, Y, epochs=2, directory="run")
    assert len(trial.history["loss"]) == 2
    assert len(checkpoint.read_about(trial.directory / checkpoint.file_name())["logs"]) == 2


def address_of(variable):
    if kit.backend() == "jax":
        return variable.value.unsafe_buffer_pointer()
    if kit.backend() == "torch":
        return sys.modules["torch"]._C._data_address(variable.value)
    return np.asarray(memoryview(variable.value.read_value())).ctypes.data


@further
def test_a_group_holds_the_backbone_once(monkeypatch):
    from manyfit.training.engines.compiled import CompiledEngine

    seen, train = [], CompiledEngine.train

    def looking(engine, trials, *others):
        seen.append([address_of(t.model.layers[1].layers[0].kernel) for t in trials])
        train(engine, trials, *others)

    monkeypatch.setattr(CompiledEngine, "train", looking)
    here(flipping, IMAGES, Y, params=RATES, batch_size=70)
    assert len(seen[0]) == 3
    assert len(set(seen[0])) == 1


@pytest.mark.soak
@pytest.mark.every_backend
def test_a_pool_sees_new_values_in_the_same_array_and_keeps_no_table(fit, pool):
    x = manyfit.share(X.copy())
    for factor in (1, -2):
        x[:] = X * factor
        results = fit(dense, x, Y, params=RATES[:2], shuffle=False, batch_size=70)
        assert_all_match(results, dense, X * factor, batch_size=70)

    def tables():
        return sum(type(each).__name__ == "FeatureTable" for each in gc.get_objects())

    assert [pool.apply(tables) for _ in range(2)] == [0, 0]


def fill_a_half_and_die(tuning):
    from manyfit.training.engines.frozen.tables import FeatureTables

    table = FeatureTables(tuning).get("key", 64, [np.zeros((1, 2))])
    rows = table.claim(np.arange(64), 64)
    table.put(rows[:32], [np.ones((32, 2))])
    os._exit(1)


@pytest.mark.soak
@pytest.mark.every_backend
@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere each worker has its own tables.")
def test_processes_fill_one_table_which_outlasts_any_of_them():
    from manyfit.data.board import Board
    from manyfit.training.engines.frozen.tables import FeatureTables
    from manyfit.training.spec.tuning import Tuning

    gc.collect()
    segments = Segment.count()
    with Board.put_up() as board, manyfit.Pool(1, devices="cpu") as pool:
        table = FeatureTables(Tuning(board=board)).get("key", 64, [np.zeros((1, 2))])
        with pytest.raises(manyfit.WorkerDied):
            pool.apply(fill_a_half_and_die, (Tuning(board=board),))
        assert table.missing(np.arange(64)).tolist() == [*range(32, 64)]
        assert table.features[0].sum() == 64
    del table
    assert Segment.count() == segments


@further
@pytest.mark.parametrize(("build", "x", "claims"), [(dense, X, 20), (flipping, IMAGES, 1)])
def test_what_a_dead_worker_has_claimed_is_computed_all_the_same(build, x, claims, monkeypatch):
    from manyfit.training.engines.frozen.tables import FeatureTables

    get = FeatureTables.get

    def claimed(tables, *arguments):
        table = get(tables, *arguments)
        table.claim(np.arange(claims), claims)
        return table

    monkeypatch.setattr(FeatureTables, "get", claimed)
    assert "a frozen part" in checked(build, x)


@pytest.mark.soak
@pytest.mark.every_backend
@pytest.mark.parametrize("name", ["MobileNetV3Small", "EfficientNetB0", "ConvNeXtTiny"])
def test_an_application_is_frozen_up_to_its_head(name):
    kit.only_on("torch")  # The others take long to make the weights, and the answer is the same.
    from manyfit.training.engines.frozen.division import divide
    from manyfit.training.engines.frozen.recording import record_model

    options = {"include_top": False, "weights": None, "pooling": "avg"}
    backbone = getattr(keras.applications, name)(input_shape=(32, 32, 3), **options)
    backbone.trainable = False
    inputs = keras.Input((32, 32, 3))
    model = keras.Model(inputs, layers.Dense(3)(backbone(inputs, training=False)))
    division = divide(record_model(model, np.zeros((1, 32, 32, 3), "float32"), training=True))
    assert division.head.layers == model.layers[-1:]
