"""The engines' ways for a GPU, on the CPU. A stand-in plays CUDA's graphs."""

import contextlib
import os
import re
import sys
import threading
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import kit
import manyfit
from kit import X, Y, here, mlp

pytestmark = [pytest.mark.every_backend, pytest.mark.usefixtures("compiles")]

#: On TensorFlow, XLA takes seconds for each program.
sweeps = pytest.mark.soak if os.environ["KERAS_BACKEND"] == "tensorflow" else pytest.mark.oracle

RATES = manyfit.grid(lr=np.geomspace(1e-3, 1e-1, 8).tolist())
#: Four whole batches, and a last one.
OPTIONS = {"epochs": 3, "batch_size": 16, "validation_data": kit.VALIDATION}


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Switches the ways for a GPU on. It has the `free` bytes, and the `counts` from now on."""
    from manyfit.system.counts import counts
    from manyfit.training.batches import gpu_feed
    from manyfit.training.engines import compiled, programs, selection  # noqa: F401

    compiled._backends_class()
    for name, module in list(sys.modules.items()):
        if name.startswith("manyfit.training.") and hasattr(module, "is_on_a_gpu"):
            monkeypatch.setattr(module, "is_on_a_gpu", lambda: True)
    gpu = SimpleNamespace(free=16 << 30, counts=counts, graphs=[])
    monkeypatch.setenv("MANYFIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(gpu_feed, "visible_gpus", lambda: [gpu])
    monkeypatch.setattr(gpu_feed, "room_for_steps", gpu_feed.room_for_steps.__wrapped__)
    monkeypatch.setattr(programs.programs, "_kept", type(programs.programs._kept)())
    if kit.backend() == "torch":
        gpu.Graph = _stand_in_for_cuda(monkeypatch, gpu.graphs)
    if kit.backend() == "tensorflow":  # Keras takes XLA only where there is a GPU.
        monkeypatch.setattr("keras.Model._resolve_auto_jit_compile", lambda model: True)
    counts.clear()
    return gpu


def _stand_in_for_cuda(monkeypatch, made):
    """As CUDA's, a graph runs no Python, and writes to the tensors that its capture has made."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Graph(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.calls, self.replays = [], 0
            made.append(self)

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default):
                raise RuntimeError("operation not permitted when stream is capturing")
            self.calls.append((op, args, kwargs or {}, op(*args, **kwargs or {})))
            return self.calls[-1][-1]

        def replay(self):
            self.replays += 1
            for op, args, kwargs, results in self.calls:
                pairs = zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True)
                for old, new in pairs:
                    if old is not None and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", mock.Mock(), raising=False)
    for name in ("current_stream", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    return Graph


@pytest.fixture
def race(monkeypatch):
    """Every group races. A CPU's timing says nothing, so the stack `wins` or not as it is told."""
    from manyfit.training.engines import benchmark

    def measure(members, shape, measure=benchmark.measure):
        race.widths.append(shape.width)
        return measure(members, shape)._replace(alone=1.0, stacked=1.0 if race.wins else 1e9)

    race = SimpleNamespace(wins=True, widths=[], tuning={"steps_to_try_stacking": {"gpu": 1}})
    monkeypatch.setattr(benchmark, "measure", measure)
    return race


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def assert_like_stock(trial, build=mlp, x=X, y=Y, **options):
    kit.assert_matches(trial, kit.stock(trial, lambda: build(**trial.params), x, y, **options))


@sweeps
def test_data_that_fits_is_sent_once_and_other_data_is_sent_ahead(gpu, monkeypatch):
    from manyfit.training.batches import arrays, gpu_feed

    def gather(batches, rows, stock=arrays.ArrayBatches.gather):
        gathered.append((threading.current_thread().name, rows.size))
        return stock(batches, rows)

    def sweep(x, y):
        gathered.clear()
        options = {"rows": read_only(np.arange(69, 3, -1)), "class_weight": {0: 2.0}}
        return here(mlp, x, y, epochs=3, tuning={"upload_bytes": 40 * 36}, **options)[0].history

    gathered, size = [], 70 * 36
    monkeypatch.setattr(arrays.ArrayBatches, "gather", gather)
    gpu.free = 4 * size
    wanted = sweep(X, Y)
    assert [rows for _, rows in gathered[-2:]] == [40, 30]
    assert not gpu_feed.copies

    monkeypatch.setattr(arrays, "_MOST_BYTES_TO_WATCH", Y.nbytes)
    for room, x in ((size - 1, read_only(X)), (size, X)):
        gpu.free = 4 * room
        assert sweep(x, Y) == wanted
        assert all(thread.startswith("manyfit-prefetch") for thread, _ in gathered[-6:])


@pytest.mark.soak
def test_labels_that_a_callback_changes_are_sent_again(gpu):
    import keras

    y = Y.copy()
    relabel = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: y.fill(0))
    (trial,) = here(mlp, lambda: X, lambda: y, epochs=3, callbacks=lambda: [relabel], shuffle=False)
    assert gpu.counts["copies of the data"] == 2
    model = kit.stock(trial, mlp)
    model.fit(X, 0 * Y, epochs=2, shuffle=False, verbose=0)
    kit.assert_same_weights(trial.load_model(), model)


@sweeps
def test_a_sweep_is_one_stack_whose_costs_do_not_grow_with_its_members(gpu, race):
    trials = here(mlp, X, Y, params=RATES, shuffle=False, tuning=race.tuning, **OPTIONS)
    assert {kit.way_of(trial) for trial in trials} == {"stacked into one program, in a group of 8"}
    assert race.widths == [8]
    assert gpu.counts["copies of the data"] == 2
    assert gpu.counts["programs"] <= 6  # Whole, last and stacked batches, in two phases.
    assert gpu.counts["graphs"] == len(gpu.graphs) <= 6
    assert gpu.counts["uploads"] <= 4 + 2 + 3 * 4 + 2  # The data, the race, and rows of epochs.
    assert_like_stock(trials[-1], **OPTIONS)


@sweeps
def test_a_worker_takes_no_members_for_a_stack_that_loses(gpu, race):
    race.wins = False
    trials = here(mlp, X, Y, params=RATES[:4], shuffle=False, tuning=race.tuning, **OPTIONS)
    assert {trial.engine for trial in trials} == {"compiled"}
    assert race.widths == [4]
    assert gpu.counts["programs"] <= 5
    for trial in trials[::3]:  # They have played one graph in turn.
        assert_like_stock(trial, **OPTIONS)


@pytest.mark.soak
def test_a_stack_is_as_wide_as_the_gpus_memory_allows(gpu, race):
    def widths(batch_size):
        race.widths.clear()
        x, y = (np.concatenate([part] * 30) for part in (X, Y))
        here(mlp, x, y, params=RATES, batch_size=batch_size, tuning=race.tuning)
        return race.widths

    race.wins, gpu.free = False, 16 << 20
    assert widths(16) == [8]
    assert widths(256) in ([], [2], [4])  # The activations count.


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["folds", "widths", "stream", "frozen part"])
def test_other_sweeps_are_stacked_and_counted_too(gpu, race, kind):
    import keras

    class Stream(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, n):
            return X[16 * n :][:16], Y[16 * n :][:16]

    def build(lr, units=8):
        first = keras.layers.Dense(units, "tanh", trainable=kind != "frozen part")
        model = keras.Sequential([keras.Input((6,)), first, keras.layers.Dense(3, "softmax")])
        model.compile(keras.optimizers.Adam(lr), kit.LOSS)
        return model

    points, data, options = RATES[:4], (X, Y), {"epochs": 3, "batch_size": 16}
    if kind == "widths":
        points = manyfit.grid(lr=[0.1, 0.01], units=[5, 7])
    if kind == "stream":
        data, options = (Stream(), None), {"epochs": 3}
    more = {"folds": 2} if kind == "folds" else {}
    trials = here(build, *data, params=points, shuffle=False, tuning=race.tuning, **options, **more)
    assert {trial.engine for trial in trials} == {"fused"}
    assert gpu.counts["copies of the data"] <= 1 + (kind == "widths")  # One for each group.
    assert gpu.counts["programs"] <= 6
    assert gpu.counts["graphs"] <= 6
    if kind == "folds":
        held = trials[-1].validation_rows
        data = np.delete(X, held, 0), np.delete(Y, held)
        options["validation_data"] = X[held], Y[held]
    assert_like_stock(trials[-1], build, *data, **options)


@pytest.mark.parametrize("loops", [pytest.param(False, marks=pytest.mark.soak), True])
def test_on_jax_no_step_waits_for_the_gpu(gpu, monkeypatch, loops):
    kit.only_on("jax")
    import keras

    from manyfit.training.engines.jax import gpu_loop

    def compiled(lowered, options):
        texts.append((program := lowered.compile()).as_text())
        return program

    texts, x = [], X[:64].copy()
    x[40] = np.nan
    monkeypatch.setattr(gpu_loop, "compiled", compiled)
    monkeypatch.setattr(gpu_loop, "_STEPS_TO_LOOP", 1 if loops else 100)
    options = {"batch_size": 16, "callbacks": [keras.callbacks.TerminateOnNaN()], "shuffle": False}
    (trial,) = here(kit.classifier, x, Y[:64], tuning={"longest_chunk": 4}, **options)
    assert int(trial.load_model().optimizer.iterations) == 3
    assert [text.count(" while(") for text in texts] == [0, 1][: 1 + loops]
    assert [text.count("known_trip_count") for text in texts] == [0, 1][: 1 + loops]


@sweeps
def test_on_jax_a_stacks_step_for_cuda_has_no_loop_over_steps_or_members(gpu, monkeypatch):
    kit.only_on("jax")
    import jax

    def lower(traced, stock=jax.stages.Traced.lower, **options):
        texts.append(stock(traced, lowering_platforms=("cuda",)).as_text())
        return stock(traced, **options)

    texts = []
    monkeypatch.setattr(jax.stages.Traced, "lower", lower)
    here(mlp, X[:64], Y[:64], params=RATES[:4], engine="fused")
    (stack,) = (text for text in texts if "dot_general" in text and "tensor<4x6x" in text)
    assert not re.search("stablehlo.(while|case|if)|callback", stack)


@pytest.mark.parametrize("fault", ["it does nothing", "it reads a seed"])
def test_a_graph_that_differs_or_cannot_be_captured_is_not_used(gpu, monkeypatch, fault):
    kit.only_on("torch")
    import keras

    def build():
        return kit.classifier(keras.layers.Dropout(0.3, seed=1 if "seed" in fault else None))

    if "nothing" in fault:
        monkeypatch.setattr(gpu.Graph, "replay", lambda self: None)
    (trial,) = here(build, X, Y, epochs=2, batch_size=8, shuffle=False)
    assert trial.engine == "compiled"
    assert [name for name in gpu.counts if name.startswith("graphs")] == [
        "graphs refused, since "
        + (
            "it gave another result than the step"
            if "nothing" in fault
            else "operation not permitted when stream is capturing"
        )
    ]
    assert_like_stock(trial, build, epochs=2, batch_size=8)


@sweeps
def test_a_graph_reads_the_constants_and_the_views_of_the_model_that_it_plays(gpu):
    kit.only_on("torch")
    import keras

    def build(shift):
        scaler = keras.layers.Normalization()
        scaler.adapt(X + shift)
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(6), scaler])
        model.add(keras.layers.Dense(3, "softmax"))
        model.compile("adam", kit.LOSS)
        return model

    options = {"epochs": 2, "batch_size": 8}
    for trial in here(build, X, Y, params=manyfit.grid(shift=[0, 3]), shuffle=False, **options):
        assert_like_stock(trial, build, **options)
    assert gpu.counts["graphs"]


@sweeps
def test_a_stack_draws_masks_once_for_each_seed_with_the_kernel_of_a_gpu(gpu, monkeypatch):
    kit.only_on("torch")
    import torch

    from manyfit.training.engines.torch.passes import stacking

    def draw(mask, into, stock=stacking._Mask.draw):
        draws[mask.operation] += 1
        stock(mask, into)

    fused = {"torch": torch, "__name__": "torch.nn.functional"}  # Else it is the user's code.
    dropout = eval("lambda x, p, training, inplace: torch.native_dropout(x, p, training)[0]", fused)
    draws, options = Counter(), {"epochs": 2, "batch_size": 8}
    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    monkeypatch.setattr(stacking._Mask, "draw", draw)
    trials = here(mlp, X, Y, params=RATES[:3], engine="fused", shuffle=False, repeats=2, **options)
    assert draws == {torch.ops.aten.native_dropout.default: 1 + 2 * 2 * 8}  # One is a check.
    for trial in trials[-2:]:
        assert trial.engine_reason == "stacked into one program, in a group of 6"
        assert_like_stock(trial, **options)


@pytest.mark.parametrize(("error", "agrees"), [(0, True), (0.1, False), (np.nan, False)])
def test_a_step_that_differs_from_itself_is_held_to_its_own_noise(error, agrees):
    kit.only_on("torch")
    import torch

    from manyfit.training.engines.torch.undoing import reproduces, tried

    def step(error=0, noise=1e-6):
        state[0].add_(1 + error + torch.tensor(generator.normal(0, noise, 100)))

    state, generator = [torch.zeros(100, dtype=torch.float64)], np.random.default_rng(0)
    assert reproduces(step, state, tried(lambda: step(error), state)) == agrees
    assert not reproduces(lambda: step(noise=0), state, tried(step, state))


def test_a_tape_takes_a_storage_from_the_tensor_that_has_it():
    kit.only_on("torch")
    import torch

    from manyfit.training.engines.torch.recording import Recording
    from manyfit.training.engines.torch.tape import Tape

    weights = torch.ones(4)
    with Tape([weights], [], 1 << 20) as tape:  # As cuDNN does with the weights of an LSTM.
        total = torch.empty(0).set_((2 * weights).untyped_storage()).sum()
    step = Recording.of(tape.script([total]), keeps_workspaces=False).bound()
    assert step([3 * weights], []) == [24]


def test_on_jax_a_program_whose_compiling_has_failed_is_compiled_again(gpu):
    kit.only_on("jax")
    from manyfit.training.engines.jax.compiling import compiled

    lowered = mock.Mock(**{"compile.side_effect": [MemoryError, MemoryError, abs]})
    program = compiled(lowered, {})
    with pytest.raises(MemoryError):
        program(-1)
    assert (program(-1), program(-2)) == (1, 2)


def test_on_jax_programs_are_kept_on_the_disk_for_a_week(tmp_path, monkeypatch):
    kit.only_on("jax")
    import jax

    from manyfit.training.engines.jax.compiling import with_a_cache

    monkeypatch.setenv("MANYFIT_CACHE_DIR", str(tmp_path))
    with with_a_cache():
        jax.jit(lambda x: 3 * x + 1)(1.0)
    assert jax.config.jax_compilation_cache_dir is None
    (file,) = tmp_path.glob("programs*/*")
    for days in (6, 8):
        os.utime(file, (0, time.time() - days * 24 * 3600))
        with with_a_cache():
            assert file.exists() == (days < 7)


@pytest.mark.soak
def test_a_group_keeps_its_stacks_where_the_cache_has_no_room_for_them(gpu, monkeypatch):
    from manyfit.training.engines.programs import programs

    monkeypatch.setattr(programs, "_most", 1)
    counts = []
    for epochs in (1, 3):
        gpu.counts.clear(), programs._kept.clear()
        here(mlp, X, Y, params=RATES[:2], engine="fused", **OPTIONS | {"epochs": epochs})
        counts.append(gpu.counts["programs"])
    assert counts[0] == counts[1]


@pytest.mark.soak
def test_each_trial_has_the_precision_that_its_builder_has_set(gpu):
    kit.only_on("torch")
    import torch

    def build(precision):
        torch.set_float32_matmul_precision(precision)
        return mlp()

    def after(model):
        return {"is_exact": torch.get_float32_matmul_precision() == "highest"}

    points = manyfit.grid(precision=["high", "highest"])
    trials = here(build, X, Y, params=points, batch_size=7, after=after, engine="fused")
    assert [trial.metrics["is_exact"] for trial in trials] == [False, True]
    assert gpu.counts["graphs"] == 2
    here(build, X, Y, params=points[:1])
    assert torch.get_float32_matmul_precision() == "highest"
