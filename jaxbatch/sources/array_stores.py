"""Finds the fields of `Arrays` in Zarr stores or in an `xarray.Dataset`."""

from collections.abc import Sequence
from typing import Any

from jaxbatch.errors import DataError
from jaxbatch.formats.arrays.labelled import Labelled
from jaxbatch.formats.arrays.stored import StoredArray
from jaxbatch.formats.arrays.zarr_arrays import ZarrStore
from jaxbatch.sources.array_fields import Names, Parts, choose, joined_fields
from jaxbatch.sources.array_values import given_fields
from jaxbatch.sources.core.description import Grids, shared_grids
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import StorageOptions
from jaxbatch.storage.urls import shown


def dataset_fields(
    dataset: Any, names: Names, dim: str | None, cache: Cache
) -> tuple[Parts, Grids]:
    """Returns the variables that lie along the rows' dimension."""
    fields, grids = _labelled_fields(Labelled(dataset, names and names.values(), dim), names, cache)
    return {name: [array] for name, array in fields.items()}, grids


def store_fields(
    paths: Sequence[str], names: Names, dim: str | None, cache: Cache, options: StorageOptions
) -> tuple[Parts, Grids]:
    """Returns the fields of some stores, each with the rows of one after those of another."""
    opened, grids = [], {}
    for path in paths:
        store = ZarrStore(path, options, names and names.values())
        try:
            fields, grids[repr(store.name)] = _fields_of(store, names, dim, cache)
        except DataError:
            raise
        except (TypeError, ValueError) as error:
            raise DataError(f"In {store.name!r}: {error}") from None
        opened.append(fields)
    shared = shared_grids(grids)
    return joined_fields(opened, [*map(shown, paths)], None, dates=False), shared


def _fields_of(
    store: ZarrStore, names: Names, dim: str | None, cache: Cache
) -> tuple[dict[str, StoredArray], Grids]:
    if store.has_dimensions:
        return _labelled_fields(store.labelled(dim), names, cache)
    if dim is not None:
        raise ValueError(
            f"dim is {dim!r}, but its arrays do not all name their dimensions. Leave dim out."
        )
    # A single value is about all the rows.
    arrays = {name: a for name, a in store.plain().items() if a.ndim or names is not None}
    rows = next((array.shape[0] for array in arrays.values() if array.ndim), None)
    if names is not None and rows is not None and (dates := store.plain_dates(rows)):
        names, arrays[dates] = _with_dates(names, dates), store.arrays[dates]
    found: dict[str, StoredArray] = {}
    for name, array in arrays.items():
        found |= given_fields(name, array, cache, store.origin_of(name))
    return choose(found, names, store.arrays), {}


def _labelled_fields(
    labelled: Labelled, names: Names, cache: Cache
) -> tuple[dict[str, StoredArray], Grids]:
    found: dict[str, StoredArray] = {}
    for name, variable in labelled.variables.items():
        axis = variable.dims.index(labelled.dim)
        found |= given_fields(name, variable, cache, labelled.origin_of(name), axis)
    return choose(found, _with_dates(names, labelled.dates)), labelled.grids


def _with_dates(names: Names, dates: str | None) -> Names:
    """Adds the rows' dates, without which `Windows` could not tell which way time goes."""
    if names is None or dates is None or dates in {*names, *names.values()}:
        return names
    return {dates: dates, **names}
