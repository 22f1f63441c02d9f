"""Parses many `tf.train.Example`s into the values of each feature.

Field 1 of an example holds repeated map entries, each with a name (1) and a feature (2). A feature
holds a list of bytes (1), `float32` (2) or `int64` (3), whose values are in field 1, packed or not.
As in any Protocol Buffer, unknown fields are passed over, a message that comes twice is merged, and
the last entry of a name or the last kind of list wins. Only the values that count are looked at.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxbatch.errors import DataError
from jaxbatch.formats.records.examples import wire
from jaxbatch.formats.records.examples.wire import Pieces
from jaxbatch.offsets import Numbers, expand, grouped

MOST_FEATURES = 1000
_SLICE_BYTES = 24  # slicing a stretch in Python costs as much as indexing this many bytes


class Kind(enum.IntEnum):
    """What a feature holds, by the number of its field."""

    NOTHING, BYTES, FLOATS, INTEGERS = range(4)


_UNPACKED_TAGS = np.array([-1, -1, 8 | wire.FIXED_32, 8 | wire.VARINT])  # by kind


class Values(NamedTuple):
    """A feature in many records.

    Attributes:
        counts: The values in each record, or -1 if it lacks the feature.
        values: Numbers end to end, or for bytes the start and the size of each in the buffer.
    """

    counts: Int32[np.ndarray, " records"]
    values: np.ndarray


class Examples(NamedTuple):
    """Parsed records.

    Attributes:
        malformed: The records that are no examples. They have no features.
        has_sequences: Whether one has the feature lists of a `tf.train.SequenceExample`.
    """

    features: dict[tuple[str, Kind], Values]
    malformed: list[int]
    has_sequences: bool


def parse(data: bytes, starts: Numbers, sizes: Numbers, wants: Callable[[str], bool]) -> Examples:
    """Parses the records at these rising places in a buffer, and keeps the features it `wants`."""
    sizes, malformed = sizes.copy(), []
    while (found := _Parser(data, starts, starts + sizes).parse(wants)).malformed:
        sizes[found.malformed] = 0
        malformed += found.malformed
    return found._replace(malformed=sorted(malformed))


def joined(data: bytes, starts: Numbers, sizes: Numbers) -> wire.Bytes:
    """Returns stretches of a buffer, end to end."""
    if sizes.sum() < _SLICE_BYTES * len(sizes):
        return np.frombuffer(data, np.uint8)[expand(starts, sizes)]
    bounds = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    return np.frombuffer(b"".join([data[start:stop] for start, stop in bounds]), np.uint8)


class _Parser:
    """Goes down through all records at once, a level of messages at a time."""

    def __init__(self, data: bytes, starts: Numbers, stops: Numbers) -> None:
        self._data, self._bytes, self._count = data, np.frombuffer(data, np.uint8), len(starts)
        self._records = Pieces(np.arange(self._count), 0 * starts, starts, stops)
        self._record_of = self._records.owners  # by owner: first records, and later map entries
        self._malformed: set[int] = set()

    def parse(self, wants: Callable[[str], bool]) -> Examples:
        top = self._inside(self._records)
        entries = self._inside(top.field(1)).field(1)
        self._record_of = entries.owners
        parts = self._inside(entries._replace(owners=np.arange(len(entries.owners))))
        names, name_of = self._names(parts.field(1))
        is_kept = np.array([*map(wants, names)], bool)[name_of] & self._latest(name_of)
        features = parts.field(2)
        kinds, items = self._items(features.take(is_kept[features.owners]))
        kept, keys = np.flatnonzero(is_kept), name_of * len(Kind) + kinds
        groups = list(grouped(keys[kept])) if kept.size else []
        if len(groups) > MOST_FEATURES:
            raise DataError(f"it has over {MOST_FEATURES:,} features. Choose some with fields")
        items_of = dict(grouped(keys[items.owners])) if items.owners.size else {}
        found = {}
        for key, places in groups:
            name, kind = names[key // len(Kind)], Kind(key % len(Kind))
            own = items.take(items_of.get(key, kept[:0]))
            found[name, kind] = self._values(kind, self._record_of[kept[places]], own)
        return Examples(found, list(self._malformed), bool(top.field(2).owners.size))

    def _inside(self, messages: Pieces) -> Pieces:
        fields, malformed = wire.fields_of(self._bytes, messages)
        self._blame(malformed)
        return fields

    def _blame(self, owners: Numbers) -> None:
        self._malformed.update(self._record_of[owners].tolist())

    def _names(self, keys: Pieces) -> tuple[list[str], Numbers]:
        """Returns the distinct names, and which of them each entry has."""
        data, stored, own = self._data, [b""], np.zeros_like(keys.starts)
        for size, places in grouped(keys.stops - keys.starts) if own.size else ():
            if size:
                every = np.ndarray(len(data) - size + 1, f"V{size}", data, 0, (1,))
                distinct, which = np.unique(every[keys.starts[places]], return_inverse=True)
                own[places] = len(stored) + which
                stored += distinct.tolist()
        name_of = np.zeros(len(self._record_of), np.int64)
        name_of[keys.owners] = own  # in which the last of an entry's names stays
        names = [name.decode(errors="replace") for name in stored]
        is_text = [name.encode() == raw for name, raw in zip(names, stored, strict=True)]
        self._blame(keys.owners[~np.array(is_text)[own]])
        return names, name_of

    def _latest(self, name_of: Numbers) -> np.ndarray:
        """Marks the entries whose name does not come again in their record."""
        pairs = self._record_of * len(name_of) + self._record_of + name_of
        order, is_latest = pairs.argsort(kind="stable"), np.ones(len(pairs), bool)
        is_latest[order[:-1]] = np.diff(pairs[order]) != 0
        return is_latest

    def _items(self, features: Pieces) -> tuple[Numbers, Pieces]:
        """Returns each entry's kind, and the fields that hold its values."""
        lists = self._inside(features)
        lists = lists.take((lists.tags & 7 == wire.DELIMITED) & (lists.tags >> 3 < len(Kind)))
        kinds, replaced = np.zeros((2, len(self._record_of)), np.int64)
        kinds[lists.owners] = lists.tags >> 3
        others = lists.take(lists.tags >> 3 != kinds[lists.owners])
        replaced[others.owners] = others.stops
        items = self._inside(lists.take(lists.stops > replaced[lists.owners]))
        is_unpacked = items.tags == _UNPACKED_TAGS[kinds[items.owners]]
        return kinds, items.take(is_unpacked | (items.tags == 8 | wire.DELIMITED))

    def _values(self, kind: Kind, records: Numbers, items: Pieces) -> Values:
        """Takes the records that have a feature, and the fields that hold its values."""
        sizes = items.stops - items.starts
        values, each = np.column_stack([items.starts, sizes]), np.ones_like(sizes)
        if kind == Kind.FLOATS:
            self._blame(items.owners[sizes % 4 > 0])
            each = sizes // 4
            values = joined(self._data, items.starts, each * 4).view("<f4")
        elif kind == Kind.INTEGERS:
            self._blame(items.owners[(self._bytes[items.stops - 1] > 127) & (sizes > 0)])
            values, ends, overlong = wire.varints(joined(self._data, items.starts, sizes))
            edges = sizes.cumsum()
            self._blame(items.owners[edges.searchsorted(overlong, "right")])
            each = np.diff(ends.searchsorted(edges, "right"), prepend=0)
        counts = np.full(self._count, -1, np.int32)
        counts[records] = np.bincount(self._record_of[items.owners], each, self._count)[records]
        return Values(counts, values)
