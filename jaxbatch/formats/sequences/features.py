"""A folder of `.npy` files that each hold one sequence, and so are read whole."""

import collections
import io
import os
import sys
from collections.abc import Iterable

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.arrays import npy
from jaxbatch.formats.sequences.frame_labels import read_names
from jaxbatch.storage.buffers import bytes_in
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import StorageOptions, StrPath, list_files, portable_name
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.text import path_of, text_file

_START_BYTES = 4_096  # a page, and far more than the header of any array of numbers


class NamedFiles:
    """Finds `NAME` + `extension`, however the system spells its accents or the extension's case."""

    def __init__(self, root: StrPath, extension: str, options: StorageOptions = None) -> None:
        if not isinstance(root, str | os.PathLike) or os.path.isfile(root):
            # A list is not shown, since its URLs may hold secrets.
            got = repr(root) if isinstance(root, str | os.PathLike) else f"a {type(root).__name__}"
            raise ValueError(f"Expected a folder of {extension} files, but got {got}.")
        listing = list_files(root, options)
        self._root, self._extension, self._options = listing.root, extension, options
        self._files: dict[str, StoredFile | str] = {}  # a broken link has only its path
        prefix = len(os.path.join(self._root, ""))
        found: list[tuple[str, StoredFile | str]] = [(f.name, f.stored) for f in listing.files]
        found += [(portable_name(path[prefix:]), path) for path in listing.broken_links]
        for whole_name, file in found:
            if whole_name.lower().endswith(extension):
                name = whole_name[: -len(extension)]
                if name in self._files:
                    raise DataError(
                        f"{path_of(file)!r} and {self.path(name)!r} have one name. Remove one."
                    )
                self._files[name] = file
        if not self._files:
            raise DataError(f"{self._root!r} has no {extension} files. Check the path.")

    def path(self, name: str) -> str:
        """Returns where the file is, or where it should be."""
        return path_of(self._files.get(name) or os.path.join(self._root, name + self._extension))

    def file(self, name: str) -> StoredFile:
        """Returns the file as it was when the folder was listed."""
        if not isinstance(file := self._files.get(name), StoredFile):
            raise DataError(f"{self.path(name)!r} cannot be read: No such file. Add or restore it.")
        return file

    def choose(
        self, names: StrPath | Iterable[str] | None, encoding: str | None = None
    ) -> tuple[str, ...]:
        """Returns all names in order, or else the given ones, which may have an extension."""
        if names is None:
            return tuple(sorted(self._files))
        where = "names"
        if isinstance(names, str | os.PathLike):
            file = text_file(names, self._options)
            where, names = repr(path_of(file)), read_names(file, encoding)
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
            if spelling in self._files:
                return spelling
            if extension.lower() in (self._extension, ".txt") and stem in self._files:
                return stem
        raise DataError(
            f"{where} has {name!r}, but {self._root!r} has no such {self._extension} file. "
            "Give each name as a path below that folder."
        )


def header_of(file: StoredFile) -> npy.NpyHeader:
    """Reads only the header, which must describe numbers that the file has room for."""
    header = _header(file, file.read(0, _START_BYTES), file.size)
    if not is_numeric(header.dtype):
        raise DataError(
            f"{file.path!r} holds {header.dtype}, which a device cannot hold. Save it as numbers."
        )
    return header


def claimed_shape(files: NamedFiles, name: str) -> tuple[int, ...]:
    """Returns the shape in the header of a file that may be cut short, or `()` if it has none."""
    try:
        file = files.file(name)
        return _header(file, file.read(0, _START_BYTES), sys.maxsize).shape
    except SourceError:
        raise
    except DataError:
        return ()


def load(file: StoredFile, header: npy.NpyHeader, cache: Cache) -> np.ndarray:
    """Like `np.load`, for a file whose `header_of` is known."""
    values = np.empty(header.shape[::-1] if header.fortran else header.shape, header.dtype)
    file.read_into(bytes_in(values).data, [(header.offset, 0, values.nbytes)], cache)
    return values.T if header.fortran else values


def _header(file: StoredFile, start: bytes, size: int) -> npy.NpyHeader:
    with npy.intact(file.path):
        return npy.read_header(io.BytesIO(start), size)
