"""What a pool promises on any cluster. The fixture `cluster` has two hosts of one worker."""

import gc
import importlib
import os
import queue
import signal
import sys
import time

import numpy as np
import psutil
import pytest
from cluster_kit import afar

import manyfit
from leaks import eventually, shared_memory_of
from manyfit.cluster.host_channel import PACKET_BYTES
from manyfit.pool import PoolSlots

MIB = 2**20


class OnAnyCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls, cluster):
        with manyfit.Pool(2, cluster=cluster.name, initializer=os.umask, initargs=(0o27,)) as pool:
            yield pool

    def test_tasks_run_on_both_hosts_after_the_initializer(self, pool):
        assert pool.map(lambda n: n * n, range(50)) == [n * n for n in range(50)]
        assert [placement.is_remote for placement in PoolSlots(pool).placements] == [False, True]
        assert afar(pool, os.umask, 0o27) == 0o27

    def test_an_error_arrives_as_itself_with_its_source(self, pool):
        def fail():
            raise KeyError("from afar")

        with pytest.raises(KeyError, match="from afar") as caught:
            afar(pool, fail)
        assert 'raise KeyError("from afar")' in str(caught.value.__cause__)

    def test_output_comes_before_the_result(self, pool, capsys):
        afar(pool, lambda: (os.write(1, b"out"), print("err", file=sys.stderr)))
        assert tuple(capsys.readouterr()) == ("out\n", "err\n")

    def test_a_death_names_its_host_and_last_words_and_the_pool_goes_on(self, pool):
        def die():
            print("farewell", file=sys.stderr)
            os.kill(os.getpid(), signal.SIGKILL)

        with pytest.raises(manyfit.WorkerDied, match=r"(?s)on \S+/cpu.*SIGKILL.*farewell"):
            afar(pool, die)
        assert afar(pool, abs, -1) == 1

    def test_the_rest_of_a_chunk_outlives_a_death_and_nothing_runs_twice(self, pool, capsys):
        def item(n):
            print(n)
            if n % 4 == 1:
                os._exit(3)

        with pytest.raises(manyfit.WorkerDied, match=r"of item \d+ "):
            pool.map(item, range(16), chunksize=4)
        # Polling `readouterr` would lose a line that comes while it empties the buffer.
        assert eventually(lambda: len(sys.stdout.getvalue().split()) >= 16)
        assert sorted(map(int, capsys.readouterr().out.split())) == list(range(16))

    def test_data_crosses_once_and_again_only_where_it_was_written_to(self, pool, cluster):
        x = manyfit.share(np.ones(24 * MIB, np.uint8))
        afar(pool, abs, 0)
        before = cluster.bytes_sent()
        for _ in range(3):
            assert afar(pool, np.sum, x) == x.size
        first = cluster.bytes_sent()
        assert x.nbytes <= first - before < 1.1 * x.nbytes
        x[-5:] = 3
        assert afar(pool, np.sum, x[::-1]) == x.size + 10
        assert cluster.bytes_sent() - first < 2 * MIB

    def test_only_the_part_of_a_mapped_file_that_is_used_crosses(self, pool, cluster, tmp_path):
        x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (64 * MIB,))
        before = cluster.bytes_sent()
        for value in (1, 2):
            x[40 * MIB : 41 * MIB] = value
            assert afar(pool, np.sum, x[40 * MIB : 41 * MIB]) == value * MIB
        assert cluster.bytes_sent() - before < 8 * MIB

    def test_a_host_frees_what_the_caller_has_dropped(self, pool):
        def held_by_the_agent():
            return len(shared_memory_of([psutil.Process().parent().ppid()]))

        gc.collect()
        before = afar(pool, held_by_the_agent)
        x = manyfit.share(np.ones(1000))
        afar(pool, len, x)
        assert afar(pool, held_by_the_agent) == before + 1
        del x
        assert eventually(lambda: not gc.collect() and afar(pool, held_by_the_agent) <= before)

    def test_plain_arrays_are_the_tasks_own_and_results_of_any_size_come_back(self, pool):
        x = np.arange(PACKET_BYTES // 2, dtype=np.float32)
        np.testing.assert_array_equal(afar(pool, lambda: np.multiply(x, 2, out=x)), x * 2)
        assert afar(pool, lambda: x[-1]) == x[-1]
        shared = manyfit.share(x)
        assert np.shares_memory(afar(pool, lambda: shared[5:]), shared)

    def test_modules_go_out_and_an_edit_follows(self, pool, tmp_path, monkeypatch):
        (tmp_path / "lazily").mkdir()
        (tmp_path / "lazily" / "inner.py").write_text("VALUE = 10\n")
        source = "def value():\n    from lazily import inner\n    return inner.VALUE + {}\n"
        (tmp_path / "travelling.py").write_text(source.format(1))
        monkeypatch.syspath_prepend(tmp_path)
        try:
            module = importlib.import_module("travelling")
            assert afar(pool, module.value) == 11
            (tmp_path / "travelling.py").write_text(source.format(100))
            assert afar(pool, importlib.reload(module).value) == 110
        finally:
            del sys.modules["travelling"]

    def test_variables_travel_unless_they_describe_a_host(self, pool, monkeypatch):
        monkeypatch.setenv("EXPERIMENT", "seven")
        monkeypatch.setenv("XDG_DATA_HOME", "/only/here")
        variables = afar(pool, lambda: dict(os.environ))
        assert variables["EXPERIMENT"] == "seven"
        assert variables.get("XDG_DATA_HOME") != "/only/here"
        assert not [name for name in variables if name.startswith(("PMI_", "PMIX_", "OMPI_"))]

    def test_a_data_set_in_the_caller_is_read_through_the_tunnel(self, pool):
        from manyfit.training.batches.pipeline import BatchReader, PassRequest, sources
        from manyfit.training.batches.pipeline.server import Pipeline

        def read(client):
            reader = BatchReader(client)
            try:
                return [int(x.sum()) for x, _ in reader.read(PassRequest())]
            finally:
                reader.disconnect()

        batches = ((np.full((4, 100_000), n), np.zeros(4)) for n in range(5))
        pipeline = Pipeline(sources.OneShot(batches))
        try:
            assert afar(pool, read, pipeline.client) == [400_000 * n for n in range(5)]
        finally:
            pipeline.close()

    def test_a_cancelled_task_is_killed_on_its_host(self, pool):
        inbox = queue.SimpleQueue()
        task = PoolSlots(pool).open_session(
            1, lambda port: (port.send(os.getpid()), time.sleep(600)), inbox.put
        )
        pid = inbox.get()
        task.abort()
        assert isinstance(inbox.get().error, manyfit.WorkerDied)
        assert not afar(pool, lambda: psutil.pid_exists(pid))
