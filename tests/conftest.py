import importlib.metadata
import os
import re
import signal
import tempfile

import pytest

from gpus import _stand_in_nvml, machine  # noqa: F401

os.environ.setdefault("KERAS_BACKEND", "jax")
if "MANYFIT_CACHE_DIR" not in os.environ:  # No test may find what another run has measured.
    _cache = tempfile.TemporaryDirectory(prefix="manyfit-tests-")
    os.environ["MANYFIT_CACHE_DIR"] = _cache.name
# A shell starts a background job with Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

#: These are written with `keras.ops`, which the Keras 2 of TensorFlow 2.12 lacks.
if importlib.metadata.version("keras").startswith("2."):
    collect_ignore_glob = ["corpus/*", "*/test_recorded_python.py", "*/test_widths.py"]
    collect_ignore_glob += ["*/test_rewrites.py", "*/test_tensorflow_as_on_a_gpu.py"]
    collect_ignore_glob += ["*/test_jax_rewrites.py", "*/test_tensorflow_sequences.py"]

_ENGINE_ERROR = re.compile(rb'"engine_reason": *"[^"]*((?:tracing|it) raised \w+)')


@pytest.fixture(autouse=True)
def _the_compiled_engine_falls_back_only_by_a_refusal(request, tmp_path):
    """An error in that engine gives a right model slowly, so no other check would fail."""
    yield
    if not request.node.get_closest_marker("engine_may_raise"):
        records = (file.read_bytes() for file in tmp_path.rglob("trial.json") if file.is_file())
        assert [found for text in records for found in _ENGINE_ERROR.findall(text)] == []
