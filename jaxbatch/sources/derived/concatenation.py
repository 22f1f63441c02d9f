"""A source of several others' rows, end to end."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxbatch.casting import is_inexact
from jaxbatch.columns.column import joined_blocks, slowest
from jaxbatch.columns.ragged import without_time
from jaxbatch.errors import SourceError
from jaxbatch.formats.arrays.netcdf import differing_units
from jaxbatch.formats.tokens.prepared_folder import check_one_tokenizer
from jaxbatch.offsets import Offsets
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.checks import row_count
from jaxbatch.sources.core.description import (
    Description,
    default_fill,
    shared_categories,
    shared_grids,
    shared_stacks,
)
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.lengths import as_given, lengths_by_field
from jaxbatch.sources.core.passes import version_of
from jaxbatch.sources.core.probing import Probe, groups_of, probe, runs_of
from jaxbatch.sources.core.protocol import Rows
from jaxbatch.sources.core.runs import Runs
from jaxbatch.sources.custom import SourceLike, as_sources
from jaxbatch.sources.derived.row_map import RowMap, SharedFields
from jaxbatch.sources.derived.token_fields import with_token_fields_alike

OWN_GROUPS = "group"  # the key of each source's own groups, whatever it calls them
_OWN_NUMBERS = ("file", OWN_GROUPS)  # keys that each source counts from 0
_EXTENT_BITS = 44  # each source's windows get this much of the line to themselves


def concat(sources: Iterable[SourceLike]) -> "Concatenation":
    """Returns a source with the rows of one source after another's.

    They must have the same numeric fields and shapes, and the same `classes`, `categories` and
    tokenizer if any. A field is variable-length if it is so in any source, or if tables hold it as
    lists of different lengths. Lengths and groups are kept, and so are the host fields that all
    have. Beside sources of `input_ids`, a `TokenFile`'s rows become those too, and plain text gets
    a `loss_mask` if any other has one.

    >>> concat([{"x": [1, 2]}, {"x": [3]}]).read([2, 0])["x"].tolist()
    [3, 1]
    """
    parts = as_sources("concat", sources)
    mixtures = [shares for part in parts if (shares := part.description.shares)]
    if any(shares.weights or not shares.in_rows for shares in mixtures):
        raise ValueError("A weighted mixture cannot be concatenated. Mix all in one call.")
    whole = Concatenation(parts)
    row_count(whole)
    return whole


class Concatenation(RowMap):
    """The rows of one source after another's. `concat` makes these.

    Attributes:
        fields: The names of the fields that all the sources have.
    """

    def __init__(self, parts: list[BaseSource]) -> None:
        parts = with_token_fields_alike(parts)
        self._offsets = Offsets([len(part) for part in parts])
        self._tokenizers = {k: v for part in parts for k, v in part.description.tokenizers.items()}
        check_one_tokenizer(self._tokenizers)
        self._categories = shared_categories(part.description for part in parts)
        self._stacks = shared_stacks(part.description for part in parts)
        self._grids = shared_grids(
            {f"source {n}": p.description.grids for n, p in enumerate(parts)}
        )
        probes = [probe(part) for part in parts]
        if unlike := differing_units(
            {n: units for n, units in part.description.time_units.items() if n in rows.dtypes}
            for part, rows in zip(parts, probes, strict=True)
        ):
            raise ValueError(unlike)
        _check_lists_are_typed(probes)
        self._axes = _time_axes(parts, probes)
        self._dtypes = _shared_types(parts, probes, self._axes)
        self._shapes = [rows.shapes for rows in probes]
        self.fields = [n for n in probes[0].rows[0] if all(n in rows.rows[0] for rows in probes)]
        super().__init__(parts, SharedFields(self.fields, self._axes, self._dtypes))

    def __len__(self) -> int:
        return self._offsets.total

    def _locate(self, rows: Rows) -> tuple[Rows, Rows]:
        return self._offsets.locate(rows)

    def version(self) -> str | None:
        """Returns a string that changes with any value in the rows, if there is one."""
        return digest(each) if all(each := [*map(version_of, self._parts)]) else None

    def describe_parts(self) -> list[Description]:
        """Describes each source, with the time axes that its fields have in the join."""
        return [
            _with_axes(part.description, self._axes, shapes)
            for part, shapes in zip(self._parts, self._shapes, strict=True)
        ]

    def describe(self) -> Description:
        """Joins the sources' descriptions."""
        each = self.describe_parts()
        fills = {name: fill for part in each for name, fill in _given_fills(part).items()}
        fixed = {name for part in each for name in part.uniform_lists if name not in self._axes}
        edges = [part.block_edges() for part in each]
        keys, overlap = {part.split_by for part in each}, any(part.extents for part in each)
        return dataclasses.replace(
            _with_joined_lengths(each),
            kind=type(self).__name__,
            size=len(self),
            runs=self._runs,
            fingerprint=lambda: digest([[fingerprint_of(part), part.size] for part in each]),
            fill={name: fill for name, fill in fills.items() if name not in fixed},
            uniform_lists={
                name: fills.get(name)
                for name in fixed
                if all(name in part.uniform_lists for part in each)
            },
            dtypes=self._dtypes,
            tokenizers=self._tokenizers,
            classes=next((part.classes for part in each if part.classes is not None), None),
            categories=self._categories,
            stacks=self._stacks,
            grids=self._grids,
            names=self._names(),
            origin=self,
            line_data=None,
            faults={
                first + row: reason
                for first, part in zip(self._offsets.edges.tolist(), each, strict=False)
                for row, reason in part.faults.items()
            },
            split_by=keys.pop() if len(keys) == 1 and not overlap else OWN_GROUPS,
            extents=self._extents if overlap else None,
            block_rows=None if all(e is None for e in edges) else _blocks(each, edges),
            loads=self._loads(),
            lazy=any(part.lazy for part in each),
            bottleneck=slowest(part.bottleneck for part in each),
            serial=all(part.serial for part in each),
            random_stages=max(part.random_stages for part in each),
            exact=all(part.exact for part in each),
            shares=None,
        )

    def _runs(self, key: str) -> Runs | None:
        if key == self.description.split_by == OWN_GROUPS and key not in self.fields:
            if self._views_same_series():
                return self._runs("series")
            known: list[Runs | None] = [groups_of(part, None) for part in self._parts]
        else:
            known = [part.description.runs(key) for part in self._parts]
        if all(runs is None for runs in known):
            return None
        each = [runs or runs_of(part, key) for runs, part in zip(known, self._parts, strict=True)]
        values = [runs.values for runs in each]
        if key in _OWN_NUMBERS and key not in self.fields:
            firsts = Offsets([own.max() + 1 for own in values]).edges
            values = [own + first for own, first in zip(values, firsts, strict=False)]
        return Runs(np.concatenate(values), np.concatenate([runs.counts for runs in each]))

    def _extents(self, rows: Rows) -> tuple[Rows, Rows]:
        starts, stops = np.empty_like(rows), np.empty_like(rows)
        for part, at, own in self._offsets.group(rows):
            extents = self._parts[part].description.extents
            first, stop = extents(own) if extents else (own, own + 1)
            line = self._lines[part] << _EXTENT_BITS
            starts[at], stops[at] = first + line, stop + line
        return starts, stops

    @functools.cached_property
    def _lines(self) -> list[int]:
        """Gives each source the number of the first whose windows are of the same steps.

        They may be subsets of one `Windows`, or several of the same data with other offsets.
        """
        each = [part.description for part in self._parts]
        readers = {id(own.origin): own.line_data for own in each if own.line_data}
        data = {origin: read() for origin, read in readers.items()} if len(readers) > 1 else {}
        keys = [
            (data.get(id(own.origin)) or own.origin) if own.extents else number
            for number, own in enumerate(each)
        ]
        return [*map(keys.index, keys)]

    def _views_same_series(self) -> bool:
        """Whether the sources are different `Windows` of the same data."""
        each = [part.description for part in self._parts]
        are_windows = all(own.line_data and own.split_by == "series" for own in each)
        return are_windows and len({id(own.origin) for own in each}) > 1 and not any(self._lines)


def _check_lists_are_typed(probes: list[Probe]) -> None:
    """Raises if a field has numbers in one source, and empty lists of no type in another."""
    dtypes = {name: dtype for rows in probes for name, dtype in rows.dtypes.items()}
    for number, rows in enumerate(probes):
        for name in filter(dtypes.__contains__, rows.host_fields):
            if all(isinstance(row[name][0], list) and not row[name][0] for row in rows.rows):
                raise SourceError(
                    f"Source {number} has empty lists of no type in {name!r}, where another has "
                    "numbers. Give them a type, as in "
                    f"jb.Table(..., missing={{{name!r}: {np.zeros((), dtypes[name]).item()}}})."
                )


def _time_axes(parts: list[BaseSource], probes: list[Probe]) -> dict[str, int]:
    """Returns the time axis of each field whose rows differ in length once they are joined."""
    axes = {
        name: shape.index(None)
        for rows in probes
        for name, shape in rows.shapes.items()
        if None in shape
    }
    for name in parts[0].description.uniform_lists:
        lengths = {rows.shapes.get(name, ())[:1] for rows in probes}
        if len(lengths) > 1 and all(name in part.description.uniform_lists for part in parts):
            axes[name] = 0
    return axes


def _with_axes(
    part: Description, axes: Mapping[str, int], shapes: Mapping[str, Any]
) -> Description:
    """Describes a source as if its fields of fixed size among `axes` were variable-length."""
    sizes = {name: shapes[name][axis] for name, axis in axes.items() if name not in part.time_axes}
    if not sizes:
        return part
    if part.width is None:
        lengths = {name: np.full(part.size, size, np.int32) for name, size in sizes.items()}
        lengths = lengths_by_field({**(part.lengths or {}), **lengths}, axes, part.size)
        return dataclasses.replace(part, time_axes=axes, lengths=lengths)
    own = part.width if isinstance(part.width, Mapping) else dict.fromkeys(axes, part.width)
    return dataclasses.replace(part, time_axes=axes, width={**own, **sizes})


def _given_fills(part: Description) -> dict[str, Any]:
    return {n: fill for n, fill in {**part.uniform_lists, **part.fill}.items() if fill is not None}


def _with_joined_lengths(each: list[Description]) -> Description:
    """Returns the first description, with all the lengths or else with the largest width."""
    first, axes = each[0], each[0].time_axes
    if not axes:
        return first
    if len(known := [part.lengths for part in each if part.lengths]) == len(each):
        lengths = {name: np.concatenate([own[name] for own in known]) for name in axes}
        size = sum(part.size for part in each)
        return dataclasses.replace(first, lengths=lengths_by_field(lengths, axes, size))

    def widest(part: Description, name: str) -> Any:
        if part.lengths:
            return int(part.lengths[name].max())
        return part.width[name] if isinstance(part.width, Mapping) else part.width

    widths = {name: max(widest(part, name) for part in each) for name in axes}
    apart = any(isinstance(p.width, Mapping) or isinstance(as_given(p.lengths), dict) for p in each)
    return dataclasses.replace(first, lengths=None, width=widths if apart else max(widths.values()))


def _blocks(each: list[Description], edges: list[Rows | None]) -> Rows:
    """Gives the sources that have no stored blocks ones of the others' mean size."""
    known = [np.diff(own) for own in edges if own is not None]
    usual = int(np.concatenate(known).mean())
    return joined_blocks([(part.size, part.block_rows) for part in each], usual)


def _shared_types(
    parts: list[BaseSource], probes: list[Probe], axes: Mapping[str, int]
) -> dict[str, np.dtype]:
    """Returns a type that holds each numeric field, unless the sources disagree."""
    found: dict[str, tuple[int, Any]] = {}  # the first source to have each fact, and its value
    dtypes = {
        name: np.result_type(*(rows.dtypes.get(name, dtype) for rows in probes))
        for name, dtype in probes[0].dtypes.items()
    }
    for number, (part, rows) in enumerate(zip(parts, probes, strict=True)):
        fills, classes = _given_fills(part.description), part.description.classes
        shapes = {n: without_time(s, axes[n]) if n in axes else s for n, s in rows.shapes.items()}
        facts: dict[str, Any] = {"fields": shapes}
        facts |= {} if classes is None else {"classes": tuple(classes)}
        for name, dtype in rows.dtypes.items():
            facts[f"{name!r} in"] = "floats" if is_inexact(dtype) else "integers"
            if name in part.description.time_axes or (name in axes and name in fills):
                fill = fills.get(name, default_fill(name, dtypes.get(name, dtype)))
                facts[f"fill of {name!r} at"] = str(fill or 0).removesuffix(".0")
        for what, value in facts.items():
            first, expected = found.setdefault(what, (number, value))
            if value != expected:
                raise SourceError(
                    f"Source {first} has the {what} {expected}, but source {number} has {value}. "
                    "Join only sources that agree in this."
                )
    return dtypes
