"""Says which slots of a batch this process holds, and puts them on its devices."""

import math
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Shaped

from jaxbatch.device.collectives import first_copy
from jaxbatch.device.layout import Layout
from jaxbatch.ops.time_sharding import MeshAxes, names_in
from jaxbatch.plan.shapes import Budget
from jaxbatch.sources.core.protocol import Rows

with jax.core.eval_context():
    _UNTRACED = find_top_trace(())


class Placement:
    """Where a loader's batches go: to the devices of its `sharding`, or to the default device.

    Attributes:
        sharding: That of a batch's arrays as they are copied, which splits only the rows.
        mesh: The sharding's mesh if it spans several processes, and otherwise `None`.
        spans_cpus: Whether it spans several processes, and its devices are CPUs.
        traced: Whether the loader is made inside `jit` or `grad`, whose tracers it may then use.
        takes_host_arrays: Whether a jitted call may as well be given NumPy arrays. They go to one
            device, and no explicit axis makes the sharding a part of their type.
        on_one_cpu: Whether JAX's only device is a CPU, and there is no sharding or such trace.
    """

    def __init__(
        self,
        sharding: Sharding | None,
        batch_size: int | Budget,
        microbatches: int | None,
        mask: bool,
    ) -> None:
        self.sharding, self.layout = _parsed(sharding, microbatches)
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
            _check_divides(1, microbatches, batch_size)
            return
        axes = batch_axes(self.sharding)
        parts = math.prod(self.sharding.mesh.shape[axis] for axis in axes)
        _check_divides(parts, microbatches, batch_size)
        if self.sharding.is_fully_addressable:
            return
        assert isinstance(self.sharding.mesh, Mesh)
        self.mesh, self._parts = self.sharding.mesh, parts
        self.spans_cpus = self.mesh.devices.flat[0].platform == "cpu"
        holders: dict[int, set[int]] = {}
        device: Any
        lead = () if microbatches is None else (1,)
        for device, (*_, index) in self.sharding.devices_indices_map((*lead, parts)).items():
            holders.setdefault(index.start or 0, set()).add(device.process_index)
        self._mine = sorted(part for part, held in holders.items() if jax.process_index() in held)
        if not self._mine:
            raise ValueError(f"Process {jax.process_index()} has no device in {sharding}.")
        if mask and any(len(held) > 1 for held in holders.values()):
            copies = tuple(axis for axis in self.mesh.axis_names if axis not in axes)
            self._reconcile = first_copy(self.sharding, copies)

    def slots(self, batch_size: int) -> Rows:
        """Returns the slots of a batch that this process's devices hold, in order."""
        if batch_size not in self._slots:
            count = self.layout.microbatches
            _check_divides(self._parts, count, batch_size)  # a replayed step may have another size
            by_part = np.arange(batch_size).reshape(count or 1, self._parts, -1)
            self._slots[batch_size] = by_part[:, self._mine].reshape(-1)
        return self._slots[batch_size]

    @property
    def reconciles(self) -> bool:
        """Whether each batch takes a collective, which all processes must then run."""
        return self._reconcile is not None

    def put(self, tree: Any) -> Any:
        """Begins to copy this process's slots, once they are `stacked`, to its devices."""
        if self.mesh is not None:
            return jax.tree.map(self._global, tree)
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
            rows = np.zeros(len(self._mine) * (self.layout.microbatches or 1), np.int32)
            jax.block_until_ready(self.reconcile(self.put(self.layout.stacked(rows))))

    def gather(self, tree: Any) -> Any:
        """Returns the whole of each array on the host. All processes must call this together."""
        if self.mesh is not None:
            with jax.set_mesh(self.mesh):
                whole = NamedSharding(self.mesh, PartitionSpec())
                tree = jax.jit(_same, out_shardings=whole)(tree)
        return jax.tree.map(np.asarray, jax.device_get(tree))

    def _global(self, local: Shaped[np.ndarray, "..."]) -> jax.Array:
        axis, shape = int(self.layout.microbatches is not None), list(local.shape)
        size = shape[axis] // len(self._mine)
        shape[axis] = size * self._parts

        def part(index: Any) -> np.ndarray:
            at = self._mine.index((index[axis].start or 0) // size) * size
            return local[(*index[:axis], slice(at, at + size))]

        assert self.sharding is not None
        return jax.make_array_from_callback(tuple(shape), self.sharding, part)


def device_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type that JAX will hold this one in, which depends on `jax_enable_x64`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def is_tracing() -> bool:
    """Whether this thread is inside `jit`, `grad` or the like."""
    return find_top_trace(()) is not _UNTRACED


def _same(tree: Any) -> Any:
    return tree


def _parsed(sharding: Sharding | None, microbatches: int | None) -> tuple[Sharding | None, Layout]:
    """Checks a loader's sharding. Returns one that splits only the rows, and the layout."""
    if sharding is None or (
        isinstance(sharding, Sharding)
        and not isinstance(sharding, NamedSharding)
        and sharding.num_devices == 1
    ):
        return sharding, Layout(microbatches)
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)):
        raise TypeError(
            f"sharding is {sharding!r:.200}, but it must name devices and the batch's axis, as "
            'jax.NamedSharding(mesh, jax.P("data")) does.'
        )
    rows, time, *others = map(names_in, [*sharding.spec, None, None])
    if microbatches is not None and time and not rows:
        raise ValueError(
            f"sharding has the spec {sharding.spec}, but it describes one microbatch, so the batch "
            'axis comes first, as in jax.P("data"). To split time alone, name a mesh axis of size '
            "1 there."
        )
    if any(others):
        raise ValueError(
            f"sharding may split only the batch axis and then time, but its spec is "
            f"{sharding.spec}. Split other axes of a field in transform or in your step."
        )
    spec = PartitionSpec(*[None] * (microbatches is not None), *sharding.spec[:1])
    parts = math.prod(sharding.mesh.shape[axis] for axis in time)
    return sharding.update(spec=spec), Layout(microbatches, time, parts)


def _check_divides(devices: int, microbatches: int | None, batch_size: int | Budget) -> None:
    parts = devices * (microbatches or 1)
    each = [f"{microbatches} microbatches"] * (microbatches is not None)
    who = " on ".join(each + [f"{devices:,} devices along the batch axis"] * (devices > 1))
    if isinstance(batch_size, Budget) and batch_size.multiple_of % parts:
        raise ValueError(
            f"The {who} must divide the rows of every shape, but batch_size is {batch_size!r}. "
            f"Use multiple_of={parts}, or a multiple of that."
        )
    if isinstance(batch_size, int) and batch_size % parts:
        below = batch_size // parts * parts
        nearest = " or ".join(f"{size:,}" for size in (below, below + parts) if size)
        raise ValueError(
            f"batch_size is {batch_size:,}, which the {who} do not divide. It is the size over "
            f"all of them: use {nearest}."
        )


def batch_axes(sharding: NamedSharding) -> MeshAxes:
    """Returns the mesh axes that split the rows, in a `Placement`'s sharding."""
    return names_in(sharding.spec[-1]) if len(sharding.spec) else ()
