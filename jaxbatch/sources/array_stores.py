"""Finds the fields of `Arrays` in Zarr stores or in an `xarray.Dataset`."""

from collections.abc import Sequence
from typing import Any

from jaxbatch.errors import DataError
from jaxbatch.formats.arrays.labelled import Labelled
from jaxbatch.formats.arrays.stored import StoredArray
from jaxbatch.formats.arrays.zarr_arrays import ZarrStore
from jaxbatch.sources.array_fields import Names, Parts, choose, joined_fields
from jaxbatch.sources.array_values import given_fields
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import StorageOptions
from jaxbatch.storage.urls import shown


def dataset_fields(dataset: Any, names: Names, dim: str | None, cache: Cache) -> Parts:
    """Returns the variables that lie along the rows' dimension."""
    labelled = Labelled(dataset, names and names.values(), dim)
    return {name: [array] for name, array in _labelled_fields(labelled, names, cache).items()}


def store_fields(
    paths: Sequence[str], names: Names, dim: str | None, cache: Cache, options: StorageOptions
) -> Parts:
    """Returns the fields of some stores, each with the rows of one after those of another."""
    opened = []
    for path in paths:
        store = ZarrStore(path, options, names and names.values())
        try:
            opened.append(_fields_of(store, names, dim, cache))
        except DataError:
            raise
        except (TypeError, ValueError) as error:
            raise DataError(f"In {store.name!r}: {error}") from None
    return joined_fields(opened, [*map(shown, paths)], None, dates=False)


def _fields_of(
    store: ZarrStore, names: Names, dim: str | None, cache: Cache
) -> dict[str, StoredArray]:
    if store.has_dimensions:
        return _labelled_fields(store.labelled(dim), names, cache)
    if dim is not None:
        raise ValueError(
            f"dim is {dim!r}, but its arrays do not all name their dimensions. Leave dim out."
        )
    found: dict[str, StoredArray] = {}
    for name, array in store.plain().items():
        if array.ndim or names is not None:  # A single value is about all the rows.
            found |= given_fields(name, array, cache, store.origin_of(name))
    return choose(found, names, store.arrays)


def _labelled_fields(labelled: Labelled, names: Names, cache: Cache) -> dict[str, StoredArray]:
    found: dict[str, StoredArray] = {}
    for name, variable in labelled.variables.items():
        axis = variable.dims.index(labelled.dim)
        found |= given_fields(name, variable, cache, labelled.origin_of(name), axis)
    dates = labelled.dates
    if names is not None and dates is not None and dates not in {*names, *names.values()}:
        names = {dates: dates, **names}
    return choose(found, names)
