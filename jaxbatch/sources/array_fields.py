"""Finds the fields of `Arrays` in a dict or in files, and chooses among them."""

import collections
import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.ragged import format_shape
from jaxbatch.errors import DataError
from jaxbatch.formats.arrays.array_files import open_arrays
from jaxbatch.formats.arrays.netcdf import are_alike
from jaxbatch.formats.arrays.npy import NpyArray
from jaxbatch.formats.arrays.stored import StoredArray, is_wanted
from jaxbatch.sources.array_values import given_fields
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.threads import MAX_THREADS, thread_map

Names = Mapping[str, str] | None  # each field's name in the data, or None to take them all
Parts = dict[str, list[StoredArray]]  # what each file holds of each field


def chosen_names(fields: Sequence[str] | Mapping[str, str] | None) -> Names:
    """Checks the argument `fields`."""
    if fields is None:
        return None
    if not isinstance(fields, Mapping):
        fields = {name: name for name in arguments.distinct("fields", fields)}
    arguments.distinct("fields", fields.values())
    return {_name(new): _name(old) for new, old in fields.items()}


def dict_fields(data: Mapping[Any, Any], names: Names, cache: Cache) -> Parts:
    """Returns the fields of a dict. What `names` leaves out is not looked at."""
    found: dict[str, StoredArray] = {}
    keys = {key: _name(key) for key in data if names is None or isinstance(key, str | bytes)}
    for key, name in keys.items():
        if is_wanted(name, names and names.values()):
            fields = given_fields(name, data[key], cache)
            if twice := fields.keys() & found.keys():
                raise ValueError(f"Two fields are named {twice.pop()!r}. Rename one.")
            found |= fields
    chosen = choose(found, names, keys.values())
    _check_rows({name: array.shape[0] for name, array in chosen.items()})
    return {name: [array] for name, array in chosen.items()}


def file_fields(files: Sequence[StoredFile], names: Names, cache: Cache, dates: bool) -> Parts:
    """Returns the fields of some files, each with the rows of one file after those of another."""
    open_one = functools.partial(open_arrays, wanted=names and names.values(), cache=cache)
    opened = thread_map(open_one, files, MAX_THREADS if any(f.is_remote for f in files) else 1)
    return joined_fields(_npy_sets(opened, names) or opened, [f.path for f in files], names, dates)


def joined_fields(
    opened: Sequence[Mapping[str, StoredArray]], files: Sequence[str], names: Names, dates: bool
) -> Parts:
    """Chooses among the arrays of each file or store, and checks that they can be joined."""
    chosen = []
    for at, arrays in enumerate(opened):
        paths = dict.fromkeys(a.raw.path for a in arrays.values() if a.raw.path) or [files[at]]
        try:
            chosen.append(choose(arrays, names))
            _check_rows({name: array.shape[0] for name, array in chosen[-1].items()})
            if odd := chosen[-1].keys() ^ chosen[0].keys():
                raise ValueError(
                    f"Only one of this and {files[0]!r} has {arguments.listed(sorted(odd))}. "
                    "Choose fields that all files have with fields=[...]."
                )
        except (TypeError, ValueError) as error:
            raise DataError(f"In {arguments.listed(paths, 3)}: {error}") from None
    if not any(array.shape[0] for arrays in chosen for array in arrays.values()):
        raise DataError(f"There are no rows in {arguments.listed(files)}.")
    parts = {name: [arrays[name] for arrays in chosen] for name in chosen[0]}
    return {name: _alike(name, _with_dates(name, own, dates)) for name, own in parts.items()}


def _alike(name: str, parts: list[StoredArray]) -> list[StoredArray]:
    """Returns the parts that have rows, if they differ in nothing but the width of their types."""

    def row_type(part: StoredArray) -> tuple[object, ...]:
        dtype = part.dtype if part.item_dtype is None else part.item_dtype
        kind = dtype.name if dtype.kind == "V" else dtype.kind
        return part.shape[1:], part.item_dtype is None, kind

    def described(part: StoredArray) -> str:
        dtype = part.dtype if part.item_dtype is None else part.item_dtype
        shape = part.shape[1:] if part.item_dtype is None else (None,)
        return f"{dtype} {format_shape(shape)} in {part.raw.path!r}"

    first, *others = [part for part in parts if part.shape[0]]
    for part in others:
        if row_type(part) != row_type(first):
            raise DataError(
                f"{name!r} has rows of {described(first)}, but of {described(part)}. Save them "
                "alike, or leave one out."
            )
    return [first, *others]


def _with_dates(name: str, parts: list[StoredArray], always: bool) -> list[StoredArray]:
    """Turns times into dates if they count from different ones, so that files can be compared."""
    units = [*{part.time_units for part in parts if part.time_units}]
    if not units or (not always and all(are_alike(units[0], other) for other in units)):
        return parts
    dated = []
    for part in parts:
        try:
            if part.time_units is None:
                raise ValueError("it has no units")
            dated.append(
                dataclasses.replace(part.then(part.time_units), time_units=None, masks=False)
            )
        except ValueError as error:
            raise DataError(
                f"{name!r} in {part.raw.path!r} cannot be read as dates ({error}). Save it in days "
                "or hours since a date, or leave it out with fields=[...]."
            ) from error
    return dated


def _name(key: Any) -> str:
    if isinstance(key, bytes):  # as a pickle from Python 2 gives them
        return key.decode(errors="surrogateescape")
    if not isinstance(key, str):
        raise TypeError(f"A field's name must be a str, but one is {key!r}.")
    return key


def choose(
    found: Mapping[str, StoredArray], names: Names, others: Collection[str] = ()
) -> dict[str, StoredArray]:
    """Returns the arrays that `names` asks for. An error also lists the `others`."""
    if names is None:  # A lone string, such as a title, is about all the rows.
        names = {name: name for name, a in found.items() if a.shape or is_numeric(a.dtype)}
        names = names or {name: name for name in found}
    if not names:
        raise ValueError("There are no arrays. A source needs at least one.")
    known = [*found, *(other for other in others if not is_wanted(other, found))]
    chosen = {new: found[arguments.choice("field", old, known)] for new, old in names.items()}
    for name, array in chosen.items():
        if array.pickled:
            raise TypeError(
                f"Field {name!r} holds Python objects, which are pickled and so never loaded. Save "
                "it as numbers or with astype(str), or leave it out with fields=[...]."
            )
        if not array.shape:
            raise ValueError(
                f"Field {name!r} is a single value, not one for each row. "
                "Leave it out with fields=[...]."
            )
    return chosen


def _check_rows(counts: Mapping[str, int]) -> None:
    if len(set(counts.values())) > 1:
        lengths = ", ".join(f"{name!r} has {count:,}" for name, count in counts.items())
        raise ValueError(
            f"All fields must have the same number of rows, but {lengths}. "
            "Make them the same length, or choose among them with fields=[...]. A dict renames "
            f"too, as in fields={{'x': {next(iter(counts))!r}}}."
        )


def _npy_sets(
    opened: Sequence[Mapping[str, StoredArray]], names: Names
) -> list[dict[str, StoredArray]] | None:
    """Puts `.npy` files side by side, as `x_0.npy` and `y_0.npy`, and then `x_1.npy` and `y_1.npy`.

    Returns `None` if any file is of another kind, and so has names of its own.
    """
    families = collections.defaultdict(list)  # of the files whose names differ only in numbers
    for arrays in opened:
        raws = [array.raw for array in arrays.values()]
        if not raws or type(raws[0]) is not NpyArray or raws[0].dtype.names:
            return None
        ((name, array),) = arrays.items()
        families[tuple(re.split(r"\d+", name))].append((name, array))
    series, numbers = {}, {}
    for family in families.values():
        words = list(zip(*(re.split(r"(\d+)", name) for name, _ in family), strict=True))
        varying = [word for word in words if len(set(word)) > 1]
        field = "".join(word[0] for word in words if word not in varying)
        field = (field.strip("_-. ") or "features") if varying else field
        if field in series:
            raise DataError(f"Two kinds of .npy file make the field {field!r}. Rename one kind.")
        series[field], numbers[field] = [array for _, array in family], varying
    if names is not None and set(names.values()) <= series.keys():
        series = {field: series[field] for field in names.values()}
    first, *others = series
    for other in others:
        if len(series[other]) != len(series[first]) or numbers[other] != numbers[first]:
            raise DataError(
                f"The .npy files of {first!r} ({len(series[first]):,} of them) and of {other!r} "
                f"({len(series[other]):,}) are not numbered alike, so their rows cannot be paired. "
                "Restore or rename the odd files, or choose with fields=[...]."
            )
    return [dict(zip(series, arrays, strict=True)) for arrays in zip(*series.values(), strict=True)]
