"""Holds the files of a listing, compactly enough for millions of them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxbatch.offsets import Numbers
from jaxbatch.storage.stamps import Inode, Stamp
from jaxbatch.storage.stored_file import StoredFile


class File(NamedTuple):
    """A regular file."""

    name: str  # below the root, with "/" between folders, and the same on every system
    path: str  # absolute, as the operating system spells it, or a URL without its secrets
    size: int
    real: str  # the same for all links to one file
    linked: bool  # whether a link leads to it
    stored: StoredFile


class FileTable(Sequence[StoredFile]):
    """Listed files as columns, which take a sixth of the memory of an object for each.

    A file is plain if it is local, no link leads to it, and its name is the rest of its path.

    Args:
        prefixes: What comes before the name in a plain file's path, and in its real path.
        statuses: Each file's size, the times of its last change and of its inode's, and that
            inode's number. Of those that are not plain, only the size.
        others: The files that are not plain, by number.

    Attributes:
        names: Each file's name below the root.
        sizes: Each file's bytes.
    """

    def __init__(
        self,
        prefixes: tuple[str, str],
        names: Iterable[str],
        statuses: Int64[np.ndarray, "files 4"],
        others: dict[int, File],
    ) -> None:
        self._prefixes, self._statuses, self._others = prefixes, statuses, others
        self.names, self.sizes = tuple(names), statuses[:, 0].copy()
        self._samples = np.zeros(len(statuses), np.int64)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, number: int) -> StoredFile:  # type: ignore[override]
        return self._stored(number, *self._statuses[number].tolist())

    def take(self, numbers: Numbers) -> Iterator[StoredFile]:
        """Yields some of the files."""
        return map(self._stored, numbers.tolist(), *self._statuses[numbers].T.tolist())

    def path(self, number: int) -> str:
        """Returns a file's path."""
        if number in self._others:
            return self._others[number].path
        return self._prefixes[0] + self.names[number].replace("/", os.sep)

    def file(self, number: int) -> File:
        """Returns all that is known of a file."""
        if number in self._others:
            return self._others[number]
        name, stored = self.names[number], self[number]
        stored.inode = stored.inode._replace(sample=[0])  # so that it can outlive the table
        real = self._prefixes[1] + name.replace("/", os.sep)
        return File(name, stored.path, stored.size, real, False, stored)

    def subset(self, numbers: Numbers) -> "FileTable":
        """Returns the table of these files, in this order."""
        odd = np.flatnonzero(np.isin(numbers, list(self._others)))
        others = {at: self._others[numbers.item(at)] for at in odd.tolist()}
        names = np.array(self.names, object)[numbers]
        return FileTable(self._prefixes, names, self._statuses[numbers], others)

    def sorted(self) -> "FileTable":
        """Returns the table in order of name, and then of path."""
        keys: Sequence[str] = self.names
        if shared := {file.name for file in self._others.values()}:
            keys = [f"{n}\0{self.path(at)}" if n in shared else n for at, n in enumerate(keys)]
        return self.subset(np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64))

    def perhaps_repeated(self) -> list[int]:
        """Returns the numbers of all files that could be the same as another."""
        prefix, reals = self._prefixes[1], {file.real for file in self._others.values()}
        names = {real.removeprefix(prefix).replace(os.sep, "/") for real in reals}
        listed = enumerate(self.names if names else ())
        return [at for at, name in listed if name in names or at in self._others]

    def _stored(
        self, number: int, size: int, modified: int, touched: int, inode: int
    ) -> StoredFile:
        if number in self._others:
            return self._others[number].stored
        sample = self._samples[number : number + 1]  # a view, so that checks fill it
        return StoredFile(self.path(number), Stamp(size, modified), Inode(touched, inode, sample))
