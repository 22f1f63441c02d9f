"""Host memory for batches: aligned for JAX, and used again once nothing refers to it."""

import contextlib
import math
import sys
import weakref
from collections.abc import Iterator

import numpy as np

ALIGNMENT = 64  # JAX's CPU backend reads such a buffer in place, and first copies any other
# The allocator gives blocks this large back to the system, and new ones fault at every page.
_LEAST_KEPT_BYTES = 2**18
_SPARE_BLOCKS = 4  # of the largest size that is kept, which makes two once they are rounded up
_largest = [2**26]  # the most bytes in a block that is kept: at any time, and for each loop
# The latest is last. There is no lock, since a finaliser can run at any point, and each of a list's
# methods is atomic.
_spare: list[np.ndarray] = []


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`."""
    if dtype.hasobject:  # references must start as None, and never go to JAX
        return np.empty(shape, dtype)
    size = int(math.prod(shape)) * dtype.itemsize + ALIGNMENT
    if _LEAST_KEPT_BYTES <= size < max(_largest):
        block = _block(size)
        # Every view refers to `memory`, as does a JAX array that reads one in place. So the block
        # comes back just when it would otherwise be freed.
        memory = np.frombuffer(block.data, np.uint8)
        weakref.finalize(memory, _release, block).atexit = False
    else:
        memory = np.empty(size, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


@contextlib.contextmanager
def reusing(size: int) -> Iterator[None]:
    """Also keeps blocks of up to `size` bytes meanwhile, however large that is.

    Giving such a block back to the system takes milliseconds, of the thread that used it last.
    """
    _largest.append(own := size + 2 * ALIGNMENT)
    is_finalizing = sys.is_finalizing  # A loop may end at exit, after this module's names are gone.
    try:
        yield
    finally:
        if not is_finalizing():
            _largest.remove(own)
            _trim()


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
    _trim()


def _trim() -> None:
    with contextlib.suppress(IndexError):
        while sum(map(len, _spare)) > _SPARE_BLOCKS * max(_largest):
            _spare.pop(0)
