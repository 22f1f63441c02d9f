"""A source of some of another's rows."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int64, Integer

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.sources.core.base import BaseSource, check_rows, original_of, row_numbers
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.lengths import map_lengths
from jaxbatch.sources.core.passes import check_fields, each_piece, sound_rows, version_of
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Ranges, Runs
from jaxbatch.sources.custom import SourceLike, as_source
from jaxbatch.sources.derived.row_map import RowMap


def subset(source: SourceLike, rows: Any, *, fields: Sequence[str] | None = None) -> "Subset":
    """Returns a source of the given rows, numbered from 0 in the order given.

    Args:
        source: Any source. Its classes, lengths and groups are kept.
        rows: Row numbers, or a boolean for each row of the source. Or a function that takes a dict
            of arrays for many rows, and returns a boolean for each. It is called now, from several
            threads. A row that cannot be read for it stays in as a bad row.
        fields: The fields that the function needs, by default all.

    >>> subset({"x": [5, 6, 7, 8]}, [3, 0]).read([0, 1])["x"].tolist()
    [8, 5]
    >>> len(subset({"x": [5, 6, 7, 8]}, lambda columns: columns["x"] > 5))
    3
    """
    whole = as_source(source)
    if (shares := whole.description.shares) and not shares.in_rows:
        raise ValueError(
            "A mixture whose weights change, or whose epoch has more rows than a source may, has "
            "no subsets. Mix subsets instead."
        )
    if fields is not None and not callable(rows):
        raise ValueError("fields says what a function needs, but rows is none. Leave it out.")
    unjudged: dict[int, str] = {}
    chosen = _chosen_by(rows, whole, fields, unjudged) if callable(rows) else np.asarray(rows)
    if chosen.dtype == bool:
        if chosen.shape != (len(whole),):
            raise ValueError(
                f"A mask needs a boolean for each of the {len(whole):,} rows, but rows has shape "
                f"{chosen.shape}."
            )
        chosen = np.flatnonzero(chosen)
    chosen = row_numbers(chosen, len(whole))
    if not chosen.size:
        raise DataError("rows chooses no row. A source needs at least one.")
    return Subset(whole, Ranges.of(chosen), whole.description.split_by, unjudged)


def _chosen_by(
    fn: Callable[[Fields], Any],
    source: BaseSource,
    fields: Sequence[str] | None,
    faults: dict[int, str],
) -> Bool[np.ndarray, " rows"]:
    names = None if fields is None else check_fields(source, arguments.distinct("fields", fields))

    def choose(rows: Rows) -> np.ndarray:
        chosen = np.ones(len(rows), bool)
        for own, columns in sound_rows(source, rows, names, faults):
            found = np.asarray(given := fn(columns))
            if found.dtype != bool or found.shape != own.shape:
                raise TypeError(
                    f"The function got {len(own):,} rows, and must return a boolean for each, but "
                    f"it returned {given!r:.80}."
                )
            chosen[own - rows[0]] = found
        return chosen

    return np.concatenate(each_piece(source, choose, "Choosing rows"))


class Subset(RowMap):
    """Some of a source's rows, numbered from 0. `subset`, `split` and `folds` make these.

    Args:
        unjudged: The reason for each row of `whole` that a function could not be asked about. It is
            bad in all fields, or one that the function would refuse could pass for chosen.
    """

    def __init__(
        self,
        whole: BaseSource,
        ranges: Ranges,
        split_by: str | None,
        unjudged: Mapping[int, str] | None = None,
    ) -> None:
        super().__init__([whole])
        self._whole, self._ranges, self._split_by = whole, ranges, split_by
        self._unjudged = _faults_in(ranges, unjudged or {})

    @property
    def source(self) -> Any:
        """The whole source."""
        return original_of(self._whole)

    @property
    def fields(self) -> Sequence[str] | None:
        """The name of each field, if the whole source lists them."""
        return getattr(self._whole, "fields", None)

    def __len__(self) -> int:
        return len(self._ranges)

    def source_rows(self, rows: Integer[Any, "*shape"]) -> Int64[np.ndarray, "*shape"]:
        """Returns the whole source's numbers for this part's rows. Filler, -1, stays -1."""
        rows = np.asarray(rows).astype(np.int64, casting="same_kind")
        for bound in (rows.min(initial=0), rows.max(initial=0)):
            arguments.integer("row", bound, -1, len(self) - 1)
        return np.where(rows < 0, -1, self._ranges.rows(np.maximum(rows, 0)))

    def version(self) -> str | None:
        """Returns a string that changes with any value in the rows, if there is one."""
        whole, ranges = version_of(self._whole), self._ranges
        return whole and digest([whole, ranges.starts, ranges.offsets.edges, self._unjudged])

    def fetch(self, request: Request) -> Fields:
        check_rows(self._unjudged, request.rows)
        return super().fetch(request)

    def cut(self, whole: Ranges) -> Ranges:
        """Takes a number for each of the whole source's rows, and returns those of these rows."""
        counts = self._ranges.pieces(whole.offsets.edges[:-1])[1]
        return Ranges(whole.rows(self._ranges.rows(np.cumsum(counts) - counts)), counts)

    def _locate(self, rows: Rows) -> tuple[Rows, Rows]:
        return np.zeros(len(rows), np.int64), self._ranges.rows(rows)

    def describe(self) -> Description:
        """Cuts the whole source's description down to these rows."""
        whole, ranges = self._whole.description, self._ranges
        names, extents, edges = whole.names, whole.extents, whole.block_edges()

        def runs(key: str) -> Runs | None:
            if (known := whole.runs(key)) is None:
                return None
            which, counts = ranges.pieces(known.starts())
            return Runs(known.values[which], counts)

        return dataclasses.replace(
            whole,
            kind="Subset",
            size=len(self),
            runs=runs,
            fingerprint=lambda: digest(
                [fingerprint_of(whole), ranges.starts, ranges.offsets.edges]
            ),
            lengths=map_lengths(lambda all_: all_[ranges.all_rows()], whole.lengths),
            names=None if names is None else self._names(),
            faults=dict(sorted((self._unjudged | _faults_in(ranges, whole.faults)).items())),
            split_by=self._split_by,
            extents=extents and (lambda rows: extents(ranges.rows(rows))),
            block_rows=None if edges is None else _merged(*ranges.pieces(edges[:-1])),
            loads=self._loads(),
            shares=None,
        )


def _faults_in(ranges: Ranges, faults: Mapping[int, str]) -> dict[int, str]:
    if not faults:
        return {}
    # Each bad row becomes a part of its own, at an odd place among the parts.
    bad = np.array(sorted(faults))
    parts, counts = ranges.pieces(np.append(0, np.column_stack([bad, bad + 1])))
    places, is_bad = np.cumsum(counts) - counts, parts % 2 == 1
    rows = zip(places[is_bad].tolist(), bad[parts[is_bad] // 2].tolist(), strict=True)
    return {place: faults[row] for place, row in rows}


def _merged(blocks: Rows, counts: Rows) -> Rows:
    """Adds up the counts of neighbouring pieces that lie in one block."""
    return np.add.reduceat(counts, np.flatnonzero(np.diff(blocks, prepend=-1)))
