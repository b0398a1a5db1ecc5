import gc

import pytest

import manyfit
from leaks import nothing_left_behind
from manyfit.data import Segment


@pytest.fixture
def pool():
    with nothing_left_behind(), manyfit.Pool(2, devices="cpu") as pool:
        yield pool


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Lists the cache's entries, complete or not."""
    monkeypatch.setenv("MANYFIT_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: sorted(p for p in tmp_path.glob("cache/*/*") if p.suffix != ".lock")


@pytest.fixture
def memory_of(monkeypatch):
    """Makes this a machine with so many bytes of free memory."""

    def limit(size):
        for module in "allocation", "memory_or_disk":
            monkeypatch.setattr(f"manyfit.data.{module}.WORTH_CHECKING", 0)
        answer = (size, "on this machine")
        monkeypatch.setattr("manyfit.data.allocation.available_memory", lambda **_: answer)

    return limit


@pytest.fixture(autouse=True)
def _no_segments_from_earlier_tests():
    """Free the arrays of caught errors, since past a few dozen `load` gives plain arrays."""
    if Segment.count() > 16:
        gc.collect()
