"""Settles the features of indexed examples, and makes a column of each."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import fill_value
from jaxbatch.columns.blocks import BlockColumn
from jaxbatch.columns.column import Column, ComputedColumn, Lengths, ListColumn, written_to
from jaxbatch.columns.pinned import PinnedColumn
from jaxbatch.errors import DataError
from jaxbatch.formats.records.examples.features import Feature
from jaxbatch.formats.records.examples.indexing import MOST_FAULTS, ShardIndex
from jaxbatch.formats.records.examples.parsing import Kind
from jaxbatch.formats.records.examples.shards import FeatureBlocks, Shards
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.storage.spans import Spans


def found_features(
    shards: Shards, indexes: Sequence[ShardIndex], missing: Mapping[str, Any]
) -> dict[str, Feature]:
    """Returns the features that have values, in order of name, and blames records that lack one.

    Numbers have a fixed shape if all the records that have the feature have equally many.
    """
    kinds: dict[str, set[Kind]] = collections.defaultdict(set)
    for index in indexes:
        for (name, kind), seen in index.seen.items():
            kinds[name] |= {kind} if seen.lengths.max() > 0 else set()
    features, damaged = {}, [*shards.faults]
    for name, (kind, *others) in sorted((n, sorted(own)) for n, own in kinds.items() if own):
        lengths = lengths_of(name, kind, indexes)
        for other in others:
            rows = (int(own.argmax()) for own in (lengths, lengths_of(name, other, indexes)))
            ours, theirs = map(shards.row_name, rows)
            raise DataError(
                f"{name!r} has {kind.name.lower()} in {ours}, but {other.name.lower()} in "
                f"{theirs}. Write it alike in all records, or leave it out of fields."
            )
        feature = Feature.as_stored(name, kind, np.array([2**32 * is_wide(name, indexes)]))
        count, absent = int(lengths.max()), lengths < 0
        if kind == Kind.BYTES:
            feature = feature._replace(shape=(None,) * (count > 1))
        elif lengths.min(where=~absent, initial=count) == count:
            filling = fill_value(f"missing[{name!r}]", missing.get(name, 0), feature.dtype).item()
            feature = feature._replace(
                shape=(count,) * (count > 1), filling=filling if absent.any() else None
            )
            absent[damaged] = False
            if name not in missing:
                _blame_gaps(shards, name, np.flatnonzero(absent))
        features[name] = feature
    for name in missing:
        numbers = [n for n, own in features.items() if own.kind != Kind.BYTES]
        arguments.choice("feature of numbers in missing", name, numbers)
    return features


def lengths_of(name: str, kind: Kind, indexes: Sequence[ShardIndex]) -> Lengths:
    """Returns every row's length in a feature, or -1 where its record lacks it."""
    parts = (
        np.broadcast_to(own.lengths if (own := i.seen.get((name, kind))) else -1, sum(i.counts))
        for i in indexes
    )
    return np.concatenate([*parts], dtype=np.int32)


def is_wide(name: str, indexes: Sequence[ShardIndex]) -> bool:
    """Whether a feature has an integer that needs more than 32 bits."""
    return any(own.is_wide for i in indexes for kind in Kind if (own := i.seen.get((name, kind))))


def column_of(shards: Shards, feature: Feature, indexes: Sequence[ShardIndex]) -> Column:
    """Returns a feature's rows. Only numbers that vary in length need the `indexes`."""
    if feature.dtype.hasobject:
        return _BytesFeature(shards, feature)
    rows, blocks, counts = shards.rows.total, FeatureBlocks(shards, feature), shards.blocks.counts
    shape: Any = feature.shape
    column: Column
    if None in shape:
        lengths = np.maximum(lengths_of(feature.name, feature.kind, indexes), 0)
        starts = Offsets(lengths).edges
        in_blocks = np.diff(starts[shards.blocks.edges])
        values = BlockColumn((int(starts[-1]), *shape[1:]), feature.dtype, in_blocks, blocks)
        column = ListColumn(values, lengths, starts)
    else:
        column = BlockColumn((rows, *shape), feature.dtype, counts, blocks)
    if is_wide(feature.name, indexes):
        return _on_the_host(column)
    cache = shards.cache
    return PinnedColumn(column, cache, parts=counts, block_rows=rows, deferred=cache.has_folder)


class _BytesFeature(Column):
    """A `bytes`, a `str` or `None` for each row, or a list of them."""

    def __init__(self, shards: Shards, feature: Feature) -> None:
        super().__init__((shards.rows.total,), np.dtype(object))
        self._shards, self._feature, self._blocks = shards, feature, FeatureBlocks(shards, feature)
        self.bottleneck = "latency" if shards.is_remote else "memory"

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        shards = self._shards
        blocks, within = shards.blocks.locate(rows)
        firsts, stops = self._pairs(blocks, 8 * within, np.ones_like(rows))
        counts = (stops - firsts) // 16
        starts, sizes = self._pairs(blocks, firsts, counts)
        owners, in_file, values = rows.repeat(counts), starts < 0, np.empty(len(starts), object)
        if in_file.any():
            places = Spans.end_to_end(~starts[in_file], sizes[in_file])
            read: Any = shards.files[0].read_values
            values[in_file] = read(shards.files, *shards.rows.locate(owners[in_file]), places)
        if not in_file.all():
            spans = Spans.end_to_end(starts[~in_file], sizes[~in_file])
            data = self._bytes(blocks.repeat(counts)[~in_file], spans).tobytes()
            values[~in_file] = [data[place:stop] for _, place, stop in spans.tolist()]
        if self._feature.encoding == "text":
            values[:] = [*map(self._text, values, owners.tolist())]
        if self._feature.shape:
            lists = (own.tolist() for own in np.split(values, counts.cumsum()[:-1]))
            return written_to(out, np.fromiter(lists, object, len(rows)))
        found = np.empty(len(rows), object)
        found[counts > 0] = values
        return written_to(out, found)

    def _pairs(self, blocks: Numbers, starts: Numbers, counts: Numbers) -> np.ndarray:
        """Reads `counts` pairs of numbers from each start. Returns the firsts and the seconds."""
        return (
            self._bytes(blocks, Spans.end_to_end(starts, 16 * counts)).view("<i8").reshape(-1, 2).T
        )

    def _bytes(self, blocks: Numbers, spans: Spans) -> np.ndarray:
        out, some = np.empty(spans.counts.sum(), np.uint8), spans.counts > 0
        self._blocks.copy(blocks[some], spans.take(some), out)
        return out

    def _text(self, data: bytes, row: int) -> str:
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            raise DataError(
                f"{self._feature.name!r} in {self._shards.row_name(row)} is not UTF-8 text at byte "
                f"{error.start:,}. Write it again, or leave the feature out of fields."
            ) from None


def _on_the_host(column: Column) -> Column:
    """Returns integers that no device holds as Python's own, or as lists of those."""

    def take(rows: Numbers) -> np.ndarray:
        return np.fromiter((row.tolist() for row in column.take(rows)), object, len(rows))

    return ComputedColumn((len(column),), np.dtype(object), take)


def _blame_gaps(shards: Shards, name: str, rows: Numbers) -> None:
    remedy = f"Pass missing={{{name!r}: 0}}, or leave it out of fields."
    if len(rows) > MOST_FAULTS:
        raise DataError(
            f"{len(rows):,} records lack {name!r}, such as {shards.row_name(int(rows[0]))}. "
            + remedy
        )
    for row in rows.tolist():
        shards.blame(row, f"lacks {name!r}, which others have", remedy)
