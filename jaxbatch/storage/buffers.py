"""Host memory for batches: aligned for JAX, and used again once nothing refers to it."""

import contextlib
import math
import weakref

import numpy as np

ALIGNMENT = 64  # JAX's CPU backend reads such a buffer in place, and first copies any other
# The allocator gives blocks this large back to the system, and new ones fault at every page.
_KEPT_BYTES = range(2**18, 2**26)
_MAX_SPARE_BYTES = 2**28
# The latest is last. There is no lock, since a finaliser can run at any point, and each of a list's
# methods is atomic.
_spare: list[np.ndarray] = []


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`."""
    if dtype.hasobject:  # references must start as None, and never go to JAX
        return np.empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize + ALIGNMENT
    if size in _KEPT_BYTES:
        block = _block(size)
        # Every view refers to `memory`, as does a JAX array that reads one in place. So the block
        # comes back just when it would otherwise be freed.
        memory = np.frombuffer(block.data, np.uint8)
        weakref.finalize(memory, _release, block).atexit = False
    else:
        memory = np.empty(size, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def bytes_in(array: np.ndarray) -> np.ndarray:
    """Returns the bytes of an array in C order, which are a view if it lies in that order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _block(size: int) -> np.ndarray:
    with contextlib.suppress(IndexError):
        for _ in range(len(_spare)):
            block = _spare.pop()
            if size <= len(block) <= 8 * size:
                return block
            _spare.insert(0, block)
    return np.empty(1 << (size - 1).bit_length(), np.uint8)  # untouched pages take no memory


def _release(block: np.ndarray) -> None:
    _spare.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _spare)) > _MAX_SPARE_BYTES:
            _spare.pop(0)
