"""Recognises Zarr stores, and opens one: through xarray if its arrays name their dimensions."""

import contextlib
import functools
import glob
import json
import os
import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxbatch import arguments
from jaxbatch.errors import DataError, SourceError, extra
from jaxbatch.formats.arrays.chunked import Origin
from jaxbatch.formats.arrays.labelled import TIME, Labelled, is_dated
from jaxbatch.formats.arrays.stored import is_wanted
from jaxbatch.storage.finding import path_key
from jaxbatch.storage.keyed_files import KeyedFiles
from jaxbatch.storage.listing import Paths, StorageOptions, is_pattern, spelled_out, subfolders
from jaxbatch.storage.remote import Outage
from jaxbatch.storage.urls import is_url, shown

_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_NAMED_ZARR = re.compile(r"\.zarr[^/.]*/?$", re.IGNORECASE)  # as in era5.zarr or era5.zarr-v3
_HAS_SUFFIX = re.compile(r"[^/]/[^/]*\.[a-z][a-z0-9]*$", re.IGNORECASE)
_ENCODINGS = ("scale_factor", "add_offset", "missing_value", "_FillValue", "dtype")
_MOST_LISTED_CHUNKS = 50_000  # of a remote array, since a request lists about a thousand


def is_zarr_store(path: str | os.PathLike[str], options: StorageOptions = None) -> bool:
    """Says whether a path or URL names a Zarr group or array. It does not import Zarr.

    A URL is taken at its word if it ends in `.zarr` or in another suffix.
    """
    path = os.fspath(path)
    if not is_url(path):
        return any(os.path.isfile(os.path.join(path, name)) for name in _MARKERS)
    if is_pattern(name := shown(path)):
        return False
    if _NAMED_ZARR.search(name) or _HAS_SUFFIX.search(name):
        return _NAMED_ZARR.search(name) is not None
    try:
        return any(map(KeyedFiles(path, options).find, _MARKERS))
    except Outage:
        raise
    except DataError:  # A server may refuse to say what it does not have.
        return False


def find_stores(paths: Paths, options: StorageOptions) -> list[str]:
    """Returns the stores that some paths, URLs or local patterns name, or none if they name files.

    A list keeps its order.
    """
    named: list[str] = []
    for path in spelled_out(paths):
        matches = glob.iglob(path) if not is_url(path) and is_pattern(path) else [path]
        named += sorted(matches, key=path_key)
    if not isinstance(paths, str | os.PathLike | list | tuple):
        named.sort(key=path_key)
    if not (named and is_zarr_store(named[0], options)):
        if named:
            _check_not_meant_as_stores(named[0])
        return []
    for other in named[1:]:
        if not is_zarr_store(other, options):
            raise DataError(
                f"{shown(named[0])!r} is a Zarr store, but {shown(other)!r} is not. Name only "
                "stores, or join sources with jb.concat."
            )
    arguments.distinct("paths", map(shown, named))
    return named


def _check_not_meant_as_stores(path: str) -> None:
    """Says what to do about stores that are named in a way that `find_stores` does not take."""
    name = shown(path)
    if name.lower().endswith(".zarr.zip"):
        raise DataError(f"{name!r} is a zipped Zarr store. Unpack it first.")
    if is_url(path) and is_pattern(name) and _NAMED_ZARR.search(name):
        raise DataError(f"{name!r} is a pattern of remote Zarr stores. Pass a list of their URLs.")
    inside = [] if is_url(path) else [*subfolders(path, None).values()]
    if inside and all(map(is_zarr_store, inside)) and len(inside) == len(os.listdir(path)):
        pattern = os.path.join(name, "*")
        raise DataError(f"{name!r} holds Zarr stores. Name one, or all of them as {pattern!r}.")


def lone_array(path: str, options: StorageOptions) -> str | None:
    """Returns the name of the array that is all of a store, or `None` if it is a group."""
    files = KeyedFiles(path, options)
    if (file := files.find("zarr.json")) is None:
        return _own_name(files) if files.find(".zarray") else None
    text = file.read()
    with contextlib.suppress(ValueError, TypeError, KeyError):  # Opening it will say what is wrong.
        if json.loads(text)["node_type"] == "array":
            return _own_name(files)
    return None


def _own_name(files: KeyedFiles) -> str:
    return _NAMED_ZARR.sub("", os.path.basename(files.name)) or "features"


class ZarrStore:
    """An open store. No chunk has been read or listed.

    Attributes:
        arrays: Zarr's arrays by name. One that is the whole store is named after it.
        has_dimensions: Whether they are xarray's variables.
    """

    def __init__(self, path: str, options: StorageOptions, wanted: Collection[str] | None) -> None:
        with extra("zarr", f"Reading {shown(path)!r}"):
            import zarr

            from jaxbatch.formats.arrays.zarr_store import ReadOnlyStore

        self._files, self._wanted = KeyedFiles(path, options), wanted
        self.name, self._store = self._files.name, ReadOnlyStore(self._files)
        if not any(map(self._files.find, _MARKERS)):
            raise DataError(f"{self.name!r} does not exist, or is no Zarr store. Check the path.")
        try:
            root = zarr.open(store=self._store, mode="r")
            self._metadata: Any = root.metadata
            if isinstance(root, zarr.Array):
                self.arrays = {_own_name(self._files): root}
                self.has_dimensions = False
                return
            members = sorted(root.members())
            self.arrays = {name: one for name, one in members if isinstance(one, zarr.Array)}
            groups = [name for name, _ in members if name not in self.arrays]
            named = [_dimensions(array) is not None for array in self.arrays.values()]
            is_nested = any("/" in name for name in wanted or ())
            self.has_dimensions = bool(named) and all(named) and not is_nested
            if self.has_dimensions and groups and wanted is None:
                raise DataError(
                    f"{self.name!r} has the groups {arguments.listed(groups)} beside its variables "
                    f"{arguments.listed(self.arrays)}. Give a group's path or its node of "
                    "xarray.open_datatree, or choose among the variables with fields=[...]."
                )
            if not self.has_dimensions:
                members = sorted(root.members(max_depth=None))
                self.arrays = {name: one for name, one in members if isinstance(one, zarr.Array)}
        except DataError:
            raise
        except (ValueError, TypeError, KeyError, OSError) as error:
            raise DataError(
                f"The metadata of {self.name!r} cannot be read ({type(error).__name__}: {error}). "
                "Restore it, or install the package of a codec that it names."
            ) from error
        if not self.arrays:
            raise DataError(
                f"{self.name!r} has no arrays, or its folders cannot be listed. If it has some, "
                "run zarr.consolidate_metadata on it."
            )

    def labelled(self, dim: str | None) -> Labelled:
        """Has xarray decode the variables that are wanted, and the dates."""
        with extra("zarr", f"Reading {self.name!r}"):
            import xarray

        for name in self._wanted or ():
            arguments.choice("field", name, self.arrays)
        if dim is None and any(TIME in (_dimensions(a) or ()) for a in self.arrays.values()):
            dim = TIME
        # xarray reads every coordinate that it opens, and both ends of every variable of dates.
        kept = {*(self._wanted or self.arrays), *self._telling_rows(dim)}
        kept |= {own for name in kept for own in _dimensions(self.arrays[name]) or ()}
        kept |= {name for name, array in self.arrays.items() if _may_hold_dates(array)}
        try:
            dataset = xarray.open_zarr(
                self._store,
                chunks=None,
                consolidated=self._metadata.consolidated_metadata is not None,
                zarr_format=self._metadata.zarr_format,
                drop_variables=sorted(self.arrays.keys() - kept),
            )
        except (MemoryError, ImportError):
            raise
        except Exception as error:
            raise _outage_in(error) or DataError(
                f"xarray cannot open {self.name!r} ({type(error).__name__}: {error}). Open it with "
                "xarray.open_zarr and the options that it needs, and pass the Dataset."
            ) from error
        return Labelled(dataset, self._wanted, dim, functools.partial(self.origin_of, by=xarray))

    def plain(self) -> Mapping[str, Any]:
        """Returns the arrays that are wanted, if xarray would read them as they are stored."""
        arrays = {name: a for name, a in self.arrays.items() if is_wanted(name, self._wanted)}
        for name, array in arrays.items():
            if labels := self._labels_of(name, array):
                raise DataError(
                    f"{name!r} in {self.name!r} has {arguments.listed(labels)}, which xarray "
                    "applies only in a group whose arrays all name their dimensions. Give the path "
                    "of the group that holds it, or pass the zarr.Array in a dict to read it as "
                    "it is stored."
                )
        return arrays

    def plain_dates(self, rows: int) -> str | None:
        """Returns the first array that has a date for each of so many rows, if any."""
        fitting = (name for name, array in self.arrays.items() if array.shape == (rows,))
        return next((name for name in fitting if is_dated(self.arrays[name])), None)

    def origin_of(self, name: str, by: Any = None) -> Origin:
        """Notes an array's files as they are now. `by` is the library that decodes it, if any."""
        from jaxbatch.formats.arrays.zarr_store import METADATA

        array, files = self.arrays[name], self._files
        is_listed = not files.is_remote or array.nchunks <= _MOST_LISTED_CHUNKS
        version = files.snapshot(array.path) if is_listed else None
        if version is not None:
            version = f"{version} {self._metadata_version} {by and by.__version__}"
        keys = {f"{folder}/{own}".lstrip("/") for folder in ("", array.path) for own in METADATA}
        return Origin(self.name, [*filter(None, map(files.found, sorted(keys)))], version, True)

    @functools.cached_property
    def _metadata_version(self) -> str:
        return self._store.metadata_version()

    def _labels_of(self, name: str, array: Any) -> list[str]:
        """Returns what would change the values, the rows' axis or their order under xarray."""
        if (dims := _dimensions(array)) is None:
            return []
        beside = {
            own: self.arrays.get(posixpath.join(posixpath.dirname(name), own)) for own in dims
        }
        dated = [own for own, found in beside.items() if found is not None and _has_origin(found)]
        times = dict.fromkeys([*dated, *[TIME] * (TIME in dims[1:])])
        return [*_encodings(array), *(f"the dimension {own}" for own in times)]

    def _telling_rows(self, dim: str | None) -> list[str]:
        """Returns the variables that it takes to find the rows' dimension, and its dates."""
        if dim is not None:
            along = [name for name, a in self.arrays.items() if dim in (_dimensions(a) or ())]
            return [dim] if dim in along else along[:1] or [*self.arrays]
        dated = [
            name
            for name, array in self.arrays.items()
            if _dimensions(array) == (name,) and (array.dtype.kind == "M" or _has_origin(array))
        ]
        return dated or [*self.arrays]


def _dimensions(array: Any) -> tuple[str, ...] | None:
    """Returns the name of each of an array's axes, if all have one."""
    names = getattr(array.metadata, "dimension_names", array.attrs.get("_ARRAY_DIMENSIONS")) or ()
    return tuple(names) if len(names) == array.ndim and all(names) else None


def _has_origin(array: Any) -> bool:
    """Says whether an array's numbers count the time since some date."""
    return " since " in str(array.attrs.get("units"))


def _may_hold_dates(array: Any) -> bool:
    return array.ndim == 1 and (array.dtype.kind in "MOUT" or _has_origin(array))


def _encodings(array: Any) -> list[str]:
    """Returns what xarray would decode an array by."""
    found = [key for key in _ENCODINGS if key in array.attrs]
    if _has_origin(array):
        found.append(array.attrs["units"])
    # In version 2 the fill value marks what is missing, but 0 is only Zarr's default.
    if array.metadata.zarr_format == 2 and (fill := array.fill_value) and fill == fill:
        found.append("fill_value")
    return found


def _outage_in(error: BaseException | None) -> SourceError | None:
    """xarray wraps the errors of the reads that it makes to open a store."""
    while error is not None and not isinstance(error, SourceError):
        error = error.__cause__ or error.__context__
    return error and type(error)(*error.args)
