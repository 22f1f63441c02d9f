"""A source's cache: memory first, and then a local folder for what was fetched or inflated.

What to evict depends on what an entry serves. A block of many rows is wanted again soon, if at
all, so the least recently used one goes, after any that a loader's plan is done with. An entry for
a single row is not wanted again until the next epoch. Making room for it would evict one that is
wanted sooner, so it takes only spare room.
"""

import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import warn
from jaxbatch.offsets import Numbers
from jaxbatch.storage.cache_folder import TOKEN, CacheFolder, Destination, Key, bytes_of
from jaxbatch.storage.mapping import Maps, Region
from jaxbatch.storage.memory import Account, MemoryBudget, default_budget
from jaxbatch.storage.spans import Spans
from jaxbatch.threads import holding, wait_for

__all__ = ["ENTRY_BYTES", "Cache", "CacheDir", "Key", "copy_parts"]

T = TypeVar("T")
CacheDir = str | os.PathLike[str] | Literal[False] | None

ENTRY_BYTES = 256  # what Python spends on an entry besides its contents
# The cache thrashes once it has loaded this many blocks again, for this many times the bytes used.
_LEAST_RELOADS, _LEAST_RATIO = 64, 8
_MOST_REMEMBERED = 2**18
_MANY_READS, _READ_BYTES = 16, 2**14  # A read from the folder costs as much as this many bytes.


class Cache:
    """Maps keys to bytes, arrays or dicts of arrays. Any thread may use it.

    A key is a tuple of `str` and `int`. An entry that is to `persist` also goes to the folder,
    where other processes and later runs find it, so its key must cover all that its value depends
    on. A cache pickles without its contents.

    Args:
        cache_bytes: The most that it keeps in memory. With `None`, it shares the process's budget.
        cache_dir: The folder, `None` for the default one, or `False` for none.

    Attributes:
        local_maps: Those of the source's own local files, which the system caches.

    >>> cache = Cache(2**20, False)
    >>> cache.get(("squares", 3), lambda: np.arange(3) ** 2)
    array([0, 1, 4])
    """

    def __init__(self, cache_bytes: int | None = None, cache_dir: CacheDir = None) -> None:
        if cache_bytes is None:
            self._given, self.budget = None, default_budget()
        else:
            self._given = arguments.integer("cache_bytes", cache_bytes, 0)
            self.budget = MemoryBudget(self._given)
        self._account = Account(self.budget)
        self._folder = None if cache_dir is False else CacheFolder(cache_dir)
        self.local_maps, self._entry_maps = Maps(), Maps()
        self._pinned: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}
        self._loading: dict[Key, _Loading] = {}
        self._thrashing = _Thrashing(self.budget.size if self._given is None else self._given)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._given, self._folder is not None and self._folder.root)

    @property
    def has_folder(self) -> bool:
        """Whether entries can persist."""
        return self._folder is not None

    @property
    def folder_root(self) -> str | None:
        """The `cache_dir`, as an absolute path."""
        return self._folder.root if self._folder else None

    @property
    def room(self) -> float:
        """The bytes of persistent entries that it can keep. A folder is taken to suffice."""
        return math.inf if self._folder else self.budget.unpinned

    @functools.cached_property
    def token(self) -> str:
        """A random first item for the keys of entries that no later run can use.

        Worker processes that are given it share those. They leave the folder when this cache goes.
        """
        token = TOKEN + os.urandom(8).hex()
        if self._folder:
            weakref.finalize(self, self._folder.remove_all, token)
        return token

    def lock(self, key: Hashable) -> threading.Lock:
        """Returns this process's lock of that name. Its user can then be pickled."""
        return self._locks.get(key) or self._locks.setdefault(key, threading.Lock())

    def pin(self, key: Hashable, nbytes: int, make: Callable[[], T]) -> T | None:
        """Returns what `make()` gave the first time, or `None` if `nbytes` of it do not fit.

        It is never evicted, and may be any object, such as an array that is filled bit by bit.
        """
        if key in self._pinned or nbytes > self.budget.size:
            return self._pinned.get(key)
        with holding(self.lock(key)):
            if key not in self._pinned and self.budget.pin(self._account, nbytes):
                try:
                    self._pinned[key] = make()
                except BaseException:
                    self.budget.pin(self._account, -nbytes)
                    raise
        return self._pinned.get(key)

    def get(
        self, key: Key, load: Callable[[], T], *, persist: bool = False, no_evict: bool = False
    ) -> T:
        """Returns the entry, from `load()` if need be."""
        value = self.budget.recall(self._account, key)
        if value is None:
            (value,) = self.get_many([key], lambda _: [load()], persist=persist, no_evict=no_evict)
        if persist:
            self._thrashing.used += _size(value)
        return value

    def get_many(
        self,
        keys: Sequence[Key],
        load_many: Callable[[Sequence[Key]], Sequence[T]],
        *,
        persist: bool = False,
        no_evict: bool = False,
    ) -> list[T]:
        """Returns the entries. `load_many` gets those that no other thread has or is loading."""
        found: dict[Key, Any] = {}
        while waiting := [key for key in dict.fromkeys(keys) if key not in found]:
            mine, theirs = {}, {}
            with self.lock("loading"):
                for key in waiting:
                    if (value := self.budget.recall(self._account, key)) is not None:
                        found[key] = value
                    elif key in self._loading:
                        theirs[key] = self._loading[key]
                    else:
                        mine[key] = self._loading[key] = _Loading()
            try:
                found |= self._load(list(mine), load_many, persist, no_evict)
            finally:
                with self.lock("loading"):
                    for key, own in mine.items():
                        own.value = found.get(key)
                        self._loading.pop(key).set()
            # Waiting comes after loading, so that two threads never wait for each other.
            for key, loading in theirs.items():
                wait_for(loading.wait)
                if loading.value is not None:
                    found[key] = loading.value
        return [found[key] for key in keys]

    def has(self, key: Key) -> bool:
        """Whether the entry is in memory or in the folder, where it could still be damaged."""
        return key in self._account.entries or bool(self._folder and self._folder.size_of(key))

    def size_of(self, key: Key) -> int:
        """Returns the bytes that an entry takes, or 0 if there is none."""
        if (value := self._account.entries.get(key)) is not None:
            return _size(value) + ENTRY_BYTES
        return self._folder.size_of(key) if self._folder else 0

    def retire(self, keys: Iterable[Key]) -> None:
        """Says that these entries are not wanted soon, so that memory gives them up first."""
        self.budget.retire(self._account, list(keys))

    def peek(self, key: Key) -> Any:
        """Returns the entry, or `None`."""
        value = self.budget.recall(self._account, key)
        return self._folder.read(key) if value is None and self._folder else value

    def put(self, key: Key, value: Any, *, persist: bool = False, no_evict: bool = False) -> None:
        """Keeps an entry, if there is room. Nobody may write to an array afterwards."""
        if persist and self._folder:
            self._folder.write(key, value, evict=not no_evict)
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
        self.budget.keep(self._account, key, value, _size(value) + ENTRY_BYTES, not no_evict)
        if persist and not no_evict:
            self._thrashing.note_load(key, _size(value))

    def put_aside(self, key: Key, value: Any) -> None:
        """Keeps an entry that is not needed soon: in the folder alone, if there is one."""
        if self._folder:
            self._folder.write(key, value, evict=True)
        else:
            self.put(key, value)

    def copy_parts(self, key: Key, parts: Sequence[Destination]) -> bool:
        """Fills each buffer from its offset in an entry. Returns whether it has the entry."""
        for _, room in parts:
            self._thrashing.used += len(room)
        value = self.budget.recall(self._account, key)
        if value is None:
            return self._folder is not None and self._folder.read_parts(key, parts)
        copy_parts(value, parts)
        return True

    def gather(
        self, key_of: Callable[[int], Key], parts: Numbers, spans: Spans, buffer: memoryview
    ) -> tuple[Numbers, Spans]:
        """Copies many spans of bytes at once, from entries that are in memory or mapped.

        Each span lies in the entry `key_of(part)`. Returns those that are left, for `copy_parts`.
        """
        maps, folder, entries = self._entry_maps, self._folder, self._account.entries

        def find(part: int, reads: int) -> Region | None:
            key = key_of(part)
            if key in entries and (value := self.budget.recall(self._account, key)) is not None:
                return Region.of(bytes_of(value))
            if folder is None:
                return None
            if (region := maps.find(key, reads, folder.mapped)) is not None:
                return region
            if reads < _MANY_READS or not 0 < folder.size_of(key) <= reads * _READ_BYTES:
                return None
            # This one read pays for a map or, if the process has no more, for reading all of it.
            if (region := maps.find(key, 0, folder.mapped)) is not None:
                return region
            return None if (value := folder.read(key)) is None else Region.of(bytes_of(value))

        parts, left = maps.gather(find, parts, spans, buffer)
        self._thrashing.used += int(spans.counts.sum() - left.counts.sum())
        return parts, left

    def _load(
        self,
        keys: list[Key],
        load_many: Callable[[Sequence[Key]], Sequence[Any]],
        persist: bool,
        no_evict: bool,
    ) -> dict[Key, Any]:
        folder = self._folder if persist else None
        found = {key: folder.read(key) if folder else None for key in keys}
        missing = [key for key in keys if found[key] is None]
        loaded = dict(zip(missing, load_many(missing) if missing else (), strict=True))
        for key, value in (found | loaded).items():
            self.put(key, value, persist=persist and key in loaded, no_evict=no_evict)
        return found | loaded


def copy_parts(value: bytes | np.ndarray, parts: Iterable[Destination]) -> None:
    """Fills each buffer from its offset in the bytes of `value`."""
    data = bytes_of(value)
    for offset, room in parts:
        room[:] = data[offset : offset + len(room)]


class _Loading(threading.Event):
    value: Any = None  # handed to those who wait, since the cache may have no room for it


class _Thrashing:
    """Warns once if the same blocks are loaded again and again, for a few rows each.

    Loading each block once an epoch is no thrashing, since all of it is then used.

    Attributes:
        used: The bytes that readers have asked for. The cache adds to it.
    """

    def __init__(self, cache_bytes: int) -> None:
        self._cache_bytes, self._lock, self._warned = cache_bytes, threading.Lock(), False
        self._loaded: set[int] = set()  # the hashes of keys
        self.used = self._reloads = self._reloaded = 0

    def note_load(self, key: Key, size: int) -> None:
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


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    return len(value) if isinstance(value, bytes) else int(value.nbytes)
