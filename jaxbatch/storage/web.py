"""Requests to a web server, on the session of fsspec's HTTP file system.

fsspec's own calls drop the reply's status and headers. Those say which bytes came, and from which
version of the file, and they tell an outage from a missing file.
"""

import asyncio
import re
from collections.abc import Coroutine
from concurrent import futures
from typing import Any, TypeVar

from jaxbatch.threads import POLL_SECONDS, check_cancelled

T = TypeVar("T")
Info = dict[str, Any]

_SILENT_SECONDS = 30
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")
_ESCAPE = "([0-9A-Fa-f]{2})"
_UNSENDABLE = re.compile(rf"[^!-~]|%(?!{_ESCAPE})|/\.\.?/")


class BadReply(Exception):
    """A reply was short, or held other bytes than were asked for."""


class CompressedInTransit(Exception):
    """The server insists on compressing a file, so its ranges are not those of the file."""


def request(method: str, url: Any, **options: Any) -> Any:
    """Makes aiohttp's request, for a session that leaves the spelling of redirects alone."""
    import aiohttp

    return aiohttp.ClientRequest(method, _as_spelled(str(url)), **options)


def is_stray_page(info: Info, name: str) -> bool:
    """Says whether a reply is a web page, though the file's name is not that of one."""
    return bool(info.get("page")) and not name.lower().endswith(("htm", "html"))


def info(system: Any, url: str) -> Info:
    """Returns a file's size and version. It uses GET, since a signed URL allows nothing else."""
    return _wait(system, _get(system, url, 0, 1, measure=True))[1]


def get(system: Any, url: str, start: int, stop: int) -> tuple[bytes, Info]:
    """Returns a range of a file, and what the same reply says of the file."""
    return _wait(system, _get(system, url, start, stop, measure=False))


def _as_spelled(url: str) -> Any:
    """Parses a URL and keeps its escapes. aiohttp would turn `%2A` into `*`, and fail a signature.

    It still gets to mend what cannot be sent, such as a space, while the escapes are hidden.
    """
    from yarl import URL

    if _UNSENDABLE.search(url):
        mended = str(URL(re.sub(f"%{_ESCAPE}", r"%25\1", url)))
        url = re.sub(f"%25{_ESCAPE}", r"%\1", mended)
    return URL(url, encoded=True)


def _wait(system: Any, work: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(work, system.loop)
    try:
        while not futures.wait([future], POLL_SECONDS).done:
            check_cancelled()
        return future.result()
    finally:
        future.cancel()


async def _get(system: Any, url: str, start: int, stop: int, measure: bool) -> tuple[bytes, Info]:
    import aiohttp

    options = dict(system.kwargs)
    wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    options["headers"] = {**options.get("headers", {}), **wanted}
    if "timeout" not in system.client_kwargs:
        limit = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        options.setdefault("timeout", limit)
    session = await system.set_session()
    async with session.get(_as_spelled(url), auto_decompress=False, **options) as reply:
        found = {key: reply.headers.get(key) for key in ("ETag", "Last-Modified")}
        found |= {"type": "file", "page": reply.content_type == "text/html"}
        found["ignores ranges"] = reply.status == 200
        if measure and reply.status == 416:  # not even one byte
            return b"", found | {"size": 0}
        reply.raise_for_status()
        encoded = reply.headers.get("Content-Encoding", "identity") != "identity"
        if encoded and not found["page"] and not reply.url.path.endswith("gz"):
            raise CompressedInTransit
        if reply.status == 206:
            given = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if given is None or given[1] is None or int(given[1]) > start:
                raise BadReply
            position, size = int(given[1]), None if given[2] == "*" else int(given[2])
        else:  # The server ignored the range, and is sending the whole file.
            position, size = 0, reply.content_length
        count_all = size is None and reply.status != 206  # or it could be any other file
        pieces = []
        try:
            async for piece in reply.content.iter_any():
                pieces.append(piece[max(start - position, 0) : max(stop - position, 0)])
                position += len(piece)
                if position >= stop and not count_all:
                    break
        except aiohttp.ClientPayloadError:  # its cause has a status that the server never sent
            raise BadReply from None
        return b"".join(pieces), found | {"size": position if count_all else size}
