"""Opens HDF5 files, and finds the other files that a dataset's values lie in.

HDF5 reads zeros, with no error, where a part was never written or such a file is missing or short.
"""

import contextlib
import glob
import importlib
import itertools
import os
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from jaxbatch.errors import DataError, SourceError
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import find_file
from jaxbatch.storage.stored_file import StoredFile

ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError)  # what h5py raises
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_H5PY_FILTERS = {*range(1, 7), h5py.h5z.FILTER_LZF}
_MAX_DEPTH = 16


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


class LinkedFile(NamedTuple):
    """A file that a dataset draws on, and how the values are stored there."""

    file: StoredFile
    filters: tuple[int, ...] = ()
    chunks: tuple[int, ...] | None = None


def parts_of(file: StoredFile, dataset: h5py.Dataset) -> list[LinkedFile]:
    """Returns the file that holds a dataset, and then all that it draws on, if those are whole.

    `file` is the one that was opened, from which an external link may have led to another.
    """
    if not file.is_remote:
        return list(_local_parts(dataset, 0))
    if dataset.is_virtual or dataset.external:
        raise _not_followed(file, dataset.name)
    return [LinkedFile(file, filters_of(dataset), dataset.chunks)]


def member_of(file: StoredFile, group: h5py.Group, name: str) -> h5py.HLObject | None:
    """Returns what a name leads to, if anything."""
    item = group.get(name)
    # From a file object, HDF5 would follow an external link into the same file again.
    if file.is_remote and (
        isinstance(group.get(name, getlink=True), h5py.ExternalLink)
        or (item is not None and item.id.fileno != group.id.fileno)
    ):
        raise _not_followed(file, name)
    return item


def _not_followed(file: StoredFile, name: str) -> DataError:
    return DataError(
        f"{name!r} in {file.path!r} lies in another file, which HDF5 cannot reach from a URL. "
        "Name that file instead, or download both."
    )


def _local_parts(dataset: h5py.Dataset, depth: int) -> Iterator[LinkedFile]:
    yield LinkedFile(find_file(dataset.file.filename), filters_of(dataset), dataset.chunks)
    if depth > _MAX_DEPTH:
        raise _broken(dataset, dataset.file.filename, "leads back to it")
    left = dataset.nbytes if dataset.external else 0
    for name, offset, size in dataset.external or ():
        prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
        path, used = os.path.abspath(os.path.join(prefix, name)), min(size, left)
        if used:
            if not os.path.isfile(path) or os.path.getsize(path) < offset + used:
                raise _broken(dataset, name, "is missing or cut short")
            yield LinkedFile(find_file(path))
        left -= used
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        places = _places(dataset, source.file_name)
        if "%b" in source.file_name + source.dset_name:  # it is as long as the parts that exist
            patterns = (glob.escape(place).replace("%b", "[0-9]*") for place in places)
            yield from (
                LinkedFile(find_file(p)) for pattern in patterns for p in glob.glob(pattern)
            )
            continue
        found = next(filter(os.path.isfile, places), None)
        if found is None:
            raise _broken(dataset, source.file_name, "is missing")
        try:
            with contextlib.ExitStack() as stack:
                own = os.path.samefile(found, dataset.file.filename)
                file = dataset.file if own else stack.enter_context(h5py.File(found, "r"))
                part = file.get(source.dset_name.replace("%%", "%"))
                if not (isinstance(part, h5py.Dataset) and _fills(part, source)):
                    raise _broken(dataset, found, f"lacks all or some of {source.dset_name!r}")
                yield from _local_parts(part, depth + 1)
        except OSError as error:
            raise _broken(dataset, found, f"cannot be read ({error})") from error


def _places(dataset: h5py.Dataset, name: str) -> list[str]:
    """Returns where HDF5 looks for the source of a virtual dataset, in its order."""
    own, name = os.path.abspath(dataset.file.filename), name.replace("%%", "%")
    if name == ".":
        return [own]
    folder = os.path.dirname(own)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    folders = [*filter(None, prefixes), folder, os.getcwd(), os.path.dirname(os.path.realpath(own))]
    if os.path.isabs(name):
        return [name, *(os.path.join(place, os.path.basename(name)) for place in folders)]
    return [os.path.join(place, name) for place in folders]


def _fills(part: h5py.Dataset, source: Any) -> bool:
    space = source.src_space
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(part.size >= source.vspace.get_select_npoints())
    if space.get_select_type() == h5py.h5s.SEL_NONE or _is_unlimited(space):
        return True
    lasts = space.get_select_bounds()[1]
    return len(lasts) == part.ndim and all(a < b for a, b in zip(lasts, part.shape, strict=True))


def _is_unlimited(space: h5py.h5s.SpaceID) -> bool:
    return space.is_regular_hyperslab() and any(
        h5py.h5s.UNLIMITED in numbers for numbers in space.get_regular_hyperslab()
    )


def _broken(dataset: h5py.Dataset, other: str, fault: str) -> DataError:
    return DataError(
        f"{dataset.name!r} in {dataset.file.filename!r} takes its values from {other!r}, which "
        f"{fault}. Restore that file."
    )
