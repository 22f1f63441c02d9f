"""Reads the files below a folder or URL by name, where a file may rightly be absent.

A Zarr store leaves out the chunks that hold only the fill value. So a file that is absent must be
told from one that was removed, and from one that a store failed to send.
"""

import bisect
import hashlib
import os
import urllib.parse

from jaxbatch.errors import DataError
from jaxbatch.storage import local, remote_listing
from jaxbatch.storage.file_table import FileTable
from jaxbatch.storage.listing import StorageOptions, list_files, spelled_out, subfolders
from jaxbatch.storage.remote import NotFound, Store
from jaxbatch.storage.stamps import changed
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import is_url, shown


class KeyedFiles:
    """Files by key: their path below the root, with "/" between folders.

    Attributes:
        name: The root, without its secrets.
    """

    def __init__(self, root: str, options: StorageOptions) -> None:
        self._store, self._options = Store(root, options) if is_url(root) else None, options
        self._root = root if self._store else os.path.abspath(spelled_out(root)[0])
        self.name, self.is_remote = shown(self._root).rstrip("/"), self._store is not None
        self._found: dict[str, StoredFile | None] = {}
        self._listed: dict[str, FileTable] = {}

    def find(self, key: str) -> StoredFile | None:
        """Returns the file as it was when it was first asked for, or `None` if there was none."""
        if key not in self._found:
            self._found.setdefault(key, self._look_up(key))
        return self._found[key]

    def found(self, key: str) -> StoredFile | None:
        """Like `find`, but never asks a remote store."""
        return self._found.get(key) if self.is_remote else self.find(key)

    def folders_in(self, folder: str) -> list[str]:
        """Returns the names of a folder's subfolders, or none if it cannot be listed."""
        return sorted(subfolders(self._below(self._root, folder), self._options))

    def snapshot(self, folder: str) -> str | None:
        """Lists a folder, so that `read` gives its files as they are now, or else an error.

        Returns a string that changes with any of them but the hidden ones. For a web server it
        does nothing and returns `None`, since each file's version would cost a request.
        """
        if self._store is not None and self._store.is_http:
            return None
        listing = list_files(self._below(self._root, folder), self._options)
        for link in listing.broken_links:
            raise DataError(f"{link!r} is a broken link. Restore its target.")
        self._listed[folder], hasher = listing.table, hashlib.sha256()
        for number in range(len(listing.table)):
            hasher.update(listing.table[number].key.encode())
        return hasher.hexdigest()

    def read(self, key: str, part: slice | None = None) -> bytes | None:
        """Returns a file's bytes or a `part` of them, or `None` if there is no such file."""
        folder = next((own for own in _parents(key) if own in self._listed), None)
        if folder is not None:
            file = self._listed_file(folder, key)
        elif self._store is None or part is not None:
            file = self.find(key)
        else:  # in one request, where finding it first would take two or three
            try:
                return self._store.whole(self._location(key), self._path(key))
            except NotFound:
                file = None
        if file is not None:
            return file.read() if part is None else file.read(part.start, part.stop)
        if folder is None:  # All files are absent from a store that was removed or has expired.
            for known in [*filter(None, self._found.copy().values())][:1]:
                known.check()
        return None

    def _listed_file(self, folder: str, key: str) -> StoredFile | None:
        table, name = self._listed[folder], key[len(folder) :].lstrip("/")
        number = bisect.bisect_left(table.names, name)
        if table.names[number : number + 1] == (name,):
            return table[number]
        if not self.is_remote and os.path.lexists(self._path(key)):
            raise changed(self._path(key))
        return None

    def _look_up(self, key: str) -> StoredFile | None:
        path = self._path(key)
        if self._store is not None:
            return remote_listing.file_at(self._store, self._location(key), path)
        try:
            return StoredFile.local(path, os.stat(path))
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(path):
                raise DataError(f"{path!r} is a broken link. Restore its target.") from None
            return None
        except OSError as error:
            raise local.unreadable(path, error) from error

    def _path(self, key: str) -> str:
        return f"{self.name}/{key}" if self.is_remote else os.path.join(self.name, *key.split("/"))

    def _location(self, key: str) -> str:
        assert self._store is not None
        return self._below(self._store.location, key)

    def _below(self, root: str, key: str) -> str:
        """Adds a key to a path. A web server's query, such as a signature, stays at the end."""
        if self._store is None or not self._store.is_http:
            return f"{root.rstrip('/')}/{key}" if key else root
        root, mark, query = root.partition("?")
        return f"{root.rstrip('/')}/{urllib.parse.quote(key)}".rstrip("/") + mark + query


def _parents(key: str) -> list[str]:
    parts = key.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts))]
