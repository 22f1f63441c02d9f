"""Opens HDF5 files, and checks for what HDF5 itself would read as zeros."""

import contextlib
import importlib
import itertools
from collections.abc import Collection, Iterator

import h5py
import numpy as np

from jaxbatch.errors import DataError, SourceError
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile

ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError)  # what h5py raises
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_H5PY_FILTERS = {*range(1, 7), h5py.h5z.FILTER_LZF}


def is_hdf5(file: StoredFile, cache: Cache) -> bool:
    """Looks for the signature, which may follow a user block of 512 bytes, or 1,024, and so on."""
    places = itertools.chain([0], (2**power for power in range(9, file.size.bit_length())))
    return any(file.read(at, at + len(_SIGNATURE), cache) == _SIGNATURE for at in places)


@contextlib.contextmanager
def opened(
    file: str | StoredFile, cache: Cache | None = None, *, locking: bool | None = None
) -> Iterator[h5py.File]:
    """Opens a file to read. Any of h5py's errors in the block becomes a `DataError`."""
    path = file if isinstance(file, str) else file.path
    try:
        if isinstance(file, StoredFile) and file.is_remote:
            with file.open(cache) as stream, h5py.File(stream, "r") as remote:
                yield remote
        else:  # by name, which HDF5 needs to find the files that it links to
            with h5py.File(path, "r", locking=locking) as local:
                yield local
    except DataError:
        raise
    except ERRORS as error:
        # What the system refuses, as when a writer holds the lock, is no fault of some rows.
        raise (SourceError if getattr(error, "errno", None) else DataError)(
            f"{path!r} cannot be read as HDF5: {error}. Close any program that is writing it, "
            "or download or save it again."
        ) from error


def written(dataset: h5py.Dataset) -> bool:
    """HDF5 reads a part that was never written as zeros, however large it claims to be."""
    if dataset.is_virtual:
        return sum(s.vspace.get_select_npoints() for s in dataset.virtual_sources()) >= dataset.size
    if dataset.chunks is None:
        return bool(dataset.external or dataset.id.get_storage_size() >= dataset.nbytes)
    needed = np.prod(-(-np.array(dataset.shape, object) // dataset.chunks))
    return bool(dataset.id.get_num_chunks() >= needed)


def filters_of(dataset: h5py.Dataset) -> tuple[int, ...]:
    """Returns the numbers of the filters that its chunks went through, in order."""
    settings = dataset.id.get_create_plist()
    return tuple(settings.get_filter(at)[0] for at in range(settings.get_nfilters()))


def load_filters(path: str, name: str, filters: Collection[int]) -> None:
    """Makes sure that this process can undo the filters of the dataset `name`."""
    others = set(filters) - _H5PY_FILTERS
    if not others:
        return
    remedy = "Put its plugin in HDF5_PLUGIN_PATH, or save the data with gzip."
    try:
        importlib.import_module("hdf5plugin")  # which registers its filters
    except ImportError:
        remedy = "For Zstd, Blosc, LZ4 and their kin, run `pip install hdf5plugin`."
    for number in others:
        if not h5py.h5z.filter_avail(number):
            raise SourceError(
                f"{name!r} in {path!r} is compressed with HDF5 filter {number}, which is not "
                f"installed. {remedy}"
            )
