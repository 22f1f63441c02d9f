"""Opens an array file of any supported format, going by its content rather than its name."""

from collections.abc import Collection

from jaxbatch.errors import DataError
from jaxbatch.formats.arrays import hdf5, hdf5_fields, npy, npz
from jaxbatch.formats.arrays.stored import StoredArray
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import StrPath, find_file
from jaxbatch.storage.stored_file import StoredFile

_REMEDIES = {  # for older versions of formats that are HDF5 today
    b"CDF": "It is netCDF 3. Convert it with nccopy -4, or pass a dict of its netCDF4 variables.",
    b"MATLAB": "Save it with -v7.3, or pass a dict of the arrays from scipy.io.loadmat.",
}


def open_arrays(
    path: StrPath | StoredFile, wanted: Collection[str] | None, cache: Cache | None = None
) -> dict[str, StoredArray]:
    """Returns the arrays of an `.npy`, `.npz` or HDF5 file by name. Only headers are read.

    One that cannot be read is an error if it is `wanted`, which by default all are.
    """
    file = find_file(path)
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
