"""Writes a large result on a CPU over an earlier one, since new memory faults at every page."""

import collections
import threading
import weakref
from typing import Any

import jax
import numpy as np

from jaxbatch.device.sharing import release_dropped, to_device
from jaxbatch.storage.buffers import aligned_empty

_BUFFERS_KEPT = 8  # a loop that holds more batches than this gets new memory for each


class Recycler:
    """Keeps up to `most` buffers of one of a call's results, whose abstract type is `like`.

    Only this class ever sees the array that owns a buffer. The user gets another, over a NumPy
    view that JAX keeps alive for as long as any array, view or running call reads that memory.
    """

    def __init__(self, like: Any, most: int) -> None:
        self._like, self._put, self._lock = like, to_device(like, share=True), threading.Lock()
        kept = min(most, _BUFFERS_KEPT)
        self._lent = collections.deque[tuple[jax.Array, weakref.ref[Any]]](maxlen=kept)

    def take(self) -> jax.Array | np.ndarray:
        """Returns a buffer to donate: the latest free one, which may be in the CPU's cache."""
        release_dropped()
        with self._lock:
            for at, (owner, view) in enumerate(self._lent):
                if view() is None:
                    del self._lent[at]
                    return owner
        return aligned_empty(self._like.shape, self._like.dtype)  # for which JAX makes a new one

    def lend(self, result: jax.Array) -> jax.Array:
        """Waits for a result, and returns the array to hand out."""
        if result.committed:  # as an argument, it would make the call compile again
            return result
        view = np.asarray(result)
        with self._lock:
            self._lent.appendleft((result, weakref.ref(view)))
        return self._put(view)

    def release(self) -> None:
        """Lets go of all buffers. One that the user still reads lasts as long as that."""
        with self._lock:
            self._lent.clear()
