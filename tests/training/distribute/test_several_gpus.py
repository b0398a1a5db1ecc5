"""One model on three logical devices, against stock Keras on one."""

import contextlib
import functools
import itertools
import time
import types

import numpy as np
import pytest
from batch_effects import beside_a_layer, with_every_effect

import manyfit
from kit import (
    LOSS,
    VALIDATION,
    X,
    Y,
    assert_matches,
    assert_same_history,
    assert_same_weights,
    backend,
    classifier,
    only_on,
    stock,
)

#: In batches of 11, the shares are 4, 4 and 3 rows; the last batch has 4, and validation 2.
UNEVEN = {"batch_size": 11, "epochs": 2, "validation_data": tuple(a[:2] for a in VALIDATION)}
UNEVEN |= {"x": X[:15], "y": Y[:15], "sample_weight": np.linspace(0.1, 2, 15, dtype="float32")}


@pytest.fixture(scope="module")
def _warm():
    pools = []
    yield pools
    for pool in pools:
        pool.terminate()


@pytest.fixture
def three(machine, _warm):
    machine("ttt")
    if not _warm:
        _warm.append(manyfit.Pool(1, gpus_per_task=3))
    return _warm[0]


@pytest.fixture
def fit_on_three(three):
    return functools.partial(manyfit.fit, pool=three, verbose=0)


def hard_to_split():
    """All that a loss for each replica gets wrong, in one model."""
    import keras

    layers, l2 = keras.layers, keras.regularizers.L2(0.01)
    # Only on JAX are its statistics those of the whole batch.
    normalize = [layers.BatchNormalization(momentum=0.5)] if backend() == "jax" else []
    model = keras.Sequential(
        [
            keras.Input((6,)),
            layers.Dense(12, "tanh", kernel_regularizer=l2, activity_regularizer=l2),
            *normalize,
            layers.Dense(12, "tanh"),
            layers.Dense(12, "tanh"),
            layers.Dense(3, "softmax"),
        ]
    )
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9, clipnorm=0.3)
    model.compile(optimizer, LOSS, metrics=["accuracy"], weighted_metrics=[LOSS])
    return model


def eagerly(build):
    """TensorFlow runs a few steps sooner than it traces one."""

    def built():
        model = build()
        model.run_eagerly = backend() != "jax"
        return model

    return built


@functools.cache
def on_one_device():
    return stock(types.SimpleNamespace(seed=0), eagerly(hard_to_split), **UNEVEN)


def small():
    import keras

    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(12), keras.layers.Dense(12)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    return model


def own_distribution():
    """As in a script that was written without manyfit."""
    if backend() != "tensorflow":
        return contextlib.nullcontext()
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0"]).scope()


def with_its_own_distribution():
    import keras

    if backend() == "jax":
        two = keras.distribution.list_devices()[:2]
        keras.distribution.set_distribution(keras.distribution.DataParallel(devices=two))
    with own_distribution():
        return hard_to_split()


def has_leftovers():
    import keras

    is_hooked = "manyfit" in keras.layers.Layer.__call__.__code__.co_filename
    return is_hooked or (backend() == "jax" and keras.distribution.distribution() is not None)


def products_by_device(model):
    """The rows of the products of matrices in a training step, or on TensorFlow their number."""
    import keras

    batch = X[:11], Y[:11].astype("float32")[:, None]
    if backend() == "tensorflow":
        import tensorflow as tf

        graph = tf.function(model.train_step, autograph=False).get_concrete_function(batch).graph
        devices = [op.device[-1:] for op in graph.get_operations() if op.type == "MatMul"]
        return {f"on_{device}": devices.count(device) for device in devices}
    if backend() == "jax":
        import jax

        state = model._get_jax_state(True, True, True, True)
        text = jax.jit(model.train_step).lower(state, batch).compile().as_text()
        return {f"of_{n}": f"f32[{n},12]" in text for n in (4, 11)}
    get_device = keras.Variable._initialize.__globals__["get_device"]
    seen, layer = {}, model.layers[1]
    call = layer.call
    vars(layer)["call"] = lambda x, **_: seen.update({f"on_{get_device()[-1]}": len(x)}) or call(x)
    model.train_step(tuple(map(keras.ops.convert_to_tensor, batch)))
    return seen


@pytest.mark.every_backend
@pytest.mark.old_stack
def test_uneven_batches_train_the_model_that_one_device_does(fit_on_three, three):
    (trial,) = fit_on_three(
        with_its_own_distribution, shuffle=False, after=products_by_device, **UNEVEN
    )
    assert not three.apply(has_leftovers)
    assert_matches(trial, on_one_device())
    assert (trial.engine, trial.engine_reason) == ("keras", "each batch is split over 3 GPUs")
    work = {name: value for name, value in trial.metrics.items() if name[:3] in ("on_", "of_")}
    assert (
        work
        == {
            "tensorflow": {"on_0": 11, "on_1": 11, "on_2": 11},  # Four forward, and seven backward.
            "jax": {"of_4": True, "of_11": False},
            "torch": {"on_0": 4, "on_1": 4, "on_2": 3},
        }[backend()]
    )


@pytest.mark.every_backend
def test_a_batch_smaller_than_the_replicas_has_the_statistics_of_one_device(fit_on_three):
    def build():
        import keras

        normalize = keras.layers.BatchNormalization(momentum=0.5, synchronized=True)
        return classifier(normalize, optimizer="sgd")

    only_on("tensorflow")  # JAX always synchronizes, and PyTorch cannot.
    data = {"x": X[:6], "y": Y[:6], "batch_size": 4, "class_weight": {0: 3.0, 1: 1.0, 2: 0.5}}
    (trial,) = fit_on_three(build, shuffle=False, **data)
    assert_matches(trial, stock(trial, eagerly(build), **data))


@pytest.mark.soak
@pytest.mark.every_backend
def test_masked_sequences_from_a_dataset_train_a_model_that_builds_itself(fit_on_three):
    def build():
        import keras

        class Tagger(keras.Model):
            def __init__(self):
                super().__init__()
                self.embed = keras.layers.Embedding(9, 6, mask_zero=True)
                self.tag = keras.layers.Dense(3, "softmax")

            def call(self, words):
                embedded = self.embed(words)
                self.add_loss(keras.ops.sum(embedded**2, (1, 2)))
                self.add_loss(keras.ops.mean(embedded))
                return self.tag(embedded)

        model = Tagger()
        model.compile("adam", LOSS)
        return model

    def batches():
        import keras

        words = np.tril(np.random.default_rng(0).integers(1, 9, (9, 5)))  # Of unequal lengths.

        class Batches(keras.utils.Sequence):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return words[index * 7 :][:7], words[index * 7 :][:7] % 3

        return Batches()

    (trial,) = fit_on_three(build, batches, shuffle=False)
    assert_matches(trial, stock(trial, eagerly(build), batches(), None))


@pytest.mark.soak
@pytest.mark.every_backend
def test_a_model_given_in_place_is_distributed_and_keeps_its_best_epoch(fit_on_three):
    import keras

    keras.utils.set_random_seed(0)
    with own_distribution():
        model = small()
    data = {"x": X[:11], "y": X[:11, :1]}
    worst = {"monitor": "loss", "mode": "max", "restore_best_weights": True}
    (trial,) = fit_on_three(model, epochs=2, **data, **worst)
    assert trial.engine_reason == "each batch is split over 3 GPUs"
    assert trial.history["loss"][0] > trial.history["loss"][1]
    assert_same_weights(model, stock(trial, eagerly(small), **data))


def bytes_by_device(model):
    """Of the weights and the optimizer's slots."""
    from manyfit.training.compat.model_state import variables_of

    held = {}
    for variable in variables_of(model):
        value = vars(variable).get("_value", variable)
        if len(value.shape) == 0:
            continue
        if backend() == "jax":
            parts = [(shard.device.id, shard.data.nbytes) for shard in value.addressable_shards]
        else:
            parts = [(value.device[-1], value.numpy().nbytes)]
        for device, size in parts:
            held[f"held_{device}"] = held.get(f"held_{device}", 0) + size
    return held


@pytest.mark.old_stack
@pytest.mark.parametrize("split", ["data", pytest.param("model", marks=pytest.mark.soak)])
def test_a_sequential_model_needs_no_input(fit_on_three, split):
    def build():
        import keras

        sizes = {12: "tanh", 6: "tanh", 3: "softmax"}
        model = keras.Sequential([keras.layers.Dense(*each) for each in sizes.items()])
        model.compile("sgd", LOSS)
        return model

    (trial,) = fit_on_three(build, X, Y, split=split, shuffle=False)
    assert_matches(trial, stock(trial, build))


@pytest.mark.every_backend
@pytest.mark.old_stack
def test_a_split_model_is_never_whole_on_one_gpu_and_trains_as_on_one_device(fit_on_three):
    def build():
        model = with_its_own_distribution()
        assert list(bytes_by_device(model)) == ["held_3"]  # The host's.
        return model

    def look(model):
        products = products_by_device(model) if backend() == "tensorflow" else {}
        return bytes_by_device(model) | products

    only_on("jax", "tensorflow")
    (trial,) = fit_on_three(build, split="model", shuffle=False, after=look, **UNEVEN)
    assert_matches(trial, on_one_device())
    assert trial.engine_reason.endswith("over 3 GPUs")
    held = [trial.metrics[f"held_{device}"] for device in range(3)]
    whole = 2 * 4 * trial.load_model().count_params()  # With a momentum for each weight.
    if backend() == "jax":
        assert max(held) < 0.38 * whole
    else:
        assert held == [8 * 84, 8 * 156, 8 * (156 + 39)]
        assert [trial.metrics.get(f"on_{device}") for device in ("", 0, 1, 2)] == [None, 2, 3, 6]


@pytest.mark.soak
@pytest.mark.every_backend
@pytest.mark.parametrize("split", ["data", "model"])
def test_a_rebuilt_trial_goes_on_from_a_snapshot(fit_on_three, tmp_path, split):
    """On two rows, so that one replica has none to take statistics of."""

    def build():
        import keras

        between = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
        return classifier(*between, optimizer=keras.optimizers.SGD(0.1, 0.9), metrics=())

    def note(epoch, logs):
        with open(tmp_path / "epochs", "a") as log:
            log.write(str(epoch))

    def callbacks():
        import keras

        return [keras.callbacks.LambdaCallback(on_epoch_begin=note)]

    def train(name, epochs):
        options = {"split": split, "callbacks": callbacks, "directory": tmp_path / name}
        return fit_on_three(build, X[:2], Y[:2], epochs=epochs, **options)[0]

    if split == "model":
        only_on("jax", "tensorflow")
    whole, _, resumed = train("whole", 3), train("resumed", 1), train("resumed", 3)
    assert (tmp_path / "epochs").read_text() == "012" + "0" + "12"
    assert resumed.history == whole.history
    assert all(np.isfinite(weight).all() for weight in resumed.load_model().get_weights())
    assert "GPUs" in resumed.engine_reason


@pytest.mark.soak
@pytest.mark.every_backend
def test_a_gradient_penalty_in_a_custom_step_passes_through_the_replicas(fit_on_three):
    def build():
        import keras
        import tensorflow as tf

        class Critic(keras.Model):
            def train_step(self, data):
                with tf.GradientTape() as outer:
                    with tf.GradientTape() as inner:
                        inner.watch(data[0])
                        scores = self(data[0])
                    loss = tf.reduce_mean(inner.gradient(scores, data[0]) ** 2 + scores)
                self.optimizer.apply(outer.gradient(loss, self.weights), self.weights)
                return {"penalty": loss}

        inputs = keras.Input((6,))
        model = Critic(inputs, keras.layers.Dense(1, "tanh")(inputs))
        model.compile("sgd")
        return model

    only_on("tensorflow")
    (trial,) = fit_on_three(build, X[:4], Y[:4], shuffle=False)
    assert_matches(trial, stock(trial, eagerly(build), X[:4], Y[:4]))


@pytest.mark.soak
@pytest.mark.every_backend
def test_an_update_with_loss_scaling_stays_on_its_layers_gpu(three):
    def devices_in_a_step():
        import keras
        import tensorflow as tf

        from manyfit.training.distribute import distribution_for

        split, layers = distribution_for("model"), keras.layers
        with split.entered():
            with split.building():
                stack = [layers.Dense(3, use_bias=False) for _ in range(3)]
                model = keras.Sequential([keras.Input((3,)), *stack])
                sgd = keras.optimizers.SGD()
                vars(sgd)["jit_compile"] = True  # As in Keras 2, where there is a GPU.
                model.compile(keras.mixed_precision.LossScaleOptimizer(sgd), "mse")
            split.adopt(model)
            batch = tf.ones((2, 3)), tf.ones((2, 3))
            step = tf.function(model.train_step, autograph=False).get_concrete_function(batch)
            assert np.isfinite(step(batch)["loss"])
        branches = step.graph.as_graph_def().library.function
        nodes = [node for branch in branches for node in branch.node_def if node.op == "Mul"]
        assert "IdentityN" not in {node.op for branch in branches for node in branch.node_def}
        return {node.device[-1:] for node in nodes}, sgd.jit_compile

    only_on("tensorflow")
    devices, is_compiled = three.apply(devices_in_a_step)
    assert devices >= set("012")
    assert not is_compiled


@pytest.mark.every_backend
@pytest.mark.old_stack
@pytest.mark.soak
def test_sums_means_attributes_and_variables_of_a_call_are_those_of_one_device(fit_on_three):
    (trial,) = fit_on_three(with_every_effect, shuffle=False, after=weights_in, **UNEVEN)
    model = stock(trial, eagerly(with_every_effect), **UNEVEN)
    assert_same_history(trial.history, model.history.history)
    for name, weight in weights_in(model).items():
        np.testing.assert_allclose(trial.metrics[name], weight, rtol=1e-4, atol=1e-5, err_msg=name)


def weights_in(model):
    return {f"weight_{index}": weight for index, weight in enumerate(model.get_weights())}


@pytest.mark.every_backend
def test_a_sum_is_told_from_a_mean_beside_noise_and_batch_normalization(fit_on_three):
    def build():
        import keras

        def call(layer, x, ops):
            noisy = x + keras.random.normal(ops.shape(x), seed=layer.seeds)
            ones = ops.ones_like(x[:, 0]) + 1e-4 * ops.tanh(noisy[:, 0])
            layer.add_loss(1000 * ops.sum(ones))
            layer.add_loss(100 * ops.mean(ones))
            return noisy

        before = keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)
        return beside_a_layer(call, before=before)

    only_on("tensorflow", "torch")
    (trial,) = fit_on_three(eagerly(build), X[:11], Y[:11])
    assert trial.history["loss"] == pytest.approx([11_100], abs=10)


@pytest.mark.every_backend
def test_what_depends_on_all_rows_together_is_refused_in_the_first_step(fit_on_three):
    calls = {
        "nothing": lambda layer, x, ops: x,
        "'own' gives to `add_loss`": lambda layer, x, ops: layer.add_loss(ops.max(x)),
        "An output of 'sequential'": lambda layer, x, ops: x - ops.mean(x, 0),
        "variable 'state' of 'own'": lambda layer, x, ops: (layer.state.assign(ops.max(x)), x)[1],
        "leaves in `own.kept`": lambda layer, x, ops: setattr(layer, "kept", ops.max(x)),
    }

    def build(subject):
        model = beside_a_layer(calls[subject])
        model.run_eagerly = "kept" not in subject  # One case shows that the error leaves a graph.
        return model

    only_on("tensorflow", "torch")
    with pytest.warns(RuntimeWarning, match="4 of 5 trials failed"):
        _, *refused = fit_on_three(build, X[:11], Y[:11], params=manyfit.grid(subject=list(calls)))
    for trial in refused:
        assert f"{trial.params['subject']} depends on the rows of a batch together" in trial.error
        assert "Graph execution error" not in trial.error


@pytest.mark.every_backend
def test_what_cannot_be_split_is_refused_and_never_left_on_one_gpu(fit_on_three):
    def stateful():
        import keras

        model = keras.Sequential([keras.Input((6, 1), 4), keras.layers.SimpleRNN(1, stateful=True)])
        model.compile("sgd", "mse")
        return model

    def calls_no_model():
        model = small()
        vars(model)["train_step"] = lambda data: {"loss": model.layers[0](data[0])[0, 0]}
        return model

    only_on("tensorflow", "torch")
    with pytest.raises(ValueError, match="is stateful"):
        fit_on_three(stateful, X[:4, :, None], Y[:4])
    with pytest.raises(ValueError, match="would train on one of its 3 GPUs"):
        fit_on_three(calls_no_model, X[:4], X[:4, :1])
    if backend() == "torch":
        with pytest.raises(ValueError, match="not available on PyTorch"):
            fit_on_three(small, X, Y, split="model")


def test_a_split_model_needs_several_gpus(machine):
    machine("ttt")  # Which the caller sees, but was not given.
    with pytest.raises(ValueError, match=r"has one device. Pass `gpus_per_task=2`"):
        manyfit.fit(small, X, Y, split="model", processes=0, verbose=0)


@pytest.mark.soak
def test_two_models_train_side_by_side_on_three_gpus_each(machine, tmp_path):
    def meet(model, name):
        (tmp_path / f"{name}.here").touch()
        deadline = time.monotonic() + 150
        while len(list(tmp_path.glob("*.here"))) < 2:
            assert time.monotonic() < deadline, "The other model never ran beside this one."
            time.sleep(0.05)
        return {"replicas": len(model.weights[0].value.devices())}

    only_on("jax")
    machine("tttttt")
    options = {"params": manyfit.grid(name=["a", "b"]), "after": meet, "verbose": 0}
    results = manyfit.fit(small, X[:3], X[:3, :1], gpus_per_task=3, **options)
    assert {trial.device for trial in results} == {"gpu:0,gpu:1,gpu:2", "gpu:3,gpu:4,gpu:5"}
    assert [trial.metrics["replicas"] for trial in results] == [3, 3]


def test_stages_are_consecutive_and_as_balanced_as_they_can_be():
    from manyfit.training.distribute.stages import balance

    generator = np.random.default_rng(0)
    for _ in range(100):
        sizes = (generator.integers(50, size=7) * generator.integers(2, size=7)).tolist()
        count = int(generator.integers(2, 5))
        stages = balance(sizes, count)
        loads = np.bincount(stages, sizes, count)
        cuts = itertools.combinations_with_replacement(range(8), count - 1)
        best = min(max(part.sum() for part in np.split(np.array(sizes), cut)) for cut in cuts)
        assert (stages, len(loads), max(loads)) == (sorted(stages), count, best)
        assert np.count_nonzero(loads) == min(count, np.count_nonzero(sizes))


@pytest.mark.parametrize(
    ("shape", "devices", "each"),
    [((64, 128), 4, 2048), ((64, 96), 6, 1024), ((64, 64), 6, 2048), ((3, 3, 8, 8), 3, 576)],
)
def test_a_weight_is_cut_by_the_factors_that_divide_it(shape, devices, each):
    only_on("jax")
    from manyfit.training.distribute.jax import elements_per_device

    assert elements_per_device([shape], devices) == each
