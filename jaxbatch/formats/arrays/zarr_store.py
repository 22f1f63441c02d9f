"""A read-only store for the `zarr` library, over jaxbatch's own files.

Zarr's own stores would give the fill value for a chunk that was removed, try no request again, and
quote a URL's secrets in their errors.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, NoReturn, TypeVar

from jaxbatch.errors import DataError, extra
from jaxbatch.storage.keyed_files import KeyedFiles
from jaxbatch.threads import MAX_THREADS, Pool

with extra("zarr", "Reading Zarr"):
    from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

T = TypeVar("T")

METADATA = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")
_MOST_REQUESTS = 2 * MAX_THREADS
# Handing a read to a thread costs more than one from the page cache takes. But all of Zarr's reads
# share one event loop, which a slow disk would hold up.
_QUICK_SECONDS, _RECENT_READS = 2e-3, 16


class ReadOnlyStore(Store):
    """Gives Zarr the `files`. It keeps the metadata that it has read, but pickles without it."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, files: KeyedFiles) -> None:
        super().__init__(read_only=True)
        self.files, self._turns = files, asyncio.Semaphore(_MOST_REQUESTS)
        self._metadata: dict[str, bytes] = {}
        self._read_seconds = 0.0  # a moving average

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadOnlyStore, (self.files,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReadOnlyStore) and other.files is self.files

    def __repr__(self) -> str:
        return self.files.name

    def metadata_version(self) -> str:
        """Returns a hash of all the metadata that was read."""
        return hashlib.sha256(ascii(sorted(self._metadata.items())).encode()).hexdigest()

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        """Returns a file or a range of it, or `None` if there is no such file."""
        if self._read_seconds < _QUICK_SECONDS and not self.files.is_remote:
            data = self._timed_read(key, byte_range)
        else:
            data = await self._in_thread(self._timed_read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]
    ) -> list[Any]:
        """Does many a `get` at once."""
        return await asyncio.gather(*(self.get(key, prototype, own) for key, own in key_ranges))

    async def exists(self, key: str) -> bool:
        """Says whether there is such a file."""
        return await self._in_thread(self.files.find, key) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Yields the names of folders alone, since a group's members are all that Zarr lists."""
        for name in await self._in_thread(self.files.folders_in, prefix.strip("/")):
            yield name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("This store only reads arrays.")

    set = delete = list = list_prefix = _refuse

    def _timed_read(self, key: str, wanted: Any) -> bytes | None:
        began = time.perf_counter()
        data = self._read(key, wanted)
        self._read_seconds += (time.perf_counter() - began - self._read_seconds) / _RECENT_READS
        return data

    def _read(self, key: str, wanted: Any) -> bytes | None:
        if key.rpartition("/")[2] in METADATA:
            if key not in self._metadata and (file := self.files.find(key)) is not None:
                self._metadata[key] = file.read()
            return self._metadata.get(key)
        data = self.files.read(key, wanted and _as_slice(wanted))
        if data == b"":  # which Zarr would take for a part of a shard that was never written
            raise DataError(f"{key!r} is empty or cut short")
        return data

    async def _in_thread(self, call: Callable[..., T], *args: Any) -> T:
        if not self.files.is_remote:
            return await asyncio.to_thread(call, *args)
        # asyncio has only a few threads, and at exit it would wait for their retries.
        async with self._turns:
            pool = Pool(1, "jaxbatch-fetch")
            try:
                return await asyncio.shield(asyncio.wrap_future(pool.submit(call, *args)))
            finally:
                pool.release()


def _as_slice(wanted: Any) -> slice:
    if isinstance(wanted, RangeByteRequest):
        return slice(wanted.start, wanted.end)
    return slice(wanted.offset if isinstance(wanted, OffsetByteRequest) else -wanted.suffix, None)
