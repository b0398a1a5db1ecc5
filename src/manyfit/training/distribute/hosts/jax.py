"""Runs a step on JAX as one program over the devices of all hosts.

The model's variables stay arrays of this host's first device. A step takes them as replicated
arrays of the whole gang, and gives back this device's part, without a copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from manyfit.training.distribute import patches
from manyfit.training.distribute.hosts.base import MultiHostDistribution
from manyfit.training.distribute.jax import simulate, without_distributions
from manyfit.training.spec.errors import SetupError
from manyfit.training.spec.gang import Membership


def join(membership: Membership, count: int, *, simulated: bool) -> JaxCommunicator:
    peers = membership.peers
    membership.reservation.close()
    jax.distributed.initialize(
        peers.addresses[0],
        len(peers.members),
        peers.rank,
        cluster_detection_method="deactivate",  # Under Slurm, JAX would choose a GPU itself.
        coordinator_bind_address=peers.addresses[0],
    )
    host, _ = peers.members[peers.rank]
    with patches.GLOO_COLLECTIVES.applied(lambda make: functools.partial(make, hostname=host)):
        if simulated:
            simulate(count)
        return JaxCommunicator(peers.rank, len(peers.members), count)


class JaxCommunicator:
    """The mesh of all members' devices."""

    def __init__(self, rank: int, size: int, count: int) -> None:
        self.rank, self.size = rank, size
        by_host = [jax.local_devices(process)[:count] for process in range(size)]
        self.devices = by_host[rank]
        mesh = Mesh(np.concatenate(by_host), ("rows",))
        self.whole = NamedSharding(mesh, PartitionSpec())
        self.by_rows = NamedSharding(mesh, PartitionSpec("rows"))
        self.replicas = mesh.size
        self._sum = jax.jit(lambda rows: rows.sum(0, "int32"), out_shardings=self.whole)

    def sum(self, values: Any) -> Any:
        rows = [values[None], *[np.zeros_like(values)[None]] * (len(self.devices) - 1)]
        of_all_hosts = self.assemble(rows, (self.replicas, len(values)), self.by_rows)
        return np.asarray(self._sum(of_all_hosts).addressable_data(0))

    def assemble(self, parts: list[Any], shape: tuple[int, ...], sharding: Any) -> Any:
        """Return an array of the whole gang, from a part for each device of this host."""
        placed = jax.device_put(parts, list(self.devices))
        return jax.make_array_from_single_device_arrays(shape, sharding, placed)


class SplitData(MultiHostDistribution):
    communicator: JaxCommunicator

    def __init__(self, communicator: JaxCommunicator) -> None:
        super().__init__()
        self.attach(communicator)
        #: The compiled steps, by phase and by whether all members run them.
        self._programs: dict[str, dict[bool, Any]] = {"train": {}, "test": {}}
        #: The last step's state, by the id of each part that was given out.
        self._given: dict[int, tuple[Any, Any]] = {}

    def building(self) -> AbstractContextManager[Any]:
        return without_distributions()

    def adopt(self, model: Any) -> None:
        if model.run_eagerly:
            raise SetupError(
                "JAX divides only a compiled step among hosts. Leave out `run_eagerly=True`, or "
                "`hosts_per_task`."
            )
        self.model = model
        self.reset_step_functions()
        self.wrap_method(patches.TRAIN_STEP, functools.partial(self._step, "train"))
        self.wrap_method(patches.TEST_STEP, functools.partial(self._step, "test"))
        self.keep_in_step()

    def make_function(self, phase: str, make: Callable[[], Any]) -> Any:
        """Make Keras's loop around the steps without compiling it, since `_step` compiles each."""
        self._programs[phase].clear()
        attributes = vars(self.model)
        before, attributes["_jit_compile"] = attributes["_jit_compile"], False
        try:
            return make()
        finally:
            attributes["_jit_compile"] = before

    def _step(self, phase: str, method: Callable[..., Any], state: Any, data: Any) -> Any:
        programs = self._programs[phase]
        if self.is_collective not in programs:
            programs[self.is_collective] = self._compile(method)
        program = programs[self.is_collective]
        if not self.is_collective:
            return program(state, data)
        state, data = jax.tree.map(self._replicate, state), jax.tree.map(self._divide, data)
        self._given = {}
        return jax.tree.map(self._own_part, program(state, data))

    def _compile(self, method: Callable[..., Any]) -> Any:
        if not self.is_collective:
            return jax.jit(functools.partial(method), donate_argnums=0)

        def by_rows(array: Any) -> Any:
            """Split an array by rows. Inside a program the shares may be uneven."""
            rows = self.communicator.by_rows
            return jax.lax.with_sharding_constraint(array, rows) if array.ndim else array

        def step(state: Any, data: Any) -> Any:
            return method(state, jax.tree.map(by_rows, data))

        return jax.jit(step, donate_argnums=0, out_shardings=self.communicator.whole)

    def _replicate(self, array: Any) -> Any:
        if id(array) in self._given:
            return self._given[id(array)][1]
        copies = [array] * len(self.communicator.devices)
        return self.communicator.assemble(copies, array.shape, self.communicator.whole)

    def _divide(self, array: Any) -> Any:
        """Split a batch by rows. One that does not divide goes whole, and the step splits it."""
        communicator = self.communicator
        if array.ndim == 0 or len(array) % communicator.replicas:
            return self._replicate(array)
        shares = communicator.by_rows.addressable_devices_indices_map(array.shape)
        parts = [array[shares[device]] for device in communicator.devices]
        return communicator.assemble(parts, array.shape, communicator.by_rows)

    def _own_part(self, array: Any) -> Any:
        part = array.addressable_data(0)
        self._given[id(part)] = part, array
        return part
