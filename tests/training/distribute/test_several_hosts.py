"""One model on two workers that stand for hosts, against stock Keras on one device.

A gang takes seconds to start, so each test puts several promises to one.
"""

import functools
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
from batch_effects import beside_a_layer, with_every_effect

import manyfit
from kit import LOSS, VALIDATION, X, Y, assert_same_history, assert_same_weights
from leaks import eventually, is_running, stretched
from manyfit.devices import Placement
from manyfit.pool import pool_on
from manyfit.serialization.inheritance import environment

pytestmark = pytest.mark.cluster

#: In batches of 11 the shares are uneven, and the last batch has one row: a host has none.
UNEVEN = {"batch_size": 11, "epochs": 3, "validation_data": tuple(a[:15] for a in VALIDATION)}
UNEVEN |= {"x": X[:23], "y": Y[:23], "sample_weight": np.linspace(0.1, 2, 23, dtype="float32")}
TWO_GPUS = ("gpu:0", "gpu:1")


@pytest.fixture
def hosts(monkeypatch):
    """`hosts("jax")` is a pool with one worker on each of two hosts, at addresses of their own."""
    pools = []

    def start(backend, devices=("cpu",)):
        interfaces = {name for name, status in psutil.net_if_stats().items() if status.isup}
        if backend == "tensorflow" and interfaces != {"lo"}:
            pytest.skip(
                "TensorFlow would listen on the network: use `python -m benchmarks.offline`"
            )
        # Else workers take the backend that an earlier test has imported here.
        monkeypatch.setattr(environment, "_imported_backend", lambda: None)
        monkeypatch.setenv("KERAS_BACKEND", backend)
        monkeypatch.setenv("MANYFIT_SIMULATED_GPUS", "1")
        each = [Placement(devices, 1, host=f"h{n}", address=f"127.0.0.{n}") for n in (1, 2)]
        pools.append(pool_on(each))
        return functools.partial(manyfit.fit, pool=pools[-1], hosts_per_task=2, verbose=0)

    yield start
    for pool in pools:
        pool.terminate()


def rank():
    from manyfit.training.spec import gang

    return gang.membership.peers.rank


def hard_to_split():
    import keras

    layers, l2 = keras.layers, keras.regularizers.L2(0.01)
    is_jax = keras.backend.backend() == "jax"
    model = keras.Sequential(
        [
            keras.Input((6,)),
            layers.Dense(12, "tanh", kernel_regularizer=l2, activity_regularizer=l2),
            layers.BatchNormalization(momentum=0.5, synchronized=not is_jax),
            layers.Dropout(0.3 if is_jax else 0.0),  # On TensorFlow each host draws its own.
            layers.Dense(3, "softmax"),
        ]
    )
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9, clipnorm=0.3)
    model.compile(optimizer, LOSS, metrics=["accuracy"], weighted_metrics=[LOSS])
    return model


def small():
    import keras

    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), LOSS)
    return model


def like_stock(build, model, **data):
    """In `after`, so that only workers import a backend. It returns the history of stock Keras."""
    import keras

    from manyfit.training.compat.global_state import set_seed

    set_seed(0)  # As `set_random_seed`, which would import TensorFlow too.
    stock = build()
    stock.run_eagerly = keras.backend.backend() != "jax"  # Sooner than a trace.
    history = stock.fit(**data, shuffle=False, verbose=0).history
    assert_same_weights(model, stock)
    return {"stock": history}


def where_it_listens():
    """Of three addresses of the test's own loopback, those at which this worker accepts."""

    def accepts(address, port):
        with socket.socket() as probe:
            probe.settimeout(1)
            return probe.connect_ex((address, port)) == 0

    ports = [s.laddr.port for s in psutil.Process().net_connections() if s.status == "LISTEN"]
    return sorted({n for n in (1, 2, 3) for port in ports if accepts(f"127.0.0.{n}", port)})


def assert_is_stock(trial):
    assert trial.status == "completed", trial.error
    assert_same_history(trial.history, trial.metrics["stock"])


def hooks(**actions):
    """A callback that snapshots can hold. Each action gets the model, and the epoch or batch."""
    import keras

    def hook(action):
        return lambda self, number, logs=None: action(self.model, number)

    return type("Hooks", (keras.callbacks.Callback,), {k: hook(a) for k, a in actions.items()})()


@pytest.mark.parametrize(
    ("backend", "victim"),
    [
        ("jax", 1),
        ("tensorflow", 0),
        pytest.param("jax", 0, marks=pytest.mark.soak),
    ],
)
def test_a_gang_that_loses_a_member_goes_on_and_trains_the_model_of_one_device(
    hosts, tmp_path, backend, victim
):
    def begin(model, epoch):
        with open(tmp_path / f"epochs-{rank()}", "a") as log:
            log.write(str(epoch))
        if epoch == 2:
            (tmp_path / f"listens-{rank()}").write_text(str(where_it_listens()))
        if (epoch, rank()) == (1, victim) and not (tmp_path / "died").exists():
            while len((tmp_path / f"epochs-{1 - victim}").read_text()) < 2:
                time.sleep(0.05)
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def after(model):
        with open(tmp_path / "after", "a") as log:
            log.write(str(rank()))
        return like_stock(hard_to_split, model, **UNEVEN)

    def callbacks():
        import keras

        return [hooks(on_epoch_begin=begin), keras.callbacks.CSVLogger(tmp_path / "log.csv")]

    fit = hosts(backend)
    (trial,) = fit(hard_to_split, shuffle=False, callbacks=callbacks, after=after, **UNEVEN)
    assert_is_stock(trial)
    assert [(tmp_path / f"epochs-{n}").read_text() for n in (0, 1)] == ["0112", "0112"]
    assert (tmp_path / "after").read_text() == "0"
    assert trial.engine_reason == "each batch is split over 2 hosts"
    assert trial.device == "h1/cpu,h2/cpu"
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 4
    assert [(tmp_path / f"listens-{n}").read_text() for n in (0, 1)] == ["[1]", "[2]"]


@pytest.mark.parametrize(
    "backend",
    [
        "jax",
        pytest.param("tensorflow", marks=pytest.mark.soak),
    ],
)
def test_the_members_keep_in_step_whatever_one_of_them_does(hosts, tmp_path, backend):
    data = {"x": X[:15], "y": Y[:15], "batch_size": 8, "class_weight": {0: 3.0, 1: 1.0, 2: 0.5}}

    def build(case):
        model = small()
        if case == "unseeded" and rank() == 1:
            model.set_weights([weight + 1 for weight in model.get_weights()])
        return model

    def callbacks(case):
        import keras

        def stop(model, _):
            time.sleep(0.2)
            model.stop_training = rank() == 1

        def evaluate(model, _):
            return rank() == 0 and model.evaluate(X[:3], Y[:3], verbose=0)

        def stray(model, _):
            model.optimizer.learning_rate = 0.1 + rank()

        on_a_thread = hooks(on_train_batch_end=stop)
        on_a_thread.async_safe = True
        return {
            "stops": [on_a_thread],
            "evaluates": [hooks(on_epoch_end=evaluate)],
            "unseeded": [keras.callbacks.CSVLogger(tmp_path / "log.csv", append=True)],
            "strays": [hooks(on_train_batch_begin=stray)],
        }[case]

    def after(model, case):
        steps = {"x": X[:8], "y": Y[:8]} if case == "stops" else {"epochs": 2}
        return like_stock(small, model, **(data | steps))

    cases = manyfit.grid(case=["stops", "evaluates", "unseeded", "strays"])
    options = {"params": cases, "callbacks": callbacks, "after": after, "shuffle": False}
    with pytest.warns(RuntimeWarning, match="1 of 4 trials failed"):
        *sound, strayed = hosts(backend)(build, epochs=2, **data, **options)
    for trial in sound:
        assert_is_stock(trial)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 3
    assert "ended an epoch with different weights" in strayed.error


@pytest.mark.parametrize("backend", [pytest.param("jax", marks=pytest.mark.soak), "tensorflow"])
def test_a_pruner_and_early_stopping_stop_all_members_and_an_error_on_one_ends_all(hosts, backend):
    data = {"x": X[:15], "y": Y[:15], "batch_size": 8}
    epochs = {"stops early": 2, "is pruned": 1, "goes on": 4}

    def callbacks(case):
        import keras

        def fail(model, batch):
            if (batch, rank()) == (1, 1):
                raise KeyError("only here")

        def worsen(_, logs):
            logs["cost"] = float(case == "is pruned")

        stops = keras.callbacks.EarlyStopping("loss", min_delta=10, patience=1)
        own = {"stops early": [stops], "raises": [hooks(on_train_batch_begin=fail)]}
        return [keras.callbacks.LambdaCallback(on_epoch_end=worsen), *own.get(case, [])]

    def after(model, case):
        return like_stock(small, model, epochs=epochs[case], **data)

    options = {"params": manyfit.grid(case=[*epochs, "raises"]), "after": after, "shuffle": False}
    pruner = manyfit.ASHA(monitor="cost", mode="min")
    with pytest.warns(RuntimeWarning, match="1 of 4 trials failed"):
        *sound, raised = hosts(backend)(
            small, epochs=4, pruner=pruner, callbacks=callbacks, **data, **options
        )
    assert [trial.stop_reason for trial in sound] == [None, "pruned", None]
    for trial in sound:
        np.testing.assert_allclose(trial.history["loss"], trial.metrics["stock"]["loss"], 1e-5)
    assert "only here" in raised.error


@pytest.mark.parametrize("backend", [pytest.param("jax", marks=pytest.mark.soak), "tensorflow"])
def test_the_effects_of_a_call_are_those_of_one_device_or_are_refused(hosts, backend):
    def build(case):
        if case == "maximum":
            return beside_a_layer(lambda layer, x, ops: layer.add_loss(ops.max(x)))
        return with_every_effect()

    def after(model, case):
        return like_stock(lambda: build(case), model, **UNEVEN)

    cases = manyfit.grid(case=["sums and attributes", "maximum"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "1 of 2 trials failed")
        joined, maximum = hosts(backend)(build, params=cases, shuffle=False, after=after, **UNEVEN)
    assert_is_stock(joined)
    if backend == "jax":
        assert_is_stock(maximum)
    else:
        assert "'own' gives to `add_loss` depends on the rows" in maximum.error


def test_ctrl_c_ends_a_member_that_waits_for_another(hosts, tmp_path):
    caller = os.getpid()

    def begin(model, _):
        (tmp_path / f"{os.getpid()}.pid").touch()
        if rank() == 1:
            eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
            os.kill(caller, signal.SIGINT)
            time.sleep(600)

    with pytest.raises(KeyboardInterrupt):
        hosts("jax")(small, X, Y, callbacks=lambda: [hooks(on_train_batch_begin=begin)])
    members = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert len(members) == 2
    assert eventually(lambda: not any(map(is_running, members)))


@pytest.mark.soak
def test_a_gang_holds_a_population_whose_members_pause_and_are_copied(hosts):
    data = {"x": X[:15], "y": Y[:15], "batch_size": 8}
    options = {"after": lambda model: like_stock(small, model, epochs=2, **data), "shuffle": False}
    with manyfit.Population(
        small, repeats=2, **data, **options, **hosts("jax").keywords
    ) as members:
        assert len(set(members.train())) == 2
        members[1].copy_from(members[0])
        members.train()
        results = members.finish()
    assert [trial.device for trial in results] == ["h1/cpu,h2/cpu"] * 2
    for trial in results:
        assert_is_stock(trial)


@pytest.mark.soak
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_a_trial_that_fails_on_one_host_fails_alone_and_a_timeout_stops_all(hosts, backend):
    one_row = np.arange(70)[:, None] == 1

    def x(case):
        import keras

        class Batches(keras.utils.PyDataset):
            def __len__(self):
                return 1

            def __getitem__(self, index):
                return X[:8], Y[:8]

        return Batches() if case == "stream" else X + (case == "other data") * rank() * one_row

    def callbacks(case):
        def fail(model, _):
            if case == "raises" and rank() == 1:
                raise KeyError("only here")
            time.sleep(0.5)  # The endless one need not keep a core busy.

        return [hooks(on_train_batch_begin=fail)]

    cases = manyfit.grid(case=["raises", "other data", "stream", "endless"])
    data = {"x": x, "y": lambda case: None if case == "stream" else Y}
    with pytest.warns(RuntimeWarning, match="trials failed"):
        raised, other, stream, endless = hosts(backend)(
            small, params=cases, callbacks=callbacks, epochs=10**6, timeout=stretched(6), **data
        )
    assert "only here" in raised.error
    assert "have different data" in other.error
    assert "`x` must be arrays" in stream.error
    assert endless.status == "stopped"
    assert endless.model_path.exists()  # So it stopped when asked, and was not killed.


@pytest.mark.soak
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_masks_added_losses_and_several_steps_to_a_call_on_a_warm_pool(hosts, backend):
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
        model.compile("adam", LOSS, steps_per_execution=2)
        return model

    def start_keras():
        import keras

        return float(keras.ops.ones(()))

    words = np.tril(np.random.default_rng(0).integers(1, 9, (13, 5)))  # Of unequal lengths.
    data = {"x": words, "y": words % 3, "batch_size": 4, "epochs": 2}
    fit = hosts(backend)
    pool = fit.keywords["pool"]
    pool.apply(start_keras)
    (trial,) = fit(build, shuffle=False, after=lambda m: like_stock(build, m, **data), **data)
    assert_is_stock(trial)
    assert pool.map(lambda _: start_keras(), range(2)) == [1, 1]


@pytest.mark.soak
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_two_hosts_of_two_gpus_train_the_model_of_one_device(hosts, backend):
    def after(model):
        return like_stock(hard_to_split, model, **UNEVEN)

    (trial,) = hosts(backend, TWO_GPUS)(hard_to_split, shuffle=False, after=after, **UNEVEN)
    assert_is_stock(trial)
    assert trial.engine_reason == "each batch is split over 2 hosts of 2 GPUs"


@pytest.mark.soak
def test_on_tensorflow_each_host_computes_its_rows_and_draws_its_own_noise(hosts, tmp_path):
    def build(case):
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

        class Spy(keras.layers.Dropout):
            def call(self, x, training=False):
                mask = super().call(tf.ones_like(x), training)
                tf.print(mask, output_stream=f"file://{tmp_path}/mask-{rank()}", summarize=-1)
                return x * mask

        inputs = keras.Input((6,))
        noisy = Spy(0.5)(inputs) if case == "noise" else inputs
        model = (keras.Model if case == "noise" else Critic)(
            inputs, keras.layers.Dense(1, "tanh")(noisy)
        )
        model.compile("sgd", "mse")
        return model

    def after(model, case):
        return like_stock(lambda: build(case), model, **data) if case == "penalty" else None

    data, cases = {"x": X[:8], "y": X[:8, :1]}, manyfit.grid(case=["penalty", "noise"])
    penalty, _ = hosts("tensorflow")(build, params=cases, shuffle=False, after=after, **data)
    assert_is_stock(penalty)
    masks = [(tmp_path / f"mask-{n}").read_text().splitlines() for n in (0, 1)]
    assert [len(mask) for mask in masks] == [4, 4]
    assert masks[0] != masks[1]


@pytest.mark.soak
def test_on_jax_each_host_computes_its_rows(hosts, tmp_path):
    def build():
        import jax
        import keras

        def note(sharding):
            (tmp_path / f"rows-{rank()}").write_text(str(sharding.shard_shape((8, 3))))

        class Spy(keras.layers.Identity):
            def call(self, x, training=False):
                if training:
                    jax.debug.inspect_array_sharding(x, callback=note)
                return x

        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, "softmax"), Spy()])
        model.compile("sgd", LOSS)
        return model

    hosts("jax", TWO_GPUS)(build, X[:8], Y[:8])
    assert [(tmp_path / f"rows-{n}").read_text() for n in (0, 1)] == ["(2, 3)"] * 2


SCRIPT = """
import contextlib, pathlib, socket, sys, threading, time
import manyfit
from benchmarks.testbed import Host
from kit import X, Y
from test_several_hosts import assert_is_stock, hooks, like_stock, small

engine, folder = sys.argv[1], pathlib.Path(sys.argv[2])
data = {"x": X[:11], "y": Y[:11], "batch_size": 4, "epochs": 3}

def begin(model, epoch):
    with open(folder / socket.gethostname(), "a") as log:
        log.write(str(epoch))
    if (epoch, socket.gethostname()) == (1, "node2") and engine == "ray":
        time.sleep(600)

def replace(host, spare):
    while not all((folder / n).exists() and "1" in (folder / n).read_text() for n in hosts):
        time.sleep(0.1)
    spare.join_ray()  # The run has no use for it until Ray reports the loss.
    host.kill()

hosts = "node1", "node2"
with contextlib.ExitStack() as stack:
    if engine == "ray":
        second, third = (stack.enter_context(Host(n)) for n in (2, 3))
        second.join_ray()
        threading.Thread(target=replace, args=(second, third), daemon=True).start()
    (trial,) = manyfit.fit(
        small, **data, shuffle=False, cluster=engine, hosts_per_task=2, directory=folder / "run",
        callbacks=lambda: [hooks(on_epoch_begin=begin)],
        after=lambda model: like_stock(small, model, **data),
    )
assert_is_stock(trial)
(folder / "device").write_text(trial.device)
"""


def on_the_testbed(engine, backend, options, folder):
    """Hosts with addresses of their own. It returns the epochs that each began, and the devices."""
    tests = Path(__file__).parents[2]
    (folder / "train.py").write_text(SCRIPT)
    paths = [tests.parent, tests, Path(__file__).parent, *filter(None, [os.getenv("PYTHONPATH")])]
    settings = {"KERAS_BACKEND": backend, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    testbed = [sys.executable, "-m", "benchmarks.testbed", *options, engine]
    command = [*testbed, sys.executable, folder / "train.py", engine, folder]
    subprocess.run(command, env=os.environ | settings, cwd=tests.parent, check=True, timeout=170)
    epochs = {path.name: path.read_text() for path in folder.glob("node?")}
    return epochs, (folder / "device").read_text()


@pytest.mark.parametrize(
    "backend",
    [
        "jax",
        pytest.param("tensorflow", marks=pytest.mark.soak),
    ],
)
def test_under_mpiexec_two_hosts_train_the_model_of_one_device(tmp_path, backend):
    epochs, device = on_the_testbed("mpi", backend, [], tmp_path)
    assert (epochs, device) == ({"node1": "012", "node2": "012"}, "node1/cpu,node2/cpu")


def test_on_ray_a_new_host_takes_the_place_of_a_lost_one(tmp_path):
    epochs, device = on_the_testbed("ray", "jax", ["--hosts=1"], tmp_path)
    assert epochs == {"node1": "0112", "node2": "01", "node3": "12"}
    assert device == "node1/cpu,node3/cpu"
