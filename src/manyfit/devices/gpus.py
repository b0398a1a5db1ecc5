"""Lists the GPUs that this process would see, and picks those that the user has named."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Sequence

from manyfit.devices.nvml import Gpu, installed_gpus

Devices = str | int | Iterable[str | int] | None


def visible_gpus() -> list[Gpu]:
    """List the GPUs in the order in which a framework here would count them."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and chosen.strip() in ("", "-1"):
        return []
    installed = installed_gpus()
    if chosen is None:
        return [part for gpu in installed if gpu.answers for part in gpu.instances or [gpu]]
    return _select(installed, chosen)


def chosen_gpus(devices: Devices, among: Sequence[str] | None = None) -> dict[str, Gpu]:
    """Return the GPUs to use, by their names in the caller. For the CPU there are none.

    `among` has the UUIDs of those to choose from, if not the visible ones.
    """

    def candidates() -> list[Gpu]:
        if among is None:
            return visible_gpus()
        return _select(installed_gpus(), ",".join(among)) if among else []

    if devices is None:
        return {f"gpu:{index}": gpu for index, gpu in enumerate(candidates())}
    wanted = [devices] if isinstance(devices, str) or not isinstance(devices, Iterable) else devices
    wanted = list(wanted)
    if wanted == ["cpu"]:
        return {}
    if not wanted:
        raise ValueError('`devices` is empty. Pass "cpu" for no GPU, or None for all of them.')
    visible = candidates()
    chosen = {}
    for device in wanted:
        index = _index_of(device, visible)
        if index is None:
            raise ValueError(f"`devices` names {device!r}, but {_listing(visible)}")
        if f"gpu:{index}" in chosen:
            raise ValueError(
                f"`devices` names GPU {index} twice. To run several tasks on it, pass `per_gpu`."
            )
        chosen[f"gpu:{index}"] = visible[index]
    return chosen


def _index_of(device: str | int, visible: Sequence[Gpu]) -> int | None:
    if number := re.fullmatch(r"(?:gpu:)?(\d+)", str(device)):
        if "CUDA_VISIBLE_DEVICES" not in os.environ:  # Else the variable fixes the order.
            _warn_if_order_is_unknown(visible)
        return int(number[1]) if int(number[1]) < len(visible) else None
    gpu = _find_by_uuid(visible, device) if isinstance(device, str) and device else None
    return None if gpu is None else visible.index(gpu)


def _listing(visible: Sequence[Gpu]) -> str:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    under = "" if chosen is None else f" under CUDA_VISIBLE_DEVICES={chosen!r}"
    if not visible:
        return f'no GPU is visible{under}. Pass devices="cpu", or leave it out.'
    lines = [f"  {index}: {gpu.name} ({gpu.uuid})" for index, gpu in enumerate(visible)]
    return "\n".join([f"the GPUs visible{under} are:", *lines])


def _find_by_uuid(gpus: Sequence[Gpu], prefix: str) -> Gpu | None:
    matches = [gpu for gpu in gpus if gpu.uuid.startswith(prefix)]
    return matches[0] if len(matches) == 1 else None


def _select(installed: Sequence[Gpu], chosen: str) -> list[Gpu]:
    """Read `CUDA_VISIBLE_DEVICES` as CUDA does: a bad entry ends it, a repeated one empties it."""
    named = [part for gpu in installed for part in (gpu, *gpu.instances)]
    selected: list[Gpu] = []
    for entry in map(str.strip, chosen.split(",")):
        gpu = None
        if entry.startswith(("GPU-", "MIG-")):
            gpu = _find_by_uuid(named, entry)
        elif (index := re.match(r"\d+", entry)) and int(index[0]) < len(installed):
            _warn_if_order_is_unknown(installed)
            gpu = installed[int(index[0])]
        if gpu is None or not gpu.answers:
            break
        gpu = gpu.instances[0] if gpu.instances else gpu
        if gpu in selected:
            return []
        selected.append(gpu)
    return selected


def _warn_if_order_is_unknown(gpus: Sequence[Gpu]) -> None:
    """Warn if a GPU's number may mean another GPU to CUDA, which cannot be asked unstarted."""
    models = {gpu.name for gpu in gpus if gpu.answers}
    if len(models) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        warnings.warn(
            "This machine has GPUs of different models, which CUDA counts fastest first. manyfit "
            "counts as nvidia-smi does, so a number may mean another GPU. Set "
            "CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs, so that both agree.",
            stacklevel=1,
        )
