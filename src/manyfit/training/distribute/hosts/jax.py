"""On JAX a step is one program over the devices of all hosts, as it is over those of one.

The model's variables stay arrays of this host's first device. A step takes them as replicated
arrays of the whole gang, and gives back this device's part, without a copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.lib import _jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from manyfit.training.distribute.base import Block
from manyfit.training.distribute.hooks import wrapping
from manyfit.training.distribute.hosts.together import Together
from manyfit.training.distribute.jax import simulate, without_distributions
from manyfit.training.spec.errors import SetupError
from manyfit.training.spec.gang import GangRank


def join(seat: GangRank, count: int, *, simulated: bool) -> Group:
    roster = seat.roster
    seat.reservation.close()
    jax.distributed.initialize(
        roster.addresses[0],
        len(roster.members),
        roster.rank,
        cluster_detection_method="deactivate",  # Under Slurm it would choose a GPU by itself.
        coordinator_bind_address=roster.addresses[0],
    )
    host, _ = roster.members[roster.rank]
    # Else Gloo listens on whatever the host's name stands for.
    with wrapping(_jax, "make_gloo_tcp_collectives", lambda make, **k: make(**k, hostname=host)):
        if simulated:
            simulate(count)
        return Group(roster.rank, len(roster.members), count)


class Group:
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
        distribution = self.assemble(rows, (self.replicas, len(values)), self.by_rows)
        return np.asarray(self._sum(distribution).addressable_data(0))

    def assemble(self, parts: list[Any], shape: tuple[int, ...], sharding: Any) -> Any:
        """From a part for each device of this host."""
        placed = jax.device_put(parts, list(self.devices))
        return jax.make_array_from_single_device_arrays(shape, sharding, placed)


class SplitData(Together):
    group: Group

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.sit_in(group)
        #: By phase, and whether all members run it.
        self._programs: dict[str, dict[bool, Any]] = {"train": {}, "test": {}}
        #: The last step's state, by the id of each part that was given out.
        self._given: dict[int, tuple[Any, Any]] = {}

    def building(self) -> Block:
        return without_distributions()

    def adopt(self, model: Any) -> None:
        if model.run_eagerly:
            raise SetupError(
                "JAX divides only a compiled step among hosts. Leave out `run_eagerly=True`, or "
                "`hosts_per_task`."
            )
        self.model = model
        self.forget_functions()
        for phase in self._programs:
            self.surround(f"{phase}_step", functools.partial(self._step, phase))
        self.keep_in_step()

    def make_function(self, phase: str, make: Callable[[], Any]) -> Any:
        """Keras's loop around the steps is not compiled, since `_step` compiles each."""
        self._programs[phase].clear()
        attributes = vars(self.model)
        before, attributes["_jit_compile"] = attributes["_jit_compile"], False
        try:
            return make()
        finally:
            attributes["_jit_compile"] = before

    def _step(self, phase: str, method: Callable[..., Any], state: Any, data: Any) -> Any:
        programs = self._programs[phase]
        if self.is_together not in programs:
            programs[self.is_together] = self._compile(method)
        program = programs[self.is_together]
        if not self.is_together:
            return program(state, data)
        state, data = jax.tree.map(self._replicate, state), jax.tree.map(self._divide, data)
        self._given = {}
        return jax.tree.map(self._own_part, program(state, data))

    def _compile(self, method: Callable[..., Any]) -> Any:
        if not self.is_together:
            return jax.jit(functools.partial(method), donate_argnums=0)

        def by_rows(array: Any) -> Any:
            """Inside a program the shares may be uneven."""
            rows = self.group.by_rows
            return jax.lax.with_sharding_constraint(array, rows) if array.ndim else array

        def step(state: Any, data: Any) -> Any:
            return method(state, jax.tree.map(by_rows, data))

        return jax.jit(step, donate_argnums=0, out_shardings=self.group.whole)

    def _replicate(self, array: Any) -> Any:
        if id(array) in self._given:
            return self._given[id(array)][1]
        group = self.group
        return group.assemble([array] * len(group.devices), array.shape, group.whole)

    def _divide(self, array: Any) -> Any:
        """A batch that does not divide goes whole to each device, and is split inside the step."""
        group = self.group
        if array.ndim == 0 or len(array) % group.replicas:
            return self._replicate(array)
        shares = group.by_rows.addressable_devices_indices_map(array.shape)
        return group.assemble([array[shares[d]] for d in group.devices], array.shape, group.by_rows)

    def _own_part(self, array: Any) -> Any:
        part = array.addressable_data(0)
        self._given[id(part)] = part, array
        return part
