"""Keeps decoded pictures or samples side by side in large blocks of the cache.

Filling a cache is mostly page faults. NumPy asks for huge pages for a large array, so one block
takes far fewer of them than an array for each item would.
"""

import threading
from collections.abc import Hashable

import numpy as np
from jaxtyping import UInt8

from jaxbatch.storage.cache import Cache

Bytes = UInt8[np.ndarray, "..."]

_BLOCK_BYTES = 2**26
_ENTRY_BYTES = 256  # what Python spends on an item besides its bytes


class DecodedCache:
    """Takes items until the cache is full, and then keeps those that it has.

    Each is wanted once an epoch, so to replace one by another would gain nothing.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: dict[Hashable, Bytes] = {}
        self._room, self._blocks = np.empty(0, np.uint8), 0

    @classmethod
    def within(cls, cache: Cache) -> "DecodedCache":
        """Returns the one that `cache` holds, so that it is not pickled with a source."""
        found = cache.whole("decoded", 0, cls)
        assert found is not None  # since it asked for no bytes
        return found

    def get(self, key: Hashable) -> Bytes | None:
        """Returns the item, or `None`."""
        return self._items.get(key)

    def put(self, key: Hashable, item: Bytes, cache: Cache) -> None:
        """Keeps a copy, if `cache` has room."""
        with self._lock:
            if key in self._items or not self._make_room(item.size + _ENTRY_BYTES, cache):
                return
            place, self._room = self._room[: item.size], self._room[item.size :]
            self._room = self._room[:-_ENTRY_BYTES]  # never touched, so it takes no memory
        place = place.reshape(item.shape)
        place[...] = item
        self._items[key] = place

    def _make_room(self, needed: int, cache: Cache) -> bool:
        if needed <= len(self._room):
            return True
        size = min(max(_BLOCK_BYTES, 8 * needed), cache.budget - cache.nbytes)
        if size < needed:
            return False
        self._blocks += 1
        block = cache.whole(("decoded block", self._blocks), size, lambda: np.empty(size, np.uint8))
        self._room = self._room if block is None else block
        return block is not None
