"""Copies many short spans out of mapped files, with no Python and no system call for each.

Touching a mapped page kills the process if its file was cut or its mount has failed. So only the
kernel touches them: `process_vm_writev` copies within the process, and just fails in that case. It
takes an eighth of the time of a `preadv` for each span, and releases the GIL. Only Linux has it.
Elsewhere nothing is mapped, and callers read each span by itself.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from jaxbatch.limits import usable_memory
from jaxbatch.offsets import Numbers, sorted_by_part
from jaxbatch.storage.spans import Spans

Check = Callable[[], None]

_FEWEST_SPANS = 32  # that make up for the fixed cost of a gather
_READS_TO_MAP = 16  # which cost about as much as mapping a file does
_SPANS_A_CALL = 1024  # the kernel's limit
_MOST_MAPS = 2**14  # a quarter of what Linux allows a process
_MAPPED_SHARE = 0.5  # of the process's memory. More would not stay in the page cache


class Region:
    """Bytes at an address, which stay there for as long as this does.

    Attributes:
        check: For a file, raises `OSError` or `ValueError` unless it is as it was when mapped.
    """

    __slots__ = ("_owner", "address", "check", "size")

    def __init__(self, address: int, size: int, owner: object, check: Check | None = None) -> None:
        self.address, self.size, self._owner, self.check = address, size, owner, check

    @classmethod
    def of(cls, buffer: bytes | memoryview) -> "Region":
        """Returns the memory of a buffer."""
        array = np.frombuffer(buffer, np.uint8)
        return cls(array.ctypes.data, array.size, array)

    @classmethod
    def mapped(cls, descriptor: int, size: int, check: Check) -> "Region | None":
        """Maps the start of an open file, unless the process has mapped as much as it should."""
        if _Map.count >= _MOST_MAPS or _Map.total + size > _MAPPED_SHARE * usable_memory():
            return None
        # Python's own `mmap` would hold a descriptor for each map.
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        return None if address == -1 else cls(address, size, _Map(address, size), check)


class _Map:
    """Ends a map when nothing refers to it."""

    count = total = 0  # this process's maps, and their bytes

    def __init__(self, address: int, size: int) -> None:
        self._address, self._size, self._unmap = address, size, _libc().munmap
        _Map.count += 1
        _Map.total += size
        _libc().madvise(address, size, mmap.MADV_RANDOM)  # A fault must not read the neighbours.

    def __del__(self) -> None:
        self._unmap(self._address, self._size)
        kind = type(self)  # The module's names may be gone at exit.
        kind.count -= 1
        kind.total -= self._size


class Maps:
    """Maps each of a cache's files once it has been read often enough. Any thread may use it."""

    def __init__(self) -> None:
        self._regions: dict[Hashable, Region | None] = {}
        self._reads: dict[Hashable, int] = {}

    def find(
        self, key: Hashable, reads: int, make: Callable[[Any], Region | None]
    ) -> Region | None:
        """Returns a file's map if it has one or is due for `make(key)`, and else counts `reads`.

        After an `OSError` or a `ValueError`, the count starts again.
        """
        region = self._regions.get(key)
        if region is not None or key in self._regions:
            return region
        if (count := self._reads.get(key, 0)) < _READS_TO_MAP:
            self._reads[key] = count + reads
            return None
        self._reads[key] = 0
        with contextlib.suppress(OSError, ValueError):
            region = self._regions[key] = make(key)
        return region

    def clear(self) -> None:
        """Starts again. Each map goes once no read is using it."""
        self._regions, self._reads = {}, {}

    def gather(
        self,
        find: Callable[[int, int], Region | None],
        parts: Numbers,
        spans: Spans,
        buffer: memoryview,
    ) -> tuple[Numbers, Spans]:
        """Copies spans of bytes into `buffer`. Returns the parts and spans that are left to read.

        Args:
            find: Takes a part's number and its count of spans, and returns its bytes or `None`.
            parts: The part that each span lies in.
        """
        if len(parts) < _FEWEST_SPANS or not _works():
            return parts, spans
        order, edges = sorted_by_part(parts)
        counts = np.diff(edges)
        regions = [*map(find, parts[order[edges[:-1]]].tolist(), counts.tolist())]
        if not any(regions):
            return parts, spans
        which = np.empty(len(parts), np.intp)
        which[order] = np.arange(len(regions)).repeat(counts)
        addresses = np.array([region.address if region else 0 for region in regions])[which]
        sizes = np.array([region.size if region else -1 for region in regions])[which]
        # A span that lies outside its part is left to the read that will say so.
        left = np.flatnonzero((spans.starts < 0) | (spans.starts + spans.counts > sizes))
        found = spans._replace(starts=spans.starts + addresses)
        if left.size:
            found = found.take(np.delete(np.arange(len(parts)), left))
        if _copy(found, buffer):
            with contextlib.suppress(OSError, ValueError):
                for region in regions:  # afterwards, since a cut file's last page reads as zeros
                    if region and region.check:
                        region.check()
                return parts[left], spans.take(left)
        self.clear()
        return parts, spans


def disk_faults() -> int:
    """Returns how often this thread has had to wait for a mapped page to be read."""
    if not _works():
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt


def _copy(spans: Spans, buffer: memoryview) -> bool:
    """Copies spans that start at addresses. Returns whether all of them could be read."""
    if not len(spans.starts):
        return True
    if np.count_nonzero(spans.places[1:] < spans.places[:-1]):
        spans = spans.take(spans.places.argsort())
    addresses, places, counts = spans
    if buffer.readonly or places[0] < 0 or (places + counts).max() > len(buffer):
        raise ValueError("The spans do not fit the buffer.")
    # Each target costs as much as several sources, so spans that follow one another share one.
    is_first = np.append(True, places[1:] != places[:-1] + counts[:-1])
    is_first[::_SPANS_A_CALL] = True
    firsts, start = np.flatnonzero(is_first), Region.of(buffer).address
    sources = _vectors(addresses, counts)
    targets = _vectors(places[firsts] + start, np.add.reduceat(counts, firsts))
    cuts = np.append(np.arange(0, len(counts), _SPANS_A_CALL), len(counts))
    calls = itertools.pairwise(zip(cuts.tolist(), firsts.searchsorted(cuts).tolist(), strict=True))
    write, source, target = _libc().process_vm_writev, sources.ctypes.data, targets.ctypes.data
    return int(counts.sum()) == sum(
        write(os.getpid(), source + 16 * a, b - a, target + 16 * c, d - c, 0)
        for (a, c), (b, d) in calls
    )


def _vectors(addresses: Numbers, counts: Numbers) -> np.ndarray:
    """Returns an array of `struct iovec`."""
    vectors = np.empty((len(counts), 2), np.int64)
    vectors[:, 0], vectors[:, 1] = addresses, counts
    return vectors


@functools.cache
def _works() -> bool:
    """Whether the system has the call and allows it, which a sandbox may not."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return False
    one = Region.of(b"1")
    return _copy(Spans.end_to_end(np.array([one.address]), np.array([1])), memoryview(bytearray(1)))


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, pointer, size, number = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, number, number, number, size
    libc.munmap.argtypes, libc.madvise.argtypes = (pointer, size), (pointer, size, number)
    libc.process_vm_writev.argtypes = number, pointer, size, pointer, size, size
    libc.mmap.restype = libc.process_vm_writev.restype = ctypes.c_ssize_t
    return libc
