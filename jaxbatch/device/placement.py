"""Says which slots of a batch this process holds, and puts them on its devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Shaped

from jaxbatch.device.batch import Batch


class Placement:
    """Binds the loader's `sharding`. Without one, `jit` moves a batch to the default device.

    Attributes:
        slots: The slots that this process's devices hold, rising.
        mesh: The devices, if several processes have some.
        explicit: Whether the mesh has explicit axes.
    """

    def __init__(self, sharding: Sharding | None, batch_size: int, mask: bool) -> None:
        self.sharding = None if sharding is None else _of_any_rank(sharding, batch_size)
        self._batch_size, self._reconcile = batch_size, None
        self.slots = np.arange(batch_size)
        self.explicit = isinstance(sharding, NamedSharding) and bool(sharding.mesh.explicit_axes)
        self.mesh: Mesh | None = None
        if not isinstance(self.sharding, NamedSharding) or self.sharding.is_fully_addressable:
            return
        assert isinstance(self.sharding.mesh, Mesh)
        self.mesh = self.sharding.mesh
        holders: dict[tuple[int, ...], set[int]] = {}
        device: Any
        for device, (index,) in self.sharding.devices_indices_map((batch_size,)).items():
            holders.setdefault(index.indices(batch_size), set()).add(device.process_index)
        mine = sorted(span for span, held in holders.items() if jax.process_index() in held)
        if not mine:
            raise ValueError(f"Process {jax.process_index()} has no device in {sharding}.")
        self.slots = np.concatenate([np.arange(*span) for span in mine])
        if mask and any(len(held) > 1 for held in holders.values()):
            self._reconcile = _first_copy(self.sharding)

    @property
    def reconciles(self) -> bool:
        """Whether each batch takes a collective, which all processes must then run."""
        return self._reconcile is not None

    def put(self, batch: Batch) -> Batch:
        """Turns this process's slots into global arrays, unless `jit` can take them as they are."""
        if self.mesh is None:  # with explicit axes, the sharding must be in the arguments' types
            return jax.device_put(batch, self.sharding) if self.explicit else batch
        batch = jax.tree.map(self._global, batch)
        if self._reconcile is None:
            return batch
        with jax.set_mesh(self.mesh):
            return self._reconcile(batch)

    def _global(self, local: Shaped[np.ndarray, "slots ..."]) -> jax.Array:
        def part(index: Any) -> np.ndarray:
            start, stop, _ = index[0].indices(self._batch_size)
            at = np.searchsorted(self.slots, start)
            return local[at : at + stop - start]

        assert self.sharding is not None
        shape = (self._batch_size, *local.shape[1:])
        return jax.make_array_from_callback(shape, self.sharding, part)


def _of_any_rank(sharding: Sharding, batch_size: int) -> Sharding:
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
    parts = int(np.prod([sharding.mesh.shape[axis] for axis in batch_axes(sharding)]))
    if batch_size % parts:
        below = batch_size // parts * parts
        nearest = " or ".join(f"{size:,}" for size in (below, below + parts) if size)
        raise ValueError(
            f"batch_size is {batch_size:,}, which the {parts:,} devices along the batch axis do "
            f"not divide. It is the size over all of them: use {nearest}."
        )
    return sharding.update(spec=PartitionSpec(*sharding.spec[:1]))


def batch_axes(sharding: NamedSharding) -> tuple[str, ...]:
    """Returns the mesh axes that split the batch."""
    axes = sharding.spec[0] if len(sharding.spec) else None
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def _first_copy(sharding: NamedSharding) -> Any:
    """Returns a function that gives every copy of a row the first copy's values.

    If only one of two processes that hold a row can read it, their copies would otherwise differ,
    and JAX would never notice.
    """
    copies = tuple(axis for axis in sharding.mesh.axis_names if axis not in batch_axes(sharding))

    def first(batch: Batch) -> Batch:
        return jax.tree.map(lambda leaf: jax.lax.all_gather(leaf, copies)[0], batch)

    mesh, spec = sharding.mesh, sharding.spec
    return jax.jit(jax.shard_map(first, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
