"""The one cache: memory first, and then a local folder for what was costly to get.

What to evict depends on what an entry serves. A block of many rows is wanted again soon, if at
all, so the least recently used one goes. An entry for a single row is not wanted again until the
next epoch. Making room for it would evict one that is wanted sooner, so it takes only spare room.
"""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from jaxtyping import Integer, Shaped

from jaxbatch import arguments
from jaxbatch.storage.cache_folder import CacheFolder, Key, Part, bytes_of
from jaxbatch.storage.spans import Span
from jaxbatch.storage.thrashing import Thrashing
from jaxbatch.threads import POLL_SECONDS, check_cancelled

__all__ = ["DEFAULT_CACHE_BYTES", "Cache", "CacheDir", "Key", "share_between"]

T = TypeVar("T")
CacheDir = str | os.PathLike[str] | Literal[False] | None

DEFAULT_CACHE_BYTES = 2 * 2**30
_ENTRY_BYTES = 256  # what Python spends on an entry besides its contents

_processes = 1


def share_between(processes: int) -> None:
    """Gives each cache that this worker process goes on to make its share of `cache_bytes`."""
    global _processes
    _processes = processes


class Cache:
    """Maps keys to arrays or bytes. Any thread may use it, and it pickles without its contents.

    A key is a tuple of `str` and `int`. A `costly` entry also goes to the folder, where other
    processes and later runs find it, so its key must cover all that its value depends on.

    Args:
        cache_bytes: The most that it keeps in memory.
        cache_dir: The folder, `None` for the default one, or `False` for none.

    >>> cache = Cache(2**20, False)
    >>> cache.get(("squares", 3), lambda: np.arange(3) ** 2)
    array([0, 1, 4])
    """

    def __init__(self, cache_bytes: int = DEFAULT_CACHE_BYTES, cache_dir: CacheDir = None) -> None:
        self._given = arguments.integer("cache_bytes", cache_bytes, 0)
        self.budget = self._given // _processes
        self._folder = None if cache_dir is False else CacheFolder(cache_dir)
        self._lock = threading.Lock()
        self._entries: collections.OrderedDict[Key, Any] = collections.OrderedDict()
        self._wholes: dict[Key | str, Any] = {}
        self._loading: dict[Key | str, threading.Event] = {}
        self._entry_bytes = self._whole_bytes = 0
        self._thrashing = Thrashing(self._given)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._given, self._folder is not None and self._folder.root)

    @property
    def nbytes(self) -> int:
        """The bytes that it holds in memory."""
        return self._entry_bytes + self._whole_bytes

    def whole(self, key: Key | str, nbytes: int, make: Callable[[], T]) -> T | None:
        """Returns what `make()` gave the first time, or `None` if `nbytes` of it do not fit.

        It is never evicted, and may be any object, such as an array that is filled bit by bit.
        """
        while key not in self._wholes:
            with self._lock:
                loading = self._loading.get(key)
                if loading is None:
                    if key in self._wholes:
                        break
                    if self._whole_bytes + nbytes > self.budget:
                        return None
                    self._loading[key] = threading.Event()
                    self._whole_bytes += nbytes
                    self._evict()
            if loading is not None:
                _wait(loading)
                continue
            try:
                self._wholes[key] = make()
            finally:
                with self._lock:
                    self._whole_bytes -= 0 if key in self._wholes else nbytes
                    self._loading.pop(key).set()
        return self._wholes[key]

    def get(
        self,
        key: Key,
        load: Callable[[], T],
        *,
        costly: bool = False,
        single: bool = False,
        used: int | None = None,
    ) -> T:
        """Returns the entry, from `load()` if need be. The caller needs `used` of its bytes."""
        value = self._recall(key)
        if value is None:
            (value,) = self.get_many([key], lambda _: [load()], costly=costly, single=single)
        self._thrashing.used += _size(value) if used is None else used
        return value

    def get_many(
        self,
        keys: Sequence[Key],
        load_many: Callable[[Sequence[Key]], Sequence[T]],
        *,
        costly: bool = False,
        single: bool = False,
    ) -> list[T]:
        """Returns the entries. `load_many` gets those that no other thread has or is loading."""
        found: dict[Key, Any] = {}
        while waiting := [key for key in dict.fromkeys(keys) if key not in found]:
            mine, theirs = {}, {}
            with self._lock:
                for key in waiting:
                    if key in self._entries:
                        self._entries.move_to_end(key)
                        found[key] = self._entries[key]
                    elif key in self._loading:
                        theirs[key] = self._loading[key]
                    else:
                        mine[key] = self._loading[key] = _Loading()
            try:
                if mine:
                    found |= self._load(list(mine), load_many, costly, single)
            finally:
                with self._lock:
                    for key, own in mine.items():
                        own.value = found.get(key)
                        self._loading.pop(key).set()
            # Waiting comes after loading, so that two threads never wait for each other.
            for key, loading in theirs.items():
                _wait(loading)
                if (value := getattr(loading, "value", None)) is not None:
                    found[key] = value
        return [found[key] for key in keys]

    def peek(self, key: Key, *, costly: bool = False) -> Any:
        """Returns the entry, or `None`."""
        value = self._recall(key)
        return self._folder.read(key) if value is None and costly and self._folder else value

    def put(self, key: Key, value: Any, *, costly: bool = False, single: bool = False) -> None:
        """Keeps an entry, if there is room. Nobody may write to an array afterwards."""
        if costly and self._folder:
            self._folder.write(key, value, displace=not single)
        size = _size(value) + _ENTRY_BYTES
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
        with self._lock:
            room = self.budget - (self.nbytes if single else self._whole_bytes)
            if key not in self._entries and size <= room:
                self._entries[key] = value
                self._entry_bytes += size
                self._evict()

    def take(
        self,
        key: Key,
        load: Callable[[int], np.ndarray],
        blocks: Integer[np.ndarray, " n"],
        rows: Integer[np.ndarray, " n"],
        out: Shaped[np.ndarray, "n ..."],
    ) -> None:
        """Sets `out[i] = load(blocks[i])[rows[i]]`. `out` is contiguous, of the blocks' type."""
        if not out.size:
            return
        size, room = out.nbytes // len(out), out.reshape(-1, copy=False).view(np.uint8).data
        parts: dict[int, list[Part]] = collections.defaultdict(list)
        starts = np.flatnonzero(np.r_[True, (np.diff(rows) != 1) | (np.diff(blocks) != 0)])
        runs = np.column_stack([blocks[starts], rows[starts], starts, np.r_[starts[1:], len(out)]])
        for block, row, start, stop in runs.tolist():
            parts[block].append((row * size, room[start * size : stop * size]))
        for block, wanted in parts.items():
            if not self.copy_parts(entry := (*key, block), wanted):
                self._load_parts(entry, functools.partial(load, block), wanted)

    def read_into(
        self, key: Key, load: Callable[[], Any], buffer: memoryview, spans: Iterable[Span]
    ) -> None:
        """Fills each span of `buffer` from the bytes of a costly entry."""
        parts = [(offset, buffer[place:stop]) for offset, place, stop in spans]
        if not self.copy_parts(key, parts):
            self._load_parts(key, load, parts)

    def copy_parts(self, key: Key, parts: Sequence[Part]) -> bool:
        """Fills each buffer from its offset in a costly entry. Returns whether it has the entry."""
        for _, room in parts:
            self._thrashing.used += len(room)
        value = self._recall(key)
        if value is None:
            return self._folder is not None and self._folder.read_parts(key, parts)
        _copy(value, parts)
        return True

    def _load_parts(self, key: Key, load: Callable[[], Any], parts: Sequence[Part]) -> None:
        def contiguous() -> Any:
            value = load()
            return np.ascontiguousarray(value) if isinstance(value, np.ndarray) else value

        _copy(self.get(key, contiguous, costly=True, used=0), parts)

    def _recall(self, key: Key) -> Any:
        value = self._entries.get(key)
        if value is not None:
            with self._lock, contextlib.suppress(KeyError):  # it may just have been evicted
                self._entries.move_to_end(key)
        return value

    def _load(
        self,
        keys: list[Key],
        load_many: Callable[[Sequence[Key]], Sequence[Any]],
        costly: bool,
        single: bool,
    ) -> dict[Key, Any]:
        folder = self._folder if costly else None
        found = {key: folder.read(key) if folder else None for key in keys}
        missing = [key for key in keys if found[key] is None]
        loaded = dict(zip(missing, load_many(missing) if missing else (), strict=True))
        for key, value in (found | loaded).items():
            self.put(key, value, costly=costly and key in loaded, single=single)
            if costly and not single and key in loaded:
                self._thrashing.note_load(key, _size(value))
        return found | loaded

    def _evict(self) -> None:
        while self._entries and self.nbytes > self.budget:
            self._entry_bytes -= _size(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES


class _Loading(threading.Event):
    value: Any = None  # handed to those who wait, since the cache may have no room for it


def _wait(event: threading.Event) -> None:
    while not event.wait(POLL_SECONDS):
        check_cancelled()


def _size(value: Any) -> int:
    return len(value) if isinstance(value, bytes) else int(value.nbytes)


def _copy(value: Any, parts: Sequence[Part]) -> None:
    data = bytes_of(value)
    for offset, room in parts:
        room[:] = data[offset : offset + len(room)]
