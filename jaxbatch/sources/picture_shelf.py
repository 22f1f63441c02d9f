"""Keeps decoded pictures side by side in large blocks of the cache.

Filling a cache is mostly page faults. NumPy asks for huge pages for a large array, so one block
takes far fewer of them than an array for each picture would.
"""

import threading
from collections.abc import Hashable

import numpy as np

from jaxbatch.formats.images import Pixels
from jaxbatch.storage.cache import Cache

_BLOCK_BYTES = 2**26
_ENTRY_BYTES = 256  # what Python spends on a picture besides its pixels


class PictureShelf:
    """Takes pictures until the cache is full, and then keeps those that it has.

    Each is wanted once an epoch, so to replace one by another would gain nothing.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pictures: dict[Hashable, Pixels] = {}
        self._room, self._blocks = np.empty(0, np.uint8), 0

    def get(self, key: Hashable) -> Pixels | None:
        """Returns the picture, or `None`."""
        return self._pictures.get(key)

    def put(self, key: Hashable, pixels: Pixels, cache: Cache) -> None:
        """Keeps a copy, if `cache` has room."""
        with self._lock:
            if key in self._pictures or not self._make_room(pixels.size + _ENTRY_BYTES, cache):
                return
            place, self._room = self._room[: pixels.size], self._room[pixels.size :]
            self._room = self._room[:-_ENTRY_BYTES]  # never touched, so it takes no memory
        place = place.reshape(pixels.shape)
        place[...] = pixels
        self._pictures[key] = place

    def _make_room(self, needed: int, cache: Cache) -> bool:
        if needed <= len(self._room):
            return True
        size = min(max(_BLOCK_BYTES, 8 * needed), cache.budget - cache.nbytes)
        if size < needed:
            return False
        self._blocks += 1
        block = cache.whole(("pictures", self._blocks), size, lambda: np.empty(size, np.uint8))
        self._room = self._room if block is None else block
        return block is not None
