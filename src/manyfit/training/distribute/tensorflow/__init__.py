"""Several GPUs on TensorFlow, without mirrored variables and without NCCL.

base      what both splits need: plain variables, and a step that is placed after it is traced
checking  the check of a call's rules, from inside a graph
graph     the device of each operation in a step
data      replicas
lockstep  replicas that exchange batch statistics
model     consecutive chunks of layers
"""

from __future__ import annotations

import contextlib

import tensorflow as tf

from manyfit.training.distribute.tensorflow.data import SplitData
from manyfit.training.distribute.tensorflow.model import SplitModel

__all__ = ["SplitData", "SplitModel", "devices", "simulate"]


def simulate(count: int) -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    parts = [tf.config.LogicalDeviceConfiguration()] * (count + 1)
    with contextlib.suppress(RuntimeError):  # It has started, and `devices` will be too few.
        tf.config.set_logical_device_configuration(cpu, parts)


def devices(count: int, *, simulated: bool) -> list[str]:
    """The last of the logical CPUs is left to stand for the host."""
    cpus, gpus = map(tf.config.list_logical_devices, ("CPU", "GPU"))
    return [device.name for device in (cpus[:-1] if simulated else gpus)][:count]
