"""The files of one kind under a folder, by their names without the extension."""

import collections
import os
from collections.abc import Iterable

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.frame_labels import read_names
from jaxbatch.storage.listing import StrPath, list_files, portable_name


class NamedFiles:
    """Finds `NAME` + `extension`, however the system spells its accents or the extension's case."""

    def __init__(self, root: StrPath, extension: str) -> None:
        if not isinstance(root, str | os.PathLike) or os.path.isfile(root):
            raise ValueError(f"Expected a folder of {extension} files, but got {root!r:.200}.")
        listing = list_files(root)
        self._root, self._extension = listing.root, extension
        self._spellings: dict[str, str | None] = {}  # None where it is the obvious one
        broken = [path for path, why in listing.skipped.items() if why == "a broken link"]
        prefix = len(os.path.join(self._root, ""))
        for path in [*(file.path for file in listing.files), *broken]:
            if path.lower().endswith(extension):
                name = portable_name(path[prefix : -len(extension)])
                if name in self._spellings:
                    raise DataError(f"{path!r} and {self.path(name)!r} have one name. Remove one.")
                self._spellings[name] = None if path == self.path(name) else path
        if not self._spellings:
            raise DataError(f"{self._root!r} has no {extension} files. Check the path.")

    def path(self, name: str) -> str:
        """Returns where the file is, or where it should be."""
        return self._spellings.get(name) or os.path.join(self._root, name + self._extension)

    def choose(
        self, names: StrPath | Iterable[str] | None, encoding: str | None = None
    ) -> tuple[str, ...]:
        """Returns all names in order, or else the given ones, which may have an extension."""
        if names is None:
            return tuple(sorted(self._spellings))
        where = "names"
        if isinstance(names, str | os.PathLike):
            where, names = repr(os.fspath(names)), read_names(names, encoding)
        elif isinstance(names, set | frozenset):
            names = sorted(names)
        chosen = tuple(self._find(name, where) for name in names)
        if not chosen:
            raise DataError(f"{where} is empty. Name at least one file.")
        if repeats := [name for name, count in collections.Counter(chosen).items() if count > 1]:
            raise DataError(f"{where} has {arguments.listed(repeats)} twice. Name each file once.")
        return chosen

    def _find(self, given: StrPath, where: str) -> str:
        name = portable_name(os.fspath(given))
        for spelling in (name, name.replace("\\", "/").removeprefix("./")):
            stem, extension = os.path.splitext(spelling)
            if spelling in self._spellings:
                return spelling
            if extension.lower() in (self._extension, ".txt") and stem in self._spellings:
                return stem
        raise DataError(
            f"{where} has {name!r}, but {self._root!r} has no such {self._extension} file. "
            "Give each name as a path below that folder."
        )
