"""Whether a framework sees a GPU, and if not, why."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

TITLES = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}


class Diagnosis(NamedTuple):
    cause: str
    remedy: str


def gpus_seen(name: str) -> int:
    """How many GPUs an imported framework computes on. JAX starts its devices to tell."""
    module = sys.modules[name]
    if name == "tensorflow":
        return len(module.config.list_physical_devices("GPU"))
    if name == "jax":
        return sum(device.platform != "cpu" for device in module.local_devices())
    if os.environ.get("KERAS_TORCH_DEVICE") == "cpu" and "keras" in sys.modules:
        return 0
    return int(module.cuda.device_count()) if module.cuda.is_available() else 0


def has_cuda_build(name: str) -> bool:
    """Whether the installed JAX or PyTorch is made for CUDA. Neither is imported to tell."""
    package, files = ("jax_plugins", "*cuda*") if name == "jax" else ("torch", "lib/*torch_cuda*")
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    return any(any(Path(folder).glob(files)) for folder in folders or ())


def advice_on_import(error: str) -> str | None:
    """For the line of an error from importing Keras or a framework, where its cause is known."""
    if re.search(r"No module named '(keras|tensorflow|jax|torch)'", error):
        return (
            "Install it and a backend, as by `pip install keras jax`. Of several backends, the "
            "environment variable KERAS_BACKEND chooses one."
        )
    if "_tf_api_names" in error:
        return 'This TensorFlow does not work with this NumPy. Run `pip install "numpy<2.6"`.'
    return None


def diagnose(name: str) -> Diagnosis:
    """Why an imported framework sees none of the GPUs that the driver shows."""
    explain = {"tensorflow": _tensorflow, "jax": _jax, "torch": _torch}[name]
    return explain(sys.modules[name])


def _tensorflow(tf: Any) -> Diagnosis:
    install = "`pip install 'tensorflow[and-cuda]'`"
    if tf.test.is_built_with_cuda():
        return Diagnosis(
            "it could not load CUDA's libraries, or the driver is too old for them",
            f"Run {install}. With TF_CPP_MAX_VLOG_LEVEL=3 it logs which library it misses.",
        )
    return Diagnosis(
        f"version {tf.__version__} here is a build for the CPU",
        f"Replace it: {install}. On Windows, use WSL 2, or 2.10, the last version with GPUs there.",
    )


def _jax(jax: Any) -> Diagnosis:
    for option in ("jax_platforms", "jax_platform_name"):
        if (jax.config.values.get(option) or "").startswith("cpu"):
            return Diagnosis(
                f"{option.upper()}, or the option of that name, puts the CPU first", "Unset it."
            )
    install = "`pip install -U 'jax[cuda12]'`"
    if not has_cuda_build("jax"):
        return Diagnosis(
            f"version {jax.__version__} here is a build for the CPU, without the CUDA plugin",
            f"Run {install}. On Windows, use WSL 2.",
        )
    error = getattr(sys.modules.get("jax._src.xla_bridge"), "_backend_errors", {}).get("cuda")
    return Diagnosis(
        "its CUDA plugin did not start" + (f" ({error})" if error else ""),
        f"Run {install} for libraries that match, and see that LD_LIBRARY_PATH names no others.",
    )


def _torch(torch: Any) -> Diagnosis:
    install = "a build for your driver's CUDA, as https://pytorch.org/get-started shows"
    if torch.version.cuda is None:
        return Diagnosis(
            f"version {torch.__version__} here is a build for the CPU", f"Install {install}."
        )
    if torch.cuda.is_available():
        return Diagnosis("KERAS_TORCH_DEVICE=cpu keeps Keras off the GPU", "Unset it.")
    cause = f"its CUDA {torch.version.cuda} did not start"
    try:
        torch.cuda.init()
    except Exception as error:  # Unlike `is_available`, this says why.
        cause += f" ({error})"
    return Diagnosis(cause, f"Update the driver, or install {install}.")
