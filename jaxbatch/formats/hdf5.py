"""Datasets in HDF5 files, in any storage layout."""

import contextlib
import math
from collections.abc import Collection, Iterator

import h5py
import numpy as np
from jaxtyping import Integer, Shaped

from jaxbatch.cancellation import check_cancelled
from jaxbatch.errors import DataError
from jaxbatch.formats.stored import StoredArray
from jaxbatch.storage import spans

_MAX_UNWRITTEN_ROW_BYTES = 2**24


def open_hdf5(path: str, wanted: Collection[str] | None) -> dict[str, StoredArray]:
    """Returns the file's datasets, with names such as `"train/x"` for those in groups."""
    with opened(path) as file:
        found = dict(_datasets([file]))
        arrays = {n: _Dataset(path, n, item) for n, item in found.items() if item is not None}
        for name in (name for name in arrays if wanted is None or name in wanted):
            _check_claims(found[name])
    for name in found:
        if name not in arrays and (wanted is None or name in wanted):
            raise DataError(
                f"{name!r} in {path!r} is a link that leads nowhere. Restore its target, or leave "
                "it out with fields=[...]."
            )
    return dict(arrays)


def take(dataset: h5py.Dataset, rows: Integer[np.ndarray, " n"]) -> Shaped[np.ndarray, "n ..."]:
    """Reads rows as rising slices, since h5py's own list indexing slows down on long lists."""
    rising, places = np.unique(rows, return_inverse=True)
    out = np.empty((len(rising), *dataset.shape[1:]), dataset.dtype)
    for start, stop in zip(*spans.consecutive(rising), strict=True):
        check_cancelled()
        first = int(rising[start])
        out[start:stop] = dataset[first : first + stop - start]
    return out[places]


def written(dataset: h5py.Dataset) -> bool:
    """HDF5 reads a part that was never written as zeros, however large it claims to be."""
    if dataset.is_virtual:
        return sum(s.vspace.get_select_npoints() for s in dataset.virtual_sources()) >= dataset.size
    if dataset.chunks is None:
        return bool(dataset.external or dataset.id.get_storage_size() >= dataset.nbytes)
    needed = np.prod(-(-np.array(dataset.shape, object) // dataset.chunks))
    return bool(dataset.id.get_num_chunks() >= needed)


def check_chunks(dataset: h5py.Dataset) -> None:
    """HDF5 fills up a chunk that is listed as too short with whatever was in memory."""
    ident = dataset.id
    if (
        dataset.chunks
        and dataset.dtype.kind in "biufc"
        and not ident.get_create_plist().get_nfilters()
    ):
        size = math.prod(dataset.chunks) * ident.get_type().get_size()
        if ident.get_storage_size() != size * ident.get_num_chunks():
            raise ValueError(f"the list of the chunks of {dataset.name} is damaged")


def _check_claims(dataset: h5py.Dataset) -> None:
    """A sparse dataset is fine, unless a batch of its rows could exhaust memory."""
    check_chunks(dataset)
    row_bytes = math.prod((dataset.shape or ())[1:]) * dataset.dtype.itemsize
    if row_bytes > _MAX_UNWRITTEN_ROW_BYTES and dataset.size and not written(dataset):
        raise ValueError(
            f"{dataset.name} claims {row_bytes:,} bytes a row, but parts were never written"
        )


class _Dataset(StoredArray):
    """Opens its file for each read, so that it holds no lock on it and needs no closing."""

    def __init__(self, path: str, name: str, dataset: h5py.Dataset) -> None:
        super().__init__(path, dataset.shape or (), dataset.dtype)
        self._name = name

    def load(self) -> np.ndarray:
        with opened(self.path) as file:
            return np.asarray(file[self._name][()])

    def _read(self, rows: Integer[np.ndarray, " n"]) -> Shaped[np.ndarray, "n ..."]:
        with opened(self.path) as file:
            return take(file[self._name], rows)


def _datasets(
    groups: list[h5py.Group], prefix: str = ""
) -> Iterator[tuple[str, h5py.Dataset | None]]:
    """Walks the last of `groups`. Unlike `visititems`, this follows soft and external links.

    A broken link gives `None`.
    """
    for name in groups[-1]:
        item = groups[-1].get(name)
        if item is None or isinstance(item, h5py.Dataset):
            yield f"{prefix}{name}", item
        elif isinstance(item, h5py.Group) and item not in groups:
            yield from _datasets([*groups, item], f"{prefix}{name}/")


@contextlib.contextmanager
def opened(path: str) -> Iterator[h5py.File]:
    """Opens a file to read. Any of h5py's errors in the block becomes a `DataError`."""
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(
            f"{path!r} cannot be read as HDF5: {error}. Close any program that is writing it, "
            "or download or save it again."
        ) from error
