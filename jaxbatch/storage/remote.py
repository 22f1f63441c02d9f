"""Talks to a remote store through fsspec: retries passing faults, and keeps secrets out of errors.

A client's own errors quote URLs, headers and keys. So none of them is shown or chained. Only the
type and the status are passed on.
"""

import contextlib
import datetime
import functools
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from jaxbatch.errors import DataError, SourceError
from jaxbatch.extras import extra
from jaxbatch.storage import hub, web
from jaxbatch.storage.parallel import check_wanted, holding, pause
from jaxbatch.storage.stamps import Stamp, changed
from jaxbatch.storage.urls import is_http, shown

T = TypeVar("T")
StorageOptions = Mapping[str, Any] | None

RETRY_SECONDS = 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 8.0
_PASSING_STATUSES = {408, 425, 429}  # besides those from 500 up
# What stores call the version of an object, best first.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "sha"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "created"),
)
# Other file systems that are not asynchronous, such as FTP's, have one connection or file position.
_THREAD_SAFE = {"hf", "memory"}
_turn = threading.RLock()
_jitter = random.SystemRandom()  # leaves the global generator, which users seed, alone


class Store:
    """The file system that a URL lies on. Its `repr` shows nothing of the URL or the options."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}.")
        if "::" in url.partition("://")[0] or re.search(r"::[a-z0-9]+://", url):
            raise DataError(
                f"{shown(url)!r} is a chain of URLs. Name the file itself: jaxbatch has its own "
                "cache, and jb.Tars reads archives."
            )
        self._url, self._options = url, dict(options or {})
        self.is_http, self._scheme = is_http(url), url.partition("://")[0].lower()
        self._connection: tuple[int, Any, str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._url, self._options)

    @functools.cached_property
    def location(self) -> str:
        """What the file system calls the URL."""
        location = self._connect()[2]
        if self._scheme != "hf":
            return location
        return self.call(shown(self._url), lambda system: hub.pinned(system, location))

    def may_change(self, location: str) -> bool:
        """Says whether what lies at `location` could ever be something else."""
        return not (self._scheme == "hf" and hub.is_pinned(location))

    def call(self, name: str, request: Callable[[Any], T]) -> T:
        """Returns what `request` does with the fsspec file system. `name` is for messages."""
        system = self._connect()[1]
        safe = system.async_impl or self._scheme in _THREAD_SAFE
        with contextlib.nullcontext() if safe else holding(_turn):
            return _retrying(name, lambda: request(system))

    def info(self, location: str, name: str) -> dict[str, Any]:
        """Asks for an object's `size`, `type` and version."""

        def ask(system: Any) -> dict[str, Any]:
            if self.is_http:
                return web.info(system, location)
            if self.may_change(location):
                system.invalidate_cache(location)
            return system.info(location)

        return self.call(name, ask)

    def check(self, location: str, name: str, stamp: Stamp) -> None:
        """Raises unless the object still has this stamp."""
        if self.may_change(location):
            _compare(name, self.info(location, name), stamp)

    def fetch(self, location: str, name: str, stamp: Stamp, start: int, stop: int) -> bytes:
        """Returns a range of an object. Unless the store `is_http`, `check` it afterwards."""

        def attempt(system: Any) -> bytes:
            if self.is_http:
                data, info = web.get(system, location, start, stop)
                _compare(name, info, stamp)
            else:
                # The others open a file for it, which would read 5 MiB ahead.
                exact = {} if system.async_impl else {"cache_type": "none"}
                data = system.cat_file(location, start=start, end=stop, **exact)
            if len(data) != stop - start:
                self.check(location, name, stamp)
                raise web.BadReply
            return data

        return self.call(name, attempt)

    def _connect(self) -> tuple[int, Any, str]:
        if self._connection is None or self._connection[0] != os.getpid():
            self._connection = os.getpid(), *self._open()
        return self._connection

    def _open(self) -> tuple[Any, str]:
        name = shown(self._url)
        with extra("remote", f"Reading {name!r}"):
            import fsspec
        try:
            fsspec.get_filesystem_class(self._scheme)
        except ImportError as error:  # fsspec names the package, such as s3fs
            raise ImportError(f"Reading {name!r} needs another package: {error}") from None
        except ValueError:
            raise DataError(f"fsspec knows no such store as {name!r}. Check its scheme.") from None
        return _retrying(name, lambda: fsspec.core.url_to_fs(self._url, **self._options))


class NotFound(SourceError):
    """The store says that there is no such object."""


class Outage(SourceError):
    """The store kept failing for as long as it was tried."""


def stamp_of(info: Mapping[str, Any]) -> Stamp:
    """Makes a stamp from what a store says of an object."""
    for key in _VERSION_KEYS:
        if info.get(key):
            return Stamp(int(info["size"]), f"{key} {_version(info[key])}")
    # Nothing would show a change between runs, so no other run may use what this one caches.
    return Stamp(int(info["size"]), f"unversioned {os.urandom(8).hex()}")


def _retrying(name: str, call: Callable[[], T]) -> T:
    """Returns `call()`, which is tried again after ever longer pauses while its faults may pass."""
    patience = float(os.environ.get("JAXBATCH_RETRY_SECONDS", RETRY_SECONDS))
    first_fault, wait, tries = None, _FIRST_PAUSE, 0
    while True:
        check_wanted()
        try:
            return call()
        except DataError:
            raise
        except Exception as error:
            status, kind = _status(error), type(error).__name__
            missing = isinstance(error, FileNotFoundError) or status in (404, 410)
            passing = not missing and _may_pass(error, status)
        # These are raised outside `except`, so that the client's error is not their context.
        cause, tries = kind if status is None else f"status {status}", tries + 1
        if missing:
            raise NotFound(f"{name!r} does not exist, or was removed. Check the URL.")
        if status in (412, 416):
            raise changed(name)
        if not passing:
            raise SourceError(
                f"{name!r} cannot be read ({cause}). Check the URL, your credentials and "
                "storage_options."
            )
        first_fault = first_fault or time.monotonic()
        if (left := first_fault + patience - time.monotonic()) <= 0:
            raise Outage(
                f"{name!r} cannot be read after {tries} tries ({cause}). Check the URL and the "
                "network, and resume once the store is back. JAXBATCH_RETRY_SECONDS sets how long "
                f"to keep trying ({patience:g})."
            )
        pause(min(left, wait * _jitter.uniform(0.5, 1)))
        wait = min(2 * wait, _LONGEST_PAUSE)


def _compare(name: str, info: Mapping[str, Any], stamp: Stamp) -> None:
    key, _, version = str(stamp.modified).partition(" ")
    if info.get("size") not in (None, stamp.size) or _version(info.get(key) or version) != version:
        raise changed(name)


def _version(value: object) -> str:
    """Spells a version one way, since a store's listing and its other replies may not."""
    if isinstance(value, datetime.datetime):
        value = value.timestamp()
    return str(value).removeprefix("W/").strip('"')


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _status(error: BaseException) -> int | None:
    """Finds the HTTP status, wherever aiohttp, gcsfs, httpx or botocore put it."""
    for cause in _causes(error):
        reply = getattr(cause, "response", None)
        for status in (
            getattr(cause, "status", None) or getattr(cause, "code", None),
            getattr(reply, "status_code", None),
            isinstance(reply, dict) and reply.get("ResponseMetadata", {}).get("HTTPStatusCode"),
        ):
            if isinstance(status, int) and 400 <= status < 600:
                return int(status)
    return None


def _may_pass(error: BaseException, status: int | None) -> bool:
    if status is not None:
        return status >= 500 or status in _PASSING_STATUSES
    # Each client has its own classes for a lost connection, and they share only such words.
    names = " ".join(kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    lasting = ("Certificate", "Credential", "Permission")
    passing = ("Connect", "Timeout", "Payload", "Incomplete", "Transport", "Streaming", "BadReply")
    return any(word in names for word in passing) and not any(word in names for word in lasting)
