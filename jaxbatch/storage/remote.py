"""Talks to a remote store through fsspec: retries passing faults, and keeps secrets out of errors.

A client's own errors quote URLs, headers and keys. So none of them is shown or chained. Only the
type and the status are passed on.
"""

import contextlib
import datetime
import email.utils
import functools
import hashlib
import os
import random
import re
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from jaxbatch.errors import DataError, SourceError, extra
from jaxbatch.storage import hub, web
from jaxbatch.storage.stamps import Stamp, changed
from jaxbatch.storage.urls import is_http, shown
from jaxbatch.threads import check_cancelled, holding, pause

T = TypeVar("T")
StorageOptions = Mapping[str, Any] | None

RETRY_SECONDS = 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 8.0
_ASKED_SHARE = 0.1  # of a wait that the store asks for counts, so two of the Hub's windows fit
_PASSING_STATUSES = {408, 425, 429}  # besides those from 500 up
# What stores call the version of an object, best first. On GCS the ETag changes with metadata.
_VERSION_KEYS = (
    *("generation", "ETag", "etag", "blob_id", "sha"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "created"),
)
# Other file systems that are not asynchronous, such as FTP's, have one connection or file position.
# On the Hub's repositories, calls take turns so that one listing answers them all.
_THREAD_SAFE = ("hf://buckets/", "memory://")
_turn = threading.RLock()
_jitter = random.SystemRandom()  # leaves the global generator, which users seed, alone
_ANY_SIZE = 2**40
_CONNECTIONS = 100  # as many as aiohttp allows, where botocore would allow 10
# These say how to reach an object or prove who asks, and never which object it is. A web server's
# headers, params and auth are not among them, since it may send each caller another file.
_NO_PART_OF_IDENTITY = {
    *("key", "secret", "token", "password", "profile", "session"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
    *("account_key", "sas_token", "credential", "client_id", "client_secret"),
    *("trust_env", "request_class"),
}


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
        # An option's `repr` may hold its address, which differs in a worker.
        return Store, (self._url, self._options), {"identity": self.identity}

    @functools.cached_property
    def identity(self) -> str:
        """A hash of the settings, from the options or the URL, that may choose the object."""
        return identity(self._connect()[1].storage_options)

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

    def needs_check(self, location: str, stamp: Stamp) -> bool:
        """Says whether `fetch` could give another version's bytes without noticing."""
        named = self.is_http or self._generation(location, stamp)
        return not named and self.may_change(location)

    def call(self, name: str, request: Callable[[Any], T], *, concurrent: bool = False) -> T:
        """Returns what `request` does with the fsspec file system. `name` is for messages."""
        system = self._connect()[1]
        safe = concurrent or system.async_impl or self._url.startswith(_THREAD_SAFE)
        with contextlib.nullcontext() if safe else holding(_turn):
            return _retrying(name, lambda: request(system))

    def info(self, location: str, name: str) -> dict[str, Any]:
        """Asks for an object's `size`, `type` and version."""

        def ask(system: Any) -> dict[str, Any]:
            if self.is_http:
                return web.info(system, location)
            if self.may_change(location):
                system.invalidate_cache(location)
                # adlfs would still answer from its listing of the folder.
                system.invalidate_cache(location.rpartition("/")[0])
            return system.info(location)

        return self.call(name, ask)

    def check(self, location: str, name: str, stamp: Stamp) -> None:
        """Raises unless the object still has this stamp."""
        if self.may_change(location):
            _compare(name, self.info(location, name), stamp)

    def fetch(self, location: str, name: str, stamp: Stamp, start: int, stop: int) -> bytes:
        """Returns a range of an object. If it `needs_check`, `check` it afterwards."""
        generation, is_commit = self._generation(location, stamp), not self.may_change(location)
        if is_commit:  # or each thread of a new worker would list its folder
            self.info(location, name)

        def attempt(system: Any) -> bytes:
            if self.is_http:
                data, info = web.get(system, location, start, stop)
                check_not_a_page(info, name)
                _compare(name, info, stamp)
            elif generation:
                try:
                    data = system.cat_file(generation, start=start, end=stop)
                except FileNotFoundError:
                    data = b""  # The check below says what became of it.
            else:
                # The others open a file for it, which would read 5 MiB ahead.
                exact = {} if system.async_impl else {"cache_type": "none"}
                data = system.cat_file(location, start=start, end=stop, **exact)
            if len(data) != stop - start:
                self.check(location, name, stamp)
                raise web.BadReply
            return data

        return self.call(name, attempt, concurrent=is_commit)

    def whole(self, location: str, name: str) -> bytes:
        """Returns all of an object, in whatever version it has, from a single request."""

        def attempt(system: Any) -> bytes:
            if not self.is_http:
                return system.cat_file(location)
            data, info = web.get(system, location, 0, _ANY_SIZE)
            check_not_a_page(info, name)
            if info["size"] not in (None, len(data)):
                raise web.BadReply
            return data

        return self.call(name, attempt)

    def _generation(self, location: str, stamp: Stamp) -> str | None:
        """Returns gcsfs's name for the listed version of an object, if it has one."""
        key, _, number = str(stamp.modified).partition(" ")
        if key != "generation" or self._scheme not in ("gs", "gcs"):
            return None
        # Many of its releases ignore `generation=`, and some misread a name with "#", "?" or ":".
        pinned, meant = f"{location}#{number}", (*location.split("/", 1), number)
        return pinned if self._connect()[1].split_path(pinned) == meant else None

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

        def open_system() -> tuple[Any, str]:
            options = with_defaults(self._scheme, self._options)
            system, location = fsspec.core.url_to_fs(self._url, **options)
            return hub.shared(system) if self._scheme == "hf" else system, location

        return _retrying(name, open_system)


class NotFound(SourceError):
    """The store says that there is no such object."""


class Outage(SourceError):
    """The store kept failing for as long as it was tried."""


def check_not_a_page(info: web.Info, name: str) -> None:
    """Raises if a web server has sent a page in place of a file."""
    if web.is_stray_page(info, name):
        raise SourceError(
            f"{name!r} leads to a web page in place of the file, as a link does once it or its "
            "login has expired. Renew it, and make the source again."
        )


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
        check_cancelled()
        try:
            return call()
        except DataError:
            raise
        except Exception as error:
            status, kind = _status(error), type(error).__name__
            missing = isinstance(error, FileNotFoundError) or status in (404, 410)
            passing, asked = not missing and _may_pass(error, status), _asked_wait(error)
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
        if (left := first_fault + patience - time.monotonic()) <= asked * _ASKED_SHARE:
            cause += f", and it asks for a wait of {asked:,.0f} seconds" if asked else ""
            raise Outage(
                f"{name!r} cannot be read after {tries} tries ({cause}). Check the URL and the "
                "network, and resume once the store is back. JAXBATCH_RETRY_SECONDS sets how long "
                f"to keep trying ({patience:g})."
            )
        pause(asked + min(left, wait * _jitter.uniform(0.5, 1)))
        first_fault += asked * (1 - _ASKED_SHARE)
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


def _asked_wait(error: BaseException) -> float:
    """Returns the seconds of a reply's `Retry-After`, or until its used-up `RateLimit` renews."""
    headers: dict[str, str] = {}
    for cause in _causes(error):
        reply = getattr(cause, "response", cause)
        if isinstance(reply, dict):
            found = reply.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            found = getattr(reply, "headers", None)
        headers |= {name.lower(): value for name, value in (found or {}).items()}
    if window := re.search(r"\br=0\s*;\s*t=([0-9]+)", headers.get("ratelimit", "")):
        return float(window[1])
    if (after := headers.get("retry-after", "")).isdecimal():
        return float(after)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(after).timestamp() - time.time(), 0)
    return 0


def _may_pass(error: BaseException, status: int | None) -> bool:
    if status is not None:
        return status >= 500 or status in _PASSING_STATUSES
    # Each client has its own classes for a lost connection, and they share only such words.
    names = " ".join(kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    lasting = ("Certificate", "Credential", "Permission")
    passing = ("Connect", "Timeout", "Payload", "Incomplete", "Transport", "Streaming", "BadReply")
    return any(word in names for word in passing) and not any(word in names for word in lasting)


def with_defaults(scheme: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options for a store's client, in which the user's own settings win."""
    from fsspec import config, get_filesystem_class

    # fsspec also takes settings from under the scheme's name and from its configuration, and a
    # default that was passed beside those would replace them.
    options = dict(given)
    options = config.apply_config(get_filesystem_class(scheme), options.pop(scheme, {}) | options)

    def add(group: str, **defaults: Any) -> None:
        options[group] = defaults | dict(options.get(group) or {})

    # Only if there is a proxy, since aiohttp then also searches ~/.netrc for each request.
    has_proxy = bool({"http", "https"} & urllib.request.getproxies().keys())
    if scheme in ("http", "https") and "get_client" not in options:
        as_spelled = {"requote_redirect_url": False, "request_class": web.request}
        add("client_kwargs", trust_env=has_proxy, **as_spelled)
    elif scheme in ("s3", "s3a"):
        add("config_kwargs", max_pool_connections=_CONNECTIONS)
    elif scheme in ("gs", "gcs"):
        add("session_kwargs", trust_env=has_proxy)
        options.setdefault("version_aware", True)
    return options


def identity(options: Mapping[str, Any]) -> str:
    """Hashes the options that may choose between objects of one URL.

    >>> identity({"secret": "old"}) == identity({"secret": "new"})
    True
    >>> identity({"params": {"key": "a"}}) == identity({"params": {"key": "b"}})
    False
    """
    return hashlib.sha256(ascii(_telling(options)).encode()).hexdigest()


def _telling(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    kept = []
    for name in sorted(options.keys() - _NO_PART_OF_IDENTITY):
        value = options[name]
        if isinstance(value, Mapping):
            value = _telling(value) if name.endswith("_kwargs") else list(value.items())
        kept.append((name, value))
    return kept
