"""Notices that a cache keeps loading the same blocks for a few rows each."""

import threading

from jaxbatch.errors import warn

_LEAST_RELOADS, _LEAST_RATIO = 64, 8
_MOST_REMEMBERED = 2**18


class Thrashing:
    """Warns once. Loading each block once an epoch is no thrashing, since all of it is then used.

    Attributes:
        used: The bytes that readers have asked for. The cache adds to it.
    """

    def __init__(self, cache_bytes: int) -> None:
        self._cache_bytes, self._lock, self._warned = cache_bytes, threading.Lock(), False
        self._loaded: set[int] = set()  # the hashes of keys
        self.used = self._reloads = self._reloaded = 0

    def note_load(self, key: object, size: int) -> None:
        """Counts a block that was fetched or inflated."""
        with self._lock:
            if hash(key) not in self._loaded:
                if len(self._loaded) < _MOST_REMEMBERED:
                    self._loaded.add(hash(key))
                return
            self._reloads += 1
            self._reloaded += size
            ratio = self._reloaded // max(self.used, 1)
            if self._warned or self._reloads < _LEAST_RELOADS or ratio < _LEAST_RATIO:
                return
            self._warned = True
        warn(
            "The data does not fit in the cache, so the same blocks are fetched or inflated again "
            f"and again: {ratio:,} times the bytes that were used. Pass order=jb.BlockShuffle() "
            "to the loader or, if you do already, lower its window=. Or give the source more "
            f"than cache_bytes={self._cache_bytes:,}, or a cache_dir with more room."
        )
