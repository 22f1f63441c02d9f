"""What the processes of a sharding send one another.

All of them must make these calls in the same order, so none may come from a background thread.
"""

import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

from jaxbatch import arguments
from jaxbatch.errors import warn

_WARN_AFTER = 120.0  # seconds


def exchange(mesh: Mesh, text: str) -> dict[int, str]:
    """Sends a text to all processes with a device in `mesh`, and returns theirs by process index.

    It waits for as long as the others take to get here.
    """
    _wait_for_all(mesh)
    mine = np.frombuffer(text.encode(), np.uint8)
    sizes = _gather(mesh, np.int32(len(mine)))
    texts = _gather(mesh, np.pad(mine, (0, max(sizes.values()) - len(mine))))
    return {process: texts[process][: sizes[process]].tobytes().decode() for process in texts}


def first_copy(sharding: NamedSharding, copies: tuple[str, ...]) -> Callable[[Any], Any]:
    """Returns a function that gives each row's copies along some mesh axes the first one's values.

    If only one of two processes that hold a row can read it, their copies would otherwise differ,
    and JAX would never notice. The other copies add zeros to the first, so no device holds them.
    """

    def first(leaf: Array) -> Array:
        if jnp.iscomplexobj(leaf):
            return jax.lax.complex(first(leaf.real), first(leaf.imag))
        if jax.dtypes.itemsize_bits(leaf.dtype) < 8:
            return first(leaf.astype(jnp.float32)).astype(leaf.dtype)
        # As integers, since a sum of floats would change -0, subnormal numbers and a NaN's bits.
        bits = leaf.view(f"uint{8 * leaf.dtype.itemsize}")
        kept = jnp.where(jax.lax.axis_index(copies) == 0, bits, jnp.zeros_like(bits))
        return jax.lax.psum(kept, copies).view(leaf.dtype)

    def of_tree(tree: Any) -> Any:
        return jax.tree.map(first, tree)

    mesh, spec = sharding.mesh, sharding.spec
    return jax.jit(
        jax.shard_map(of_tree, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )


def _wait_for_all(mesh: Mesh) -> None:
    """Returns once all the processes of a mesh have called it.

    A collective cannot do that, since the first one among some devices gives up after a time: 30
    seconds on CPUs. JAX's coordinator has no such limit, and notices a process that has died.
    """
    if not jax.distributed.is_initialized():  # TPUs can do without a coordinator
        return
    message = (
        f"Process {jax.process_index()} is still waiting for the others, which may be opening "
        "their data. If they are not, see that every process calls Loader(...), load_state_dict "
        "and resident, in the same order."
    )
    reminder = threading.Timer(_WARN_AFTER, warn, [message])
    reminder.start()
    try:
        # A new one, since JAX's own remembers its first devices and takes any missing for dead.
        with type(multihost_utils.live_devices)()(list(mesh.devices.flat)) as alive:
            gone = {device.process_index for device in {*mesh.devices.flat} - {*alive}}
    finally:
        reminder.cancel()
    if gone:
        raise RuntimeError(
            f"The processes [{arguments.listed(sorted(gone))}] ended while process "
            f"{jax.process_index()} waited for them. Their own output says why."
        )


def _gather(mesh: Mesh, mine: Shaped[Any, "*shape"]) -> dict[int, Shaped[np.ndarray, "*shape"]]:
    """Sends an array to all processes, and returns theirs by process index."""
    devices = Mesh(mesh.devices.reshape(-1), "devices")
    each, everywhere = (NamedSharding(devices, PartitionSpec(axis)) for axis in ("devices", None))
    spread = jax.make_array_from_callback((mesh.size, *mine.shape), each, lambda _: mine[None])
    with jax.set_mesh(devices):
        gathered = np.asarray(jax.jit(lambda x: x, out_shardings=everywhere)(spread))
    processes = (device.process_index for device in devices.devices)
    return dict(sorted(zip(processes, gathered, strict=True), key=lambda pair: pair[0]))
