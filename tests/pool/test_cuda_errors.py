"""A sticky CUDA error costs its worker and the task at fault. Only CUDA itself is a stand-in."""

import os
import sys
from types import SimpleNamespace

import pytest

from manyfit.devices.cuda_errors import is_sticky

ASSERT = "CUDA error: device-side assert triggered"


def use_cuda():
    if hasattr(sys, "has_lost_cuda"):
        raise RuntimeError(ASSERT)


def compute(item, faulty=(), *, is_caught=False):
    use_cuda()
    if item in faulty:
        sys.has_lost_cuda = True
        if not is_caught:
            use_cuda()
        cuda = SimpleNamespace(is_initialized=lambda: True, synchronize=use_cuda)
        sys.modules["torch.cuda"] = cuda
    return item


def outcomes(iterator):
    while True:
        try:
            yield next(iterator)
        except RuntimeError as error:
            yield str(error)
        except StopIteration:
            return


def test_the_next_task_gets_a_new_worker_after_a_sticky_error_only(lone):
    first = lone.apply(os.getpid)
    with pytest.raises(ZeroDivisionError):
        lone.apply(divmod, (1, 0))
    assert lone.apply(os.getpid) == first
    with pytest.raises(RuntimeError, match=ASSERT):
        lone.apply(compute, (1, [1]))
    assert lone.apply(compute, (2,)) == 2


@pytest.mark.parametrize("size", [5, 70])  # The items of a long chunk share their payload.
def test_the_other_items_of_a_chunk_keep_their_results(lone, size):
    faulty = (2, size - 1)
    found = lone.imap(lambda item: compute(item, faulty), range(size + 2), size)
    assert list(outcomes(found)) == [ASSERT if n in faulty else n for n in range(size + 2)]


def test_a_map_raises_the_error_when_all_items_have_run_once(lone, tmp_path):
    def task(item):
        with open(tmp_path / "log", "a") as log:
            log.write(str(item))
        return compute(item, [1])

    with pytest.raises(RuntimeError, match=ASSERT):
        lone.map(task, range(4), chunksize=4)
    assert (tmp_path / "log").read_text() == "0123"


@pytest.mark.parametrize("size", [4, 70])
def test_an_error_that_a_task_has_caught_spoils_no_other(lone, size):
    items = list(range(size + 1))
    assert lone.map(lambda n: compute(n, (1, size - 1), is_caught=True), items, size) == items


@pytest.mark.parametrize(
    ("text", "sticks"),
    [
        ("CUDA error: an illegal memory access was encountered", True),
        ("CUDA error: misaligned address", True),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(...)`", True),
        ("INTERNAL: Failed to complete all kernels launched on stream: CUDA_ERROR_ASSERT", True),
        ("Error polling for event status: failed to query event: CUDA_ERROR_LAUNCH_FAILED", True),
        ("GpuLaunchKernel(...) status: INTERNAL: unspecified launch failure", True),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", False),
        ("CUDA error: invalid configuration argument", False),
        ("The buffer has a misaligned address", False),
    ],
)
def test_sticky_errors_are_known_by_their_words_also_as_a_cause(text, sticks):
    outer, middle = ValueError("The layer failed."), KeyError("while cleaning up")
    outer.__cause__, middle.__context__ = middle, RuntimeError(text)
    assert is_sticky(outer) is is_sticky(middle.__context__) is sticks
