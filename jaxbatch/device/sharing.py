"""Makes a JAX array of a NumPy array's memory, on a process's only CPU device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.extend.core import find_top_trace
from jaxtyping import Shaped

from jaxbatch.storage.buffers import ALIGNMENT, aligned_empty

ToDevice = Callable[[np.ndarray], jax.Array]

# Neither function that is taken from here is public. Without them all is the same, but slower.
_CLIENT: Any = getattr(jaxlib, "xla_client", None)
_collect_garbage = getattr(getattr(_CLIENT, "_xla", None), "collect_garbage", lambda: None)

with jax.core.eval_context():
    _UNTRACED = find_top_trace(())


def on_one_cpu() -> bool:
    """Whether all of JAX's arrays lie in this process's own memory, on one device."""
    return [device.platform for device in jax.devices()] == ["cpu"]


def is_tracing() -> bool:
    """Whether this thread is inside `jit`, `grad` or the like."""
    return find_top_trace(()) is not _UNTRACED


def to_device(like: Any, *, share: bool) -> ToDevice:
    """Returns a fast `jax.device_put` for arrays of one abstract type.

    With `share`, it copies only an array that is not aligned. JAX then keeps the NumPy array alive
    for as long as anything reads its memory, and never writes to it.
    """
    if (put := _batched_device_put()) is None:
        return lambda array: jax.device_put(array if share else array.copy())
    devices, sharding = jax.devices(), _sharding()
    committed, copy = False, not share
    return lambda array: put(like, sharding, [array], devices, committed, copy)


def flat_on_device(array: np.ndarray) -> tuple[Shaped[jax.Array, " size"], int] | None:
    """Returns a flat array that reads a C-ordered one in place, and where in it that begins.

    JAX shares only aligned memory, so it begins up to 63 bytes early. Those bytes lie in the same
    cache line as the first value, and nothing uses them.
    """
    flat, early = array.reshape(-1), array.ctypes.data % ALIGNMENT // array.itemsize
    strided = functools.partial(np.lib.stride_tricks.as_strided, writeable=False)
    # NumPy cannot slice before an array's start, but a negative stride steps there.
    first = strided(flat.view(f"V{flat.itemsize}"), (early + 1,), (-flat.itemsize,))[-1:]
    view = strided(first, (early + len(flat),), flat.strides).view(flat.dtype)
    if view.ctypes.data % ALIGNMENT:
        return None
    with jax.transfer_guard_host_to_device("allow"):
        shared = to_device(jax.typeof(view), share=True)(view)
    return (shared, early) if shared.unsafe_buffer_pointer() == view.ctypes.data else None


def release_dropped() -> None:
    """Has JAX let go now, and not at its next call, of the NumPy arrays that it is done with."""
    _collect_garbage()


@functools.cache
def _batched_device_put() -> Callable[..., jax.Array] | None:
    """Returns the function under `jax.device_put`, if it does as expected. It takes 4 µs of 70."""
    array, devices = aligned_empty((16,), np.dtype(np.int32)), jax.devices()
    given = jax.typeof(array), _sharding(), [array], devices
    try:
        put: Any = _CLIENT.batched_device_put
        results = [put(*given, False, copy) for copy in (False, True)]
        found = [(r.committed, r.unsafe_buffer_pointer() == array.ctypes.data) for r in results]
    except (AttributeError, TypeError):
        return None
    return put if found == [(False, True), (False, False)] else None


def _sharding() -> jax.sharding.Sharding:
    """JAX's releases name its class differently."""
    return jax.device_put(np.int32(0), jax.devices()[0]).sharding
