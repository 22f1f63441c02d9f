"""Finds the objects that a URL names: one, those below a folder, or those that match a pattern."""

import re
import urllib.parse
from typing import Any, NamedTuple

from jaxbatch.errors import DataError
from jaxbatch.storage.parallel import at_once
from jaxbatch.storage.remote import NotFound, StorageOptions, Store, retrying, stamp_of
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import shown

_MOST_DEPTH = 32  # a web server's pages may link in circles


class Found(NamedTuple):
    """What a URL names."""

    folder: str  # the URL itself, or what comes before its file name or first wildcard
    files: list[StoredFile]
    is_file: bool


def find(url: str, options: StorageOptions) -> Found:
    """Returns the files in no particular order, and none if there is no such object."""
    store, name = Store(url, options), shown(url)
    location = store.location
    wildcard = re.search(r"[*\[]" if store.is_http else r"[*?\[]", name.partition("://")[2])
    if wildcard is None and not url.endswith("/"):
        try:
            info = store.info(location, name)
        except NotFound:
            info = {"type": "directory"}  # in a bucket, a folder is only the start of a name
        # A web server shows a folder as a page of links.
        is_page = info.get("page") and "." not in name.rpartition("/")[2]
        if info["type"] != "directory" and not is_page:
            return Found(name.rpartition("/")[0], [_file(store, location, name, info)], True)
    folder = name.rstrip("/")
    if wildcard is not None:
        folder = name[: name.index("://") + 3 + wildcard.start()].rpartition("/")[0]
    depth = name.rstrip("/").count("/") - folder.count("/")
    base = location.rstrip("/").rsplit("/", depth)[0]
    try:
        objects = _objects(store, name, base, location if wildcard else None)
    except NotFound:
        objects = {}

    def file(place: str) -> StoredFile:
        below = place[len(base) :].lstrip("/")
        path = f"{folder}/{urllib.parse.unquote(below) if store.is_http else below}"
        return _file(store, place, path, objects[place] or store.info(place, path))

    return Found(folder, at_once(file, objects) if store.is_http else [*map(file, objects)], False)


def remote_subfolders(url: str, options: StorageOptions) -> list[str]:
    """Returns the names of the folders directly in one."""
    store, name = Store(url + "/", options), shown(url)
    if store.is_http:
        links = _links(store.system, name, store.location)
        return [urllib.parse.unquote(link.split("/")[-2]) for link in links if link.endswith("/")]
    store.system.invalidate_cache()
    listed = retrying(name, lambda: store.system.ls(store.location, detail=True))
    folders = {info["name"].rstrip("/") for info in listed if info["type"] == "directory"}
    return [folder.rpartition("/")[2] for folder in folders - {store.location.rstrip("/")}]


def _objects(store: Store, name: str, base: str, pattern: str | None) -> dict[str, Any]:
    """Returns what the store's listing says of each object, which for a web server is nothing."""
    system = store.system
    if store.is_http:
        from fsspec.utils import glob_translate

        wanted = re.compile(glob_translate(pattern or base + "/**"))
        deep = pattern is None or "**" in pattern
        depth = _MOST_DEPTH if deep else str(pattern).count("/") - base.count("/")
        links = _crawl(system, name, base + "/", depth)
        return {link: None for link in links if wanted.match(urllib.parse.unquote(link))}
    system.invalidate_cache()
    if pattern is None:
        listed = retrying(name, lambda: system.find(base, detail=True))
    else:
        listed = retrying(name, lambda: system.glob(pattern, detail=True))
    return {
        place: info
        for place, info in listed.items()
        if info["type"] == "file" and not place.endswith("/")  # which marks a folder
    }


def _crawl(system: Any, name: str, top: str, depth: int) -> set[str]:
    """Follows pages of links. fsspec's own walk takes a page that fails for an empty folder."""
    files: set[str] = set()
    pages = {top}
    for _ in range(depth):
        links = set().union(*at_once(lambda page: _links(system, name, page), pages))
        pages = {link for link in links if link.endswith("/")}
        files |= links - pages
    return files


def _links(system: Any, name: str, page: str) -> set[str]:
    """Returns the links of a page that lead to what lies directly in its folder."""
    given = retrying(name, lambda: system.ls(page, detail=False))
    links = (urllib.parse.urljoin(page, link) for link in given)
    return {link for link in links if re.fullmatch(re.escape(page) + "[^/?#:]+/?", link)}


def _file(store: Store, location: str, path: str, info: dict[str, Any]) -> StoredFile:
    if info.get("size") is None:
        raise DataError(f"The store does not give the size of {path!r}. Download the file first.")
    return StoredFile(path, stamp_of(info), store=store, location=location)
