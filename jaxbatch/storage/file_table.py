"""Many listed files, held in columns so that millions take little memory and pickle quickly."""

import os
from collections.abc import Sequence

import numpy as np

from jaxbatch.storage.listing import File
from jaxbatch.storage.stamps import Inode, Stamp
from jaxbatch.storage.stored_file import StoredFile


class FileTable:
    """Gives back the `StoredFile` of each of `files` by its number.

    Attributes:
        names: Each file's name below the root.
        sizes: Each file's bytes.
        is_remote: Whether they were named by URLs.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self.names = tuple(file.name for file in files)
        self.sizes = np.array([file.size for file in files], np.int64)
        self.is_remote = files[0].stored.is_remote
        self._root = files[0].path[: -len(files[0].name)]
        self._statuses = np.zeros((len(files), 3), np.int64)
        self._samples = np.zeros((len(files), 1), np.int64)
        self._others: dict[int, StoredFile] = {}  # those that the columns cannot describe
        for number, (name, path, _, _, _, stored) in enumerate(files):
            if stored.is_remote or path != self._path(name) or not _fits(stored.stamp.modified):
                self._others[number] = stored
            else:
                touched, inode_number, self._samples[number] = stored.inode
                self._statuses[number] = stored.stamp.modified, touched, inode_number

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, number: int) -> StoredFile:
        if number in self._others:
            return self._others[number]
        modified, touched, inode_number = self._statuses[number].tolist()
        stamp = Stamp(self.sizes.item(number), modified)
        inode = Inode(touched, inode_number, self._samples[number])  # a view, so checks fill it
        return StoredFile(self._path(self.names[number]), stamp, inode)

    def _path(self, name: str) -> str:
        return self._root + name.replace("/", os.sep)


def _fits(nanoseconds: int | str) -> bool:
    return isinstance(nanoseconds, int) and abs(nanoseconds) < 2**63
