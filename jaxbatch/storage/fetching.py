"""Reads ranges of remote objects: neighbours in one request, and all requests at once."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxbatch.storage.cache import Cache, Key, copy_parts
from jaxbatch.storage.cache_folder import Destination
from jaxbatch.storage.local import past_the_end
from jaxbatch.storage.remote import Store
from jaxbatch.storage.spans import Span
from jaxbatch.storage.stamps import Stamp
from jaxbatch.threads import MAX_THREADS, thread_map

BLOCK_BYTES = 2**18  # what the cache keeps of an object at a time
MOST_WHOLE_BYTES = 2**31  # of an object whose server ignores ranges, which is one block
_REQUEST_BYTES = 2**22
_ROUND_BYTES = MAX_THREADS * _REQUEST_BYTES // 2  # a larger read is done in rounds
_GAP_BYTES = 2**12  # fetching this much in vain costs less than another request


class Object(NamedTuple):
    """One version of a remote file."""

    store: Store
    location: str
    path: str
    stamp: Stamp
    key: str
    only_whole: bool  # whether its server ignores ranges

    def __repr__(self) -> str:
        return f"Object({self.path!r})"


class Range(NamedTuple):
    """Some of an object's bytes."""

    source: Object
    start: int
    stop: int

    @property
    def key(self) -> Key:
        """What the cache keeps them under."""
        return self.source.key, self.start, self.stop


def read(
    reads: Sequence[tuple[Object, memoryview, Sequence[Span]]],
    cache: Cache | None,
    exact_ranges: bool,
) -> None:
    """Fills the spans of each buffer.

    With a cache, whole blocks are fetched, since other rows will want the rest. With
    `exact_ranges`, or with no cache, only the spans are.
    """
    wanted = _by_block(reads)
    if cache is not None:
        wanted = {at: parts for at, parts in wanted.items() if not cache.copy_parts(at.key, parts)}
    if cache is None or exact_ranges:
        wanted = _exact(wanted, keep_whole=cache is not None)
    by_key = {at.key: at for at in wanted}
    keys = sorted(by_key)

    def load(missing: Sequence[Key]) -> list[bytes]:
        return _fetch([by_key[key] for key in missing])

    for part in _rounds([by_key[key].stop - by_key[key].start for key in keys]):
        some = keys[part]
        found = (
            cache.get_many(some, load, persist=True, no_evict=exact_ranges) if cache else load(some)
        )
        for key, data in zip(some, found, strict=True):
            copy_parts(data, wanted[by_key[key]])


def block_keys(file: Any, start: int, stop: int) -> dict[int, Key]:
    """Returns the key of each block with some of these bytes of a `StoredFile`, by first byte."""
    name, size = file.key, file.size
    step = size if file.only_whole else BLOCK_BYTES
    return {at: (name, at, min(at + step, size)) for at in range(start - start % step, stop, step)}


def _by_block(
    reads: Sequence[tuple[Object, memoryview, Sequence[Span]]],
) -> dict[Range, list[Destination]]:
    """Cuts the spans where blocks begin."""
    wanted = collections.defaultdict(list)
    for source, buffer, spans in reads:
        size = source.stamp.size
        step = size if source.only_whole else BLOCK_BYTES
        for offset, place, stop in spans:
            if place < stop and not 0 <= offset <= size - (stop - place):
                raise past_the_end(source.path, size)
            while place < stop:
                within = offset % step
                block = Range(source, offset - within, min(offset - within + step, size))
                count = min(stop - place, step - within)
                wanted[block].append((within, buffer[place : place + count]))
                offset, place = offset + count, place + count
    return wanted


def _exact(
    blocks: dict[Range, list[Destination]], keep_whole: bool
) -> dict[Range, list[Destination]]:
    """Gives each part a range of its own. What comes only whole may as well be kept whole."""
    wanted = collections.defaultdict(list)
    for block, parts in blocks.items():
        if keep_whole and block.source.only_whole:
            wanted[block] = parts
            continue
        for offset, room in parts:
            start = block.start + offset
            wanted[Range(block.source, start, start + len(room))].append((0, room))
    return wanted


def _rounds(sizes: Sequence[int]) -> Iterator[slice]:
    first = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= _ROUND_BYTES or stop == len(sizes):
            yield slice(first, stop)
            first, total = stop, 0


def _fetch(ranges: Sequence[Range]) -> list[bytes]:
    """Returns the bytes of each range, once its object is known not to have changed."""
    requests: list[Range] = []
    request_of = {}
    for place in sorted(range(len(ranges)), key=lambda at: ranges[at].key):
        source, start, stop = ranges[place]
        if requests and requests[-1].source.key == source.key:
            _, first, end = requests[-1]
            near = start <= end + _GAP_BYTES and stop - first <= _REQUEST_BYTES
            if near or source.only_whole:
                start, stop = first, max(stop, end)
                requests.pop()
        request_of[place] = len(requests)
        requests.append(Range(source, start, stop))
    replies = thread_map(_request, requests)
    sources = {source.key: source for source, _, _ in requests}.values()
    unchecked = [o for o in sources if o.store.needs_check(o.location, o.stamp)]
    thread_map(lambda o: o.store.check(o.location, o.path, o.stamp), unchecked)
    found = []
    for place, (_, start, stop) in enumerate(ranges):
        first = requests[request_of[place]].start
        found.append(replies[request_of[place]][start - first : stop - first])
    return found


def _request(wanted: Range) -> bytes:
    source, start, stop = wanted
    return source.store.fetch(source.location, source.path, source.stamp, start, stop)
