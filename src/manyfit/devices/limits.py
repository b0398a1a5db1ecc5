"""Puts a limit on GPU memory in environment variables. JAX reads them; a worker tells the rest."""

from __future__ import annotations

from collections.abc import Mapping

from manyfit.devices.defaults import GROW_ON_DEMAND

LIMIT_VARIABLE = "MANYFIT_GPU_MEMORY_LIMIT"
#: The present name and the older one. JAX refuses to start with both.
JAX_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
#: Each of these can choose an allocator that keeps to no limit.
_ALLOCATORS = (
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "TF_GPU_ALLOCATOR",
    "TF_FORCE_UNIFIED_MEMORY",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
)


def growth(inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for growth on demand, with the user's values in canonical spelling."""
    given = {name: (inherited.get(name) or value).lower() for name, value in GROW_ON_DEMAND.items()}
    return {name: {"0": "false", "1": "true"}.get(value, value) for name, value in given.items()}


def limited(environment: Mapping[str, str], limit: int, total: int | None) -> dict[str, str]:
    """Return `environment` for a process that may take `limit` bytes of GPUs of `total` bytes."""
    dropped = (*JAX_FRACTIONS, *_ALLOCATORS)
    kept = {name: value for name, value in environment.items() if name not in dropped}
    fraction = {JAX_FRACTIONS[0]: repr(min(1.0, limit / total))} if total else {}
    return {**kept, **GROW_ON_DEMAND, **fraction, LIMIT_VARIABLE: str(int(limit))}


def limit_in(environment: Mapping[str, str]) -> int | None:
    return int(environment[LIMIT_VARIABLE]) if LIMIT_VARIABLE in environment else None


def fraction_in(environment: Mapping[str, str]) -> float | None:
    return float(environment[JAX_FRACTIONS[0]]) if JAX_FRACTIONS[0] in environment else None
