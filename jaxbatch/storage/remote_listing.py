"""Finds the objects that a URL names: one, those below a folder, or those that match a pattern."""

import re
import urllib.parse
from typing import Any, NamedTuple

from jaxbatch.errors import DataError
from jaxbatch.storage.fetching import MOST_WHOLE_BYTES
from jaxbatch.storage.remote import NotFound, StorageOptions, Store, check_not_a_page, stamp_of
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import shown
from jaxbatch.storage.web import is_stray_page
from jaxbatch.threads import thread_map

_WILDCARD = re.compile(r"[*?]|(?<!://)\[")  # a host's address may begin with a bracket
_MOST_DEPTH = 32  # a web server's pages may link in circles


class Found(NamedTuple):
    """What a URL names."""

    folder: str  # the URL itself, or what comes before its file name or first wildcard
    files: list[StoredFile]
    is_file: bool
    is_folder: bool = False  # neither holds for a pattern


def find(url: str, options: StorageOptions) -> Found:
    """Returns the files in no particular order, and none if there is no such object."""
    store, name = Store(url, options), shown(url)
    try:
        location = store.location
    except NotFound:
        return Found(name, [], False)
    wildcard = _WILDCARD.search(name)
    if wildcard is None and (one := _one_file(store, name)):
        return one
    folder = name.rstrip("/") if wildcard is None else name[: wildcard.start()].rpartition("/")[0]
    depth = name.rstrip("/").count("/") - folder.count("/")
    base = location.rstrip("/").rsplit("/", depth)[0]
    try:
        objects = _objects(store, name, base, location if wildcard else None)
    except NotFound:
        objects = {}
    if wildcard and not objects and (one := _one_file(store, name)):  # as in "photo[1].jpg"
        return one

    def file(place: str) -> StoredFile:
        below = place[len(base) :].lstrip("/")
        path = f"{folder}/{urllib.parse.unquote(below) if store.is_http else below}"
        return _file(store, place, path, objects[place] or store.info(place, path))

    files = thread_map(file, objects) if store.is_http else [file(place) for place in objects]
    return Found(folder, files, False, wildcard is None)


def subfolders(url: str, options: StorageOptions) -> list[str]:
    """Returns the names of the folders directly in one."""
    store, name = Store(url + "/", options), shown(url)
    if store.is_http:
        links = _links(store, name, store.location)
        return [urllib.parse.unquote(link.split("/")[-2]) for link in links if link.endswith("/")]
    listed = _afresh(store, name, "ls", store.location)
    folders = {info["name"].rstrip("/") for info in listed if info["type"] == "directory"}
    return [folder.rpartition("/")[2] for folder in folders - {store.location.rstrip("/")}]


def file_at(store: Store, location: str, path: str) -> StoredFile | None:
    """Returns the object at a location in the store, or `None` if the store says there is none."""
    try:
        info = store.info(location, path)
    except NotFound:
        return None
    check_not_a_page(info, path)
    return None if info["type"] == "directory" else _file(store, location, path, info)


def _one_file(store: Store, name: str) -> Found | None:
    if name.endswith("/"):
        return None
    try:
        info = store.info(store.location, name)
    except NotFound:  # in a bucket, a folder is only the start of a name
        return None
    # A web server shows a folder as a page of links.
    if info["type"] == "directory" or is_stray_page(info, name):
        return None
    return Found(name.rpartition("/")[0], [_file(store, store.location, name, info)], True)


def _afresh(store: Store, name: str, method: str, location: str) -> Any:
    """Lists with one of the file system's methods. It would otherwise recall an earlier answer."""

    def request(system: Any) -> Any:
        if store.may_change(location):
            system.invalidate_cache()
        return getattr(system, method)(location, detail=True)

    return store.call(name, request)


def _objects(store: Store, name: str, base: str, pattern: str | None) -> dict[str, Any]:
    """Returns what the store's listing says of each object, which for a web server is nothing."""
    if store.is_http:
        from fsspec.utils import glob_translate

        wanted = re.compile(glob_translate(urllib.parse.unquote(pattern or base + "/**")))
        deep = pattern is None or "**" in pattern
        depth = _MOST_DEPTH if deep else str(pattern).count("/") - base.count("/")
        links = _crawl(store, name, base + "/", depth)
        return {link: None for link in links if wanted.match(urllib.parse.unquote(link))}
    listed = _afresh(store, name, "glob" if pattern else "find", pattern or base)
    return {
        place: info
        for place, info in listed.items()
        if info["type"] == "file" and not place.endswith("/")  # which marks a folder
    }


def _crawl(store: Store, name: str, top: str, depth: int) -> set[str]:
    """Follows pages of links. fsspec's own walk takes a page that fails for an empty folder."""
    files: set[str] = set()
    pages = {top}
    for _ in range(depth):
        links = set().union(*thread_map(lambda page: _links(store, name, page), pages))
        pages = {link for link in links if link.endswith("/")}
        files |= links - pages
    return files


def _links(store: Store, name: str, page: str) -> set[str]:
    """Returns the links of a page that lead to what lies directly in its folder."""
    given = store.call(name, lambda system: system.ls(page, detail=False))
    links = (urllib.parse.urljoin(page, link) for link in given)
    return {link for link in links if re.fullmatch(re.escape(page) + "[^/?#:]+/?", link)}


def _file(store: Store, location: str, path: str, info: dict[str, Any]) -> StoredFile:
    if info.get("size") is None:
        raise DataError(f"The store does not give the size of {path!r}. Download the file first.")
    whole = bool(info.get("ignores ranges"))
    if whole and info["size"] > MOST_WHOLE_BYTES:
        raise DataError(
            f"The server of {path!r} sends only whole files, and this one has {info['size']:,} "
            f"bytes. The limit is then {MOST_WHOLE_BYTES:,}. Download it, or use a server that "
            "honours Range."
        )
    return StoredFile(path, stamp_of(info), store=store, location=location, only_whole=whole)
