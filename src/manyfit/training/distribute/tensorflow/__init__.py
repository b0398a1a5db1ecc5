"""Distributes a model over GPUs on TensorFlow, without mirrored variables and without NCCL.

base      what both splits need: plain variables, building by tracing, and rows of any tensor
data      replicas
checking  the check of a call's rules, from inside a graph
lockstep  replicas that exchange batch statistics
model     consecutive stages of layers
graph     the device of each operation in a step
"""

from __future__ import annotations

import contextlib

import tensorflow as tf

from manyfit.training.distribute.tensorflow.data import SplitData
from manyfit.training.distribute.tensorflow.model import SplitModel

__all__ = ["SplitData", "SplitModel", "devices", "simulate"]


def simulate(count: int) -> None:
    """Divide the CPU into a logical device for each of `count` GPUs, and one for the host."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    parts = [tf.config.LogicalDeviceConfiguration()] * (count + 1)
    with contextlib.suppress(RuntimeError):  # TensorFlow has started, and has too few devices.
        tf.config.set_logical_device_configuration(cpu, parts)


def devices(count: int, *, simulated: bool) -> list[str]:
    """Return the names of up to `count` GPUs, or of the logical CPUs that stand for them."""
    cpus, gpus = map(tf.config.list_logical_devices, ("CPU", "GPU"))
    return [device.name for device in (cpus[:-1] if simulated else gpus)][:count]
