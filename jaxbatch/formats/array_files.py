"""Opens an array file of any supported format, going by its content rather than its name."""

import glob
import os
from collections.abc import Collection, Sequence

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats import hdf5, hdf5_fields, npy, npz
from jaxbatch.formats.stored import StoredArray, for_each
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import (
    Paths,
    StorageOptions,
    StrPath,
    find_file,
    find_files,
    in_order,
    portable_name,
)
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import is_url, shown

_REMEDIES = {  # for older versions of formats that are HDF5 today
    b"CDF": "It is netCDF 3. Convert it with nccopy -4, or pass a dict of its netCDF4 variables.",
    b"MATLAB": "Save it with -v7.3, or pass a dict of the arrays from scipy.io.loadmat.",
}


def named_files(
    paths: Paths, options: StorageOptions, suffixes: tuple[str, ...], what: str
) -> list[str | StoredFile]:
    """Returns the remote files and the local paths that `paths` names.

    Unlike `find_files`, it takes only what lies directly in a folder, since the folders within
    are usually other splits, and it keeps a broken link, which stands for missing rows.
    """

    def files_of(path: str) -> Sequence[str | StoredFile]:
        found: Sequence[str | StoredFile]
        if is_url(path):
            folder = shown(path).rstrip("/") + "/"
            found = [
                file
                for file in find_files(path, options, suffixes=suffixes)
                if not (file.path.startswith(folder) and "/" in file.path.removeprefix(folder))
            ]
        else:
            found = _local_matches(path, suffixes)
        if not found:
            raise DataError(
                f"{shown(path)!r} names no {what} (the working folder is {os.getcwd()!r}). Give a "
                f'file, a pattern such as "train/*{suffixes[0]}", or a folder of such files.'
            )
        return found

    given = in_order(paths)
    parts = for_each(files_of, given, remote=any(map(is_url, given)))
    return arguments.distinct("paths", [file for part in parts for file in part])


def as_stored(file: StrPath | StoredFile) -> StoredFile:
    """Returns the file, as it is now if it was given by its path."""
    return file if isinstance(file, StoredFile) else find_file(file)


def open_arrays(
    path: StrPath | StoredFile, wanted: Collection[str] | None, cache: Cache | None = None
) -> dict[str, StoredArray]:
    """Returns the arrays of an `.npy`, `.npz` or HDF5 file by name. Only headers are read.

    One that cannot be read is an error if it is `wanted`, which by default all are.
    """
    file = as_stored(path)
    cache = cache or Cache(0, False)
    start = file.read(0, len(npy.MAGIC), cache)
    if start == npy.MAGIC:
        return npy.open_npy(file, cache)
    if start.startswith(b"PK"):
        return npz.open_npz(file, wanted, cache)
    if hdf5.is_hdf5(file, cache):
        return hdf5_fields.open_hdf5(file, wanted, cache)
    found = f"begins with {start!r}" if start else "is empty"
    remedies = (remedy for mark, remedy in _REMEDIES.items() if start.startswith(mark))
    raise DataError(
        f"{file.path!r} {found}, so it is not an .npy, .npz or HDF5 file. "
        + next(remedies, "Save it with np.save, np.savez or h5py.")
    )


def _local_matches(path: str, suffixes: tuple[str, ...]) -> list[str]:
    if os.path.isdir(path):
        names = (name for name in os.listdir(path) if name.lower().endswith(suffixes))
        found = [os.path.join(path, name) for name in names if not name.startswith(".")]
    else:
        found = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    return sorted(map(os.path.abspath, found), key=portable_name)
