"""Says which slots of a batch this process holds, and puts them on its devices."""

import math
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Shaped

from jaxbatch.device.collectives import first_copy
from jaxbatch.plan.shapes import Budget
from jaxbatch.sources.core.protocol import Rows

with jax.core.eval_context():
    _UNTRACED = find_top_trace(())


class Placement:
    """Where a loader's batches go: to the devices of its `sharding`, or to the default device.

    Attributes:
        mesh: The sharding's mesh if it spans several processes, and otherwise `None`.
        spans_cpus: Whether it spans several processes, and its devices are CPUs.
        traced: Whether the loader is made inside `jit` or `grad`, whose tracers it may then use.
        takes_host_arrays: Whether a jitted call may as well be given NumPy arrays. They go to one
            device, and no explicit axis makes the sharding a part of their type.
        on_one_cpu: Whether JAX's only device is a CPU, and there is no sharding or such trace.
    """

    def __init__(self, sharding: Sharding | None, batch_size: int | Budget, mask: bool) -> None:
        self.sharding = None if sharding is None else _of_any_rank(sharding)
        self.traced = is_tracing()
        platforms = [device.platform for device in jax.devices()]
        self.on_one_cpu = platforms == ["cpu"] and sharding is None and not self.traced
        is_typed = isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes
        is_split = sharding is not None and sharding.num_devices > 1
        self.takes_host_arrays = not (is_typed or is_split or self.traced)
        self.mesh: Mesh | None = None
        self.spans_cpus = False
        self._slots: dict[int, Rows] = {}
        self._parts, self._mine, self._reconcile = 1, [0], None
        if not isinstance(self.sharding, NamedSharding):
            return
        parts = math.prod(self.sharding.mesh.shape[axis] for axis in batch_axes(self.sharding))
        _check_divides(parts, batch_size)
        if self.sharding.is_fully_addressable:
            return
        assert isinstance(self.sharding.mesh, Mesh)
        self.mesh, self._parts = self.sharding.mesh, parts
        self.spans_cpus = self.mesh.devices.flat[0].platform == "cpu"
        holders: dict[int, set[int]] = {}
        device: Any
        for device, (index,) in self.sharding.devices_indices_map((parts,)).items():
            holders.setdefault(index.start or 0, set()).add(device.process_index)
        self._mine = sorted(part for part, held in holders.items() if jax.process_index() in held)
        if not self._mine:
            raise ValueError(f"Process {jax.process_index()} has no device in {sharding}.")
        if mask and any(len(held) > 1 for held in holders.values()):
            axes = batch_axes(self.sharding)
            copies = tuple(axis for axis in self.mesh.axis_names if axis not in axes)
            self._reconcile = first_copy(self.sharding, copies)

    def slots(self, batch_size: int) -> Rows:
        """Returns the slots of a batch that this process's devices hold, in order."""
        if batch_size not in self._slots:
            _check_divides(self._parts, batch_size)  # a step that is replayed may have another size
            by_part = np.arange(batch_size).reshape(self._parts, -1)
            self._slots[batch_size] = by_part[self._mine].reshape(-1)
        return self._slots[batch_size]

    @property
    def reconciles(self) -> bool:
        """Whether each batch takes a collective, which all processes must then run."""
        return self._reconcile is not None

    def put(self, tree: Any, batch_size: int) -> Any:
        """Begins to copy this process's slots to its devices."""
        if self.mesh is not None:
            return jax.tree.map(lambda local: self._global(local, batch_size), tree)
        return jax.device_put(tree, self.sharding)

    def reconcile(self, tree: Any) -> Any:
        """Makes the copies of each row agree. All processes must call this in the same order."""
        if self._reconcile is None:
            return tree
        with jax.set_mesh(self.mesh):
            return self._reconcile(tree)

    def connect(self) -> None:
        """Runs `reconcile` once while the processes are together.

        Its first run gives up on a process that is late, as one with a cold cache is at step 0.
        """
        if self.reconciles:
            jax.block_until_ready(
                self.reconcile(self.put(np.zeros(len(self._mine), np.int32), self._parts))
            )

    def gather(self, tree: Any) -> Any:
        """Returns the whole of each array on the host. All processes must call this together."""
        if self.mesh is not None:
            with jax.set_mesh(self.mesh):
                whole = NamedSharding(self.mesh, PartitionSpec())
                tree = jax.jit(_same, out_shardings=whole)(tree)
        return jax.tree.map(np.asarray, jax.device_get(tree))

    def _global(self, local: Shaped[np.ndarray, "slots ..."], batch_size: int) -> jax.Array:
        size = batch_size // self._parts

        def part(index: Any) -> np.ndarray:
            at = self._mine.index((index[0].start or 0) // size) * size
            return local[at : at + size]

        assert self.sharding is not None
        return jax.make_array_from_callback((batch_size, *local.shape[1:]), self.sharding, part)


def device_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type that JAX will hold this one in, which depends on `jax_enable_x64`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def is_tracing() -> bool:
    """Whether this thread is inside `jit`, `grad` or the like."""
    return find_top_trace(()) is not _UNTRACED


def _same(tree: Any) -> Any:
    return tree


def _of_any_rank(sharding: Sharding) -> Sharding:
    """Checks that it splits only the batch axis, and returns one that fits arrays of any rank."""
    if (
        isinstance(sharding, Sharding)
        and not isinstance(sharding, NamedSharding)
        and sharding.num_devices == 1
    ):
        return sharding
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)):
        raise TypeError(
            f"sharding is {sharding!r:.200}, but it must name devices and the batch's axis, as "
            'jax.NamedSharding(mesh, jax.P("data")) does.'
        )
    if any(sharding.spec[1:]):
        raise ValueError(
            f"sharding may split only the batch axis, but its spec is {sharding.spec}. Split "
            "other axes of a field in transform or in your step."
        )
    return sharding.update(spec=PartitionSpec(*sharding.spec[:1]))


def _check_divides(devices: int, batch_size: int | Budget) -> None:
    if isinstance(batch_size, Budget) and batch_size.multiple_of % devices:
        raise ValueError(
            f"The {devices:,} devices along the batch axis must divide the rows of every shape, "
            f"but batch_size is {batch_size!r}. Use multiple_of={devices}, or a multiple of that."
        )
    if isinstance(batch_size, int) and batch_size % devices:
        below = batch_size // devices * devices
        nearest = " or ".join(f"{size:,}" for size in (below, below + devices) if size)
        raise ValueError(
            f"batch_size is {batch_size:,}, which the {devices:,} devices along the batch axis do "
            f"not divide. It is the size over all of them: use {nearest}."
        )


def batch_axes(sharding: NamedSharding) -> tuple[str, ...]:
    """Returns the mesh axes that split the batch."""
    axes = sharding.spec[0] if len(sharding.spec) else None
    return (axes,) if isinstance(axes, str) else tuple(axes or ())
