"""The engines' ways for a GPU, on the CPU. A stand-in plays CUDA's graphs."""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import kit
import manyfit
from kit import X, Y, here, mlp

pytestmark = pytest.mark.every_backend


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.usefixtures("compiles")
def test_data_that_fits_is_sent_once_and_other_data_is_sent_ahead(monkeypatch):
    from manyfit.training.batches import arrays, gpu_feed
    from manyfit.training.batches.arrays import ArrayBatches

    def gather(batches, rows):
        gathered.append((threading.current_thread().name, rows.size))
        return stock(batches, rows)

    def sweep(x, y):
        gathered.clear()
        options = {"rows": read_only(np.arange(69, 3, -1)), "class_weight": {0: 2.0}}
        return here(mlp, x, y, epochs=3, tuning={"upload_bytes": 40 * 36}, **options)[0].history

    gathered, stock = [], ArrayBatches.gather
    monkeypatch.setattr(ArrayBatches, "gather", gather)
    wanted, fixed = sweep(X, Y), (read_only(X), read_only(Y))
    monkeypatch.setattr(arrays, "is_on_a_gpu", lambda: True)
    size = 70 * 36
    gpu = SimpleNamespace(free=4 * size)
    monkeypatch.setattr(gpu_feed, "visible_gpus", lambda: [gpu])

    assert sweep(*fixed) == wanted
    assert [rows for _, rows in gathered[-2:]] == [40, 30]
    assert not gpu_feed.copies

    for room, data in ((size - 1, fixed), (size, (X, Y))):
        gpu.free = 4 * room
        assert sweep(*data) == wanted
        assert all(thread.startswith("manyfit-prefetch") for thread, _ in gathered[-6:])


@pytest.fixture
def graphs(monkeypatch):
    """As CUDA's, a graph runs no Python, and writes to the tensors that its capture has made."""
    kit.only_on("torch")
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    from manyfit.training.engines.torch import cuda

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

    made = type("Made", (list,), {"kind": Graph})()
    monkeypatch.setattr(cuda, "is_on_a_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock)
    for name in ("current_stream", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    return made


@pytest.mark.parametrize("engine", ["auto", "fused"])
@pytest.mark.usefixtures("compiles")
def test_steps_run_as_graphs(graphs, engine):
    options = {"epochs": 2, "batch_size": 16, "validation_data": (X[:32], Y[:32])}
    points = manyfit.grid(lr=[0.1, 0.01])
    last = here(mlp, X, Y, params=points, engine=engine, shuffle=False, **options)[-1]
    assert last.engine_reason.startswith({"auto": "many steps", "fused": "stacked"}[engine])
    assert graphs
    assert all(graph.replays > 2 for graph in graphs)
    kit.assert_matches(last, kit.stock(last, mlp, **options))


@pytest.mark.parametrize("fault", ["it does nothing", "it reads a seed"])
@pytest.mark.usefixtures("compiles")
def test_a_graph_that_differs_or_cannot_be_captured_is_not_used(graphs, monkeypatch, fault):
    import keras

    def build():
        return kit.classifier(keras.layers.Dropout(0.3, seed=1 if "seed" in fault else None))

    if "nothing" in fault:
        monkeypatch.setattr(graphs.kind, "replay", lambda self: None)
    (trial,) = here(build, X, Y, epochs=2, shuffle=False)
    assert trial.engine == "compiled"
    assert graphs
    kit.assert_matches(trial, kit.stock(trial, build, epochs=2))


@pytest.mark.usefixtures("compiles")
def test_a_stack_draws_each_members_masks_for_the_dropout_kernel_of_a_gpu(monkeypatch):
    kit.only_on("torch")
    import torch

    fused = {"torch": torch, "__name__": "torch.nn.functional"}  # Else it is the user's code.
    dropout = eval("lambda x, p, training, inplace: torch.native_dropout(x, p, training)[0]", fused)
    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    points = manyfit.grid(lr=[0.1, 0.01])
    last = here(mlp, X, Y, params=points, epochs=2, engine="fused", shuffle=False, repeats=2)[-1]
    assert last.engine_reason == "stacked into one program, in a group of 4"
    kit.assert_matches(last, kit.stock(last, mlp, epochs=2))
