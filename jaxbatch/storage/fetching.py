"""Reads ranges of remote objects: neighbours in one request, and all requests at once."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxbatch.storage.cache import Cache, Key
from jaxbatch.storage.local import past_the_end
from jaxbatch.storage.parallel import MOST_AT_ONCE, at_once
from jaxbatch.storage.remote import Store
from jaxbatch.storage.spans import Span
from jaxbatch.storage.stamps import Stamp

BLOCK_BYTES = 2**18  # what the cache keeps of an object at a time
MOST_WHOLE_BYTES = 2**31  # of an object whose server ignores ranges, which is one block
_REQUEST_BYTES = 2**22
_ROUND_BYTES = MOST_AT_ONCE * _REQUEST_BYTES // 2  # a larger read is done in rounds
_GAP_BYTES = 2**12  # fetching this much in vain costs less than another request


class Object(NamedTuple):
    """One version of a remote file."""

    store: Store
    location: str
    path: str
    stamp: Stamp
    key: str
    only_whole: bool  # whether its server ignores ranges

    @property
    def block_bytes(self) -> int:
        """How much of it the cache keeps in an entry."""
        return max(self.stamp.size, 1) if self.only_whole else BLOCK_BYTES

    def block(self, number: int) -> "Range":
        """Returns the range of one entry."""
        start = number * self.block_bytes
        return self, start, min(start + self.block_bytes, self.stamp.size)

    def __repr__(self) -> str:
        return f"Object({self.path!r})"


Range = tuple[Object, int, int]  # with a start and a stop


def read(
    reads: Sequence[tuple[Object, memoryview, Sequence[Span]]], cache: Cache | None, single: bool
) -> None:
    """Fills the spans of each buffer: with whole blocks through `cache`, or else exactly."""
    objects = {source.key: source for source, _, _ in reads}
    wanted: dict[tuple[str, int], list[tuple[int, memoryview]]] = collections.defaultdict(list)
    for source, buffer, spans in reads:
        for offset, place, stop in spans:
            if place < stop and not 0 <= offset <= source.stamp.size - (stop - place):
                raise past_the_end(source.path, source.stamp.size)
            while place < stop:
                block, within = divmod(offset, source.block_bytes)
                count = min(stop - place, source.block_bytes - within)
                wanted[source.key, block].append((within, buffer[place : place + count]))
                offset, place = offset + count, place + count

    def load(keys: Sequence[Key]) -> list[bytes]:
        return _fetch([objects[str(key[0])].block(int(key[1])) for key in keys])

    if cache is None:
        pieces = [
            (
                (objects[key], start := objects[key].block(block)[1] + within, start + len(room)),
                room,
            )
            for (key, block), rooms in wanted.items()
            for within, room in rooms
        ]
        for part in _rounds([len(room) for _, room in pieces]):
            fetched = _fetch([where for where, _ in pieces[part]])
            for (_, room), data in zip(pieces[part], fetched, strict=True):
                room[:] = data
        return
    # The size of a block is in its key, since a server may ignore ranges on one day only.
    parts: dict[Key, list[tuple[int, memoryview]]] = {
        (key, block, objects[key].block_bytes): wanted[key, block] for key, block in sorted(wanted)
    }
    missing = [key for key, rooms in parts.items() if not cache.copy_parts(key, rooms)]
    for part in _rounds([int(key[2]) for key in missing]):
        blocks = cache.get_many(missing[part], load, costly=True, single=single)
        for key, data in zip(missing[part], blocks, strict=True):
            for within, room in parts[key]:
                room[:] = memoryview(data)[within : within + len(room)]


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
    for place in sorted(range(len(ranges)), key=lambda at: (ranges[at][0].key, ranges[at][1])):
        source, start, stop = ranges[place]
        if requests and requests[-1][0].key == source.key:
            _, first, end = requests[-1]
            near = start <= end + _GAP_BYTES and stop - first <= _REQUEST_BYTES
            if near or source.only_whole:
                start, stop = first, max(stop, end)
                requests.pop()
        request_of[place] = len(requests)
        requests.append((source, start, stop))
    replies = at_once(_request, requests)
    # A web server's reply names its version. Other stores have to be asked.
    unchecked = {source.key: source for source, _, _ in requests if not source.store.is_http}
    at_once(lambda o: o.store.check(o.location, o.path, o.stamp), unchecked.values())
    found = []
    for place, (_, start, stop) in enumerate(ranges):
        first = requests[request_of[place]][1]
        found.append(replies[request_of[place]][start - first : stop - first])
    return found


def _request(wanted: Range) -> bytes:
    source, start, stop = wanted
    return source.store.fetch(source.location, source.path, source.stamp, start, stop)
