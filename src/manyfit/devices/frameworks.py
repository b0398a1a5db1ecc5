"""Finds out whether a framework sees a GPU, and if not, why."""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

TITLES = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}
_INSTALL_TENSORFLOW = "`pip install 'tensorflow[and-cuda]'`"
_INSTALL_JAX = "`pip install -U 'jax[cuda12]'`"
_TORCH_BUILD = "a build for your driver's CUDA, as https://pytorch.org/get-started shows"
#: How to get a CUDA build in place of one for the CPU.
_UPGRADES = {
    "tensorflow": f"Replace it: {_INSTALL_TENSORFLOW}. On Windows, use WSL 2, or 2.10, the last "
    "version with GPUs there.",
    "jax": f"Run {_INSTALL_JAX}. On Windows, use WSL 2.",
    "torch": f"Install {_TORCH_BUILD}.",
}

_log = logging.getLogger("manyfit")


class Diagnosis(NamedTuple):
    cause: str
    remedy: str


def gpus_seen(name: str) -> int:
    """Count the GPUs that an imported framework computes on. JAX starts its devices to tell."""
    module = sys.modules[name]
    if name == "tensorflow":
        return len(module.config.list_physical_devices("GPU"))
    if name == "jax":
        return sum(device.platform != "cpu" for device in module.local_devices())
    if os.environ.get("KERAS_TORCH_DEVICE") == "cpu" and "keras" in sys.modules:
        return 0
    return int(module.cuda.device_count()) if module.cuda.is_available() else 0


def has_cuda_build(name: str) -> bool:
    """Tell whether the installed framework is built for CUDA, without importing it."""
    if name == "jax":
        from importlib.metadata import entry_points

        plugins = [plugin.name for plugin in entry_points(group="jax_plugins")]
        files = _files("jax_plugins", "*cuda*") + _files("jaxlib", "cuda/*.so")
        return bool(files) or any("cuda" in plugin for plugin in plugins)
    if name == "torch" and _files("torch", "lib/*torch_cuda*"):
        return True
    file, denial = {
        "torch": ("version.py", r"(?m)^cuda\b.*= None"),
        "tensorflow": ("python/platform/build_info.py", r"is_cuda_build\W+False"),
    }[name]
    denies = any(re.search(denial, path.read_text("utf-8")) for path in _files(name, file))
    return _is_installed(name) and not denies


def cpu_builds() -> frozenset[str]:
    """Return the frameworks that are installed without CUDA. On simulated GPUs there are none."""
    installed = () if gpus_are_simulated() else filter(_is_installed, TITLES)
    return frozenset(name for name in installed if not has_cuda_build(name))


def gpus_are_simulated() -> bool:
    """Tell whether logical CPU devices stand in for the GPUs of a stand-in driver."""
    return os.environ.get("MANYFIT_SIMULATED_GPUS") == "1"


@functools.cache
def tell_of_cpu_build(name: str) -> None:
    """Say once how to get the GPU. The advice is logged, since a warning may be set to raise."""
    _log.warning(
        "manyfit computes on the CPU, since the installed %s is a build without CUDA. To use the "
        'GPU: %s\nTo stay on the CPU without this message, pass devices="cpu".',
        TITLES[name],
        _UPGRADES[name],
    )


def _is_installed(package: str) -> bool:
    return bool(_files(package, "__init__.py"))


def _files(package: str, pattern: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # A stand-in that was made by hand.
        return []
    folders = spec.submodule_search_locations if spec else None
    return [file for folder in folders or () for file in Path(folder).glob(pattern)]


def advice_on_import(error: str) -> str | None:
    """Return the remedy for an error from importing Keras or a framework, if one is known."""
    if re.search(r"No module named '(keras|tensorflow|jax|torch)'", error):
        return (
            "Install it and a backend, as by `pip install keras jax`. Of several backends, the "
            "environment variable KERAS_BACKEND chooses one."
        )
    if "_tf_api_names" in error:
        return 'This TensorFlow does not work with this NumPy. Run `pip install "numpy<2.6"`.'
    return None


def diagnose(name: str) -> Diagnosis:
    """Explain why an imported framework sees none of the GPUs that the driver shows."""
    explain = {"tensorflow": _tensorflow, "jax": _jax, "torch": _torch}[name]
    return explain(sys.modules[name])


def _tensorflow(tf: Any) -> Diagnosis:
    if tf.test.is_built_with_cuda():
        return Diagnosis(
            "it could not load CUDA's libraries, or the driver is too old for them",
            f"Run {_INSTALL_TENSORFLOW}. With TF_CPP_MAX_VLOG_LEVEL=3 it logs which library it "
            "misses.",
        )
    return Diagnosis(
        f"version {tf.__version__} here is a build for the CPU",
        _UPGRADES["tensorflow"],
    )


def _jax(jax: Any) -> Diagnosis:
    for option in ("jax_platforms", "jax_platform_name"):
        if (jax.config.values.get(option) or "").startswith("cpu"):
            return Diagnosis(
                f"{option.upper()}, or the option of that name, puts the CPU first", "Unset it."
            )
    if not has_cuda_build("jax"):
        return Diagnosis(
            f"version {jax.__version__} here is a build for the CPU, without the CUDA plugin",
            _UPGRADES["jax"],
        )
    error = getattr(sys.modules.get("jax._src.xla_bridge"), "_backend_errors", {}).get("cuda")
    return Diagnosis(
        "its CUDA plugin did not start" + (f" ({error})" if error else ""),
        f"Run {_INSTALL_JAX} for libraries that match, and see that LD_LIBRARY_PATH names no "
        "others.",
    )


def _torch(torch: Any) -> Diagnosis:
    if torch.version.cuda is None:
        return Diagnosis(
            f"version {torch.__version__} here is a build for the CPU", _UPGRADES["torch"]
        )
    if torch.cuda.is_available():
        return Diagnosis("KERAS_TORCH_DEVICE=cpu keeps Keras off the GPU", "Unset it.")
    cause = f"its CUDA {torch.version.cuda} did not start"
    try:
        torch.cuda.init()
    except Exception as error:  # Unlike `is_available`, this says why.
        cause += f" ({error})"
    return Diagnosis(cause, f"Update the driver, or install {_TORCH_BUILD}.")
