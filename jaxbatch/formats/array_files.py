"""Opens an array file of any supported format, going by its content rather than its name."""

import os
from collections.abc import Collection

import h5py

from jaxbatch.errors import DataError
from jaxbatch.formats import hdf5, npy
from jaxbatch.formats.stored import StoredArray
from jaxbatch.storage import spans
from jaxbatch.storage.listing import StrPath


def open_arrays(path: StrPath, wanted: Collection[str] | None) -> dict[str, StoredArray]:
    """Returns the arrays of an `.npy`, `.npz` or HDF5 file by name. Only headers are read.

    A broken link in an HDF5 file is an error if it is `wanted`, which by default all are.
    """
    path = os.path.abspath(path)
    with spans.opened(path) as file:
        start = file.read(6)
    if start == b"\x93NUMPY":
        return npy.open_npy(path)
    if start.startswith(b"PK"):
        return npy.open_npz(path)
    if h5py.is_hdf5(path):
        return hdf5.open_hdf5(path, wanted)
    found = f"begins with {start!r}" if start else "is empty"
    raise DataError(
        f"{path!r} {found}, so it is not an .npy, .npz or HDF5 file. "
        "Save it with np.save, np.savez or h5py."
    )
